"""A stand-in for a wandb server on loopback, which keeps what the real client sends it."""

import gzip
import http.server
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from urllib.parse import quote, unquote


@dataclass
class ServerRun:
    fields: dict = field(default_factory=dict)
    """As the API names them: displayName, groupName, tags and so on."""
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    exits: list = field(default_factory=list)
    """For each time that it was finished, its exit code, and whether it had said that it was being preempted."""
    files: dict = field(default_factory=dict)
    is_preempting: bool = False

    def column(self, name):
        return [row[name] for row in self.history if name in row]

    def table(self, name):
        table = json.loads(self.files[self.column(name)[-1]["path"]])
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


class WandbServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.runs = defaultdict(ServerRun)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "WANDB_BASE_URL": self.address,
            "WANDB_API_KEY": "a" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.address,
            # As the client's proxy, it gets whatever is meant for another host, and passes nothing on.
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], self.address),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
        }
        self.artifact_types, self.other_hosts = set(), []
        self.refuses_login = False
        self.delays = {}
        """Seconds that the next request of a kind waits: GET, complete (a run's last), or a GraphQL operation."""
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
        assert not self.other_hosts, self.other_hosts

    def handle_error(self, request, address):
        """A client that gives up, or is killed, breaks its connection."""

    def wait(self, kind):
        self.closing.wait(self.delays.pop(kind, 0))

    def stream(self, run, body):
        for name, chunk in (body.get("files") or {}).items():
            if name == "wandb-history.jsonl":
                run.history[chunk["offset"] :] = map(json.loads, chunk["content"])
            elif name == "wandb-summary.json":
                run.summary = json.loads(chunk["content"][-1])
        run.is_preempting |= bool(body.get("preempting"))
        if body.get("complete"):
            run.exits.append((body["exitcode"], run.is_preempting))
            run.is_preempting = False

    def answer(self, operation, given):
        project = {"id": "project", "name": given.get("project"), "entity": {"id": "entity", "name": "someone"}}
        match operation:
            case "UpsertBucket":
                run = self.runs[name := given.get("name") or given["id"]]
                run.fields |= {key: value for key, value in given.items() if value is not None}
                bucket = {"id": name, "name": name, "displayName": run.fields.get("displayName"), "project": project}
                return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.history)}}}
            case "RunResumeStatus":
                return {"model": project | {"bucket": self._stored(given["name"])}}
            case "CreateRunFiles":
                url = f"{self.address}/files/{given['run']}"
                files = [{"name": name, "uploadUrl": f"{url}/{quote(name)}"} for name in given["files"]]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":  # As if the server had its files already.
                self.artifact_types.add(given["input"]["artifactTypeName"])
                artifact = {"id": "artifact", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
                return {"createArtifact": {"artifact": artifact}}
        return {"viewer": {"id": "viewer", "entity": "someone", "username": "someone", "flags": "{}"}}

    def _stored(self, name):
        if not (run := self.runs.get(name)):
            return None
        return {key: run.fields.get(key) for key in ("displayName", "config", "tags")} | {
            "id": name,
            "name": name,
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "wandbConfig": json.dumps({"t": 1}),
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    def parse_request(self):
        if not super().parse_request():
            return False
        if not self.path.startswith("/"):
            self.server.other_hosts.append(self.path)
        elif not self.server.refuses_login:
            return True
        self.send_error(401)
        return False

    def do_GET(self):
        self.server.wait("GET")
        self._reply({})

    def do_PUT(self):
        _, _, run, name = self.path.split("/", 3)
        self.server.runs[run].files[unquote(name)] = self._body()
        self._reply({})

    def do_POST(self):
        body = json.loads(self._body())
        if self.path.endswith("/file_stream"):
            self.server.wait("complete" if body.get("complete") else "")
            self.server.stream(self.server.runs[self.path.split("/")[-2]], body)
            self._reply({})
        else:
            operation = re.search(r"(?:query|mutation)\s*(\w*)", body["query"])[1]
            self.server.wait(operation)
            self._reply({"data": self.server.answer(operation, body.get("variables") or {})})

    def log_message(self, *arguments):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _reply(self, content):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)
