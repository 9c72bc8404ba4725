"""Fetching, against a stand-in for the hub on this machine."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest

import triptych
from tests.support.commands import HUNG, ROOT, refusal, results
from tests.support.commands import triptych as command
from tests.support.published import edit_config, reference

COMMIT = "a" * 40
SCRIPT = """
import hashlib, json, sys, safetensors.torch, triptych
for name in sys.argv[1:]:
    try:
        model = triptych.load(name, "cpu")
        weights = {key: weight.contiguous() for key, weight in model.network.state_dict().items()}
        digest = hashlib.sha256(safetensors.torch.save(weights)).hexdigest()
        print(json.dumps([model(["rain"])[0] | {"weights": digest}, model.revisions]))
    except triptych.InputError as error:
        print(error)
"""


def hub(models, requests):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(path := self.path.partition("?")[0])
            name = next((name for name in models if f"/{name}" in path), None)
            files = {file.name: file.read_bytes() for file in models[name].iterdir()} if name else {}
            listed = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            body = json.dumps(listed).encode() if path.startswith("/api/") else files.get(path.rpartition("/")[2], b"")
            self.send_response(200 if name else 404)
            self.send_header("X-Repo-Commit", COMMIT) if name else self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


@pytest.mark.slow
def test_a_model_is_fetched_and_then_needs_no_hub(published, tmp_path):
    edit_config(other := shutil.copytree(published("bert"), tmp_path / "other"), model_type="albert")
    tuned = peft.get_peft_model(reference(published("bert")), peft.LoraConfig(task_type="SEQ_CLS"))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    edit_config(adapter, "adapter_config.json", base_model_name_or_path="org/bert")
    server = hub({"org/bert": published("bert"), "org/other": other, "org/lora": adapter}, requests := [])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    environment = os.environ | address | {"HF_HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT / "src")}

    def load(*names):
        command = [sys.executable, "-c", SCRIPT, *names]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True, timeout=HUNG).splitlines()

    local, adapted, fetched, refused, absent = load(
        published("bert"), "org/lora", "org/bert", "org/other", "org/absent"
    )
    # The weights are the same to the bit. Mapped ones are aligned otherwise, which some processors round differently.
    expected = pytest.approx(json.loads(local)[0], abs=2e-7)
    assert json.loads(fetched) == [expected, {"org/bert": COMMIT}]
    assert json.loads(adapted) == [expected, {"org/lora": COMMIT, "org/bert": COMMIT}]  # A new adapter adds zeros.
    assert "'albert'" in refused
    assert not [path for path in requests if "other" in path and "safetensors" in path]
    assert "has no such model" in absent
    server.shutdown()
    server.server_close()
    *cached, unreachable = load("org/bert", "org/lora", "org/absent")
    assert cached == [fetched, adapted]
    assert "no cached copy" in unreachable


@pytest.mark.slow
def test_a_run_and_its_successor_record_the_commit_that_they_started_from(published, configs, tmp_path):
    origin = shutil.copytree(published("bert"), tmp_path / "models--org--bert" / "snapshots" / COMMIT)
    for run in (tmp_path / "first", tmp_path / "second"):
        command(
            "train", "-c", configs["documents"], "--model.pretrained", origin, "--trainer.max_steps=1", "--run_dir", run
        )
        stored = json.loads((run / "model" / "config.json").read_bytes())
        assert results(run)["revisions"] == stored["revisions"] == {"org/bert": COMMIT}
        origin = run


def test_a_mistyped_run_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert "runs/tikets is not a folder: give" in refusal("predict", "runs/tikets")
    assert "no cached copy" in refusal("predict", "google/vit-base-patch16-224")


def test_a_model_from_a_folder_keeps_its_weights_when_the_file_is_overwritten(published, tmp_path):
    folder = shutil.copytree(published("gpt2"), tmp_path / "model")
    model = triptych.load(folder, "cpu")
    before = model(["one two"])
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert model(["one two"]) == before
