"""Starting and finishing a wandb run: online if that is possible, otherwise offline, and never with a prompt."""

import json
import logging
import os
import secrets
import shlex
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from triptych._support import atomic
from triptych.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 4
_SECONDS_TO_UPLOAD = 120


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Tracking in Weights & Biases."""

    mode: Literal["auto", "offline", "disabled"] = "auto"
    """auto is online if you are logged in and the server answers, and offline otherwise."""
    project: str | None = None
    """Default: $WANDB_PROJECT, or triptych."""
    entity: str | None = None
    name: str | None = None
    """Default: $WANDB_NAME, or the run folder's name."""
    group: str | None = None
    """Default: $WANDB_RUN_GROUP, or one for each run, which ties its parts together if it is resumed offline."""
    tags: list[str] = field(default_factory=list)
    """Default: $WANDB_TAGS."""
    samples: bool = True
    """Log a few of your texts or images with their predictions. False keeps them all out of wandb."""
    log_model: bool = False
    """Log the best model as an artifact."""


def is_disabled(config: WandbConfig) -> bool:
    return config.mode == "disabled" or os.environ.get("WANDB_MODE") == "disabled"


def start_run(config: WandbConfig, folder: RunFolder, *, continues: bool, job_type: str | None = None) -> Any:
    """If it `continues`, an online run keeps the id that `folder` has had so far."""
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not _is_writable(wandb.env.get_cache_dir()):
        os.environ.setdefault("WANDB_CACHE_DIR", str(folder.wandb.absolute() / "cache"))
    identity = _identity(folder, continues)
    project = config.project or os.environ.get("WANDB_PROJECT") or "triptych"
    labels = {
        "name": config.name or os.environ.get("WANDB_NAME") or identity["name"],
        "group": config.group or os.environ.get("WANDB_RUN_GROUP") or identity["group"],
        "tags": config.tags or [tag for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag],
    }

    def init(labels: dict[str, Any], **options: Any) -> Any:
        settings = wandb.Settings(
            console="off",  # The console shows samples too.
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT") or _SECONDS_TO_UPLOAD),
            finish_timeout_raises=True,
            symlink=False,
        )
        options |= {"dir": folder.path, "project": project, "entity": config.entity, "job_type": job_type}
        return wandb.init(**labels, **options, reinit="create_new", settings=settings)

    if (reason := _why_offline(config.mode)) is None:
        # A label is sent only when it changes here, so that resuming keeps what was edited on the site.
        # It is left empty, since wandb would fill in None from the environment.
        place = f"{config.entity or os.environ.get('WANDB_ENTITY', '')}/{project}"
        sent = identity.get("sent", {}).get(place, {})
        news = {key: value[:0] if value == sent.get(key) else value for key, value in labels.items()}
        try:
            run = init(news, mode="online", id=identity["id"], resume="allow")
        except Exception as error:
            reason = f"since the server did not accept the run ({error})"
        else:
            _write_identity(folder, identity | {"sent": {place: labels}})
            uploads = " It uploads samples of your data; --wandb.samples false keeps them out."
            logger.info(f"wandb is online at {run.url}{uploads * config.samples}")
            return run
    # An offline run cannot continue under its id, so it gets a new one in the same group.
    run = init(labels, mode="offline", id=secrets.token_hex(4))
    logger.info(f"wandb is offline, {reason}. To upload later: wandb sync {_quoted(folder.wandb)}/offline-run-*")
    return run


def finish_run(run: Any, exit_code: int) -> None:
    try:
        run.finish(exit_code)
    except TimeoutError:
        logger.warning(
            f"wandb gave up its upload after {run.settings.finish_timeout:g} seconds, so the site lacks part of this "
            f"run. To upload the rest: wandb sync --no-skip-online {_quoted(run.settings.sync_dir)}"
        )


def finish_preempted(
    run: Any, exit_code: int, config: WandbConfig, folder: RunFolder, catch_up: Callable[[Any], None]
) -> None:
    """Leaves the run as preempted on the site, and not as failed. `catch_up` gets the run if it had to reconnect."""
    import wandb

    try:
        run.mark_preempting()
        finish_run(run, exit_code)
    except Exception:
        if run.offline:
            return
        # SLURM's SIGTERM also reaches wandb's own process, which closes the run as failed. A new one corrects that.
        with suppress(Exception, SystemExit):
            wandb.teardown()
        run = start_run(config, folder, continues=True)
        catch_up(run)
        run.mark_preempting()
        finish_run(run, exit_code)


@contextmanager
def staging_in(folder: RunFolder) -> Iterator[None]:
    """wandb copies tables and models to the home folder, which a cluster's nodes may neither write nor share."""
    is_chosen = "WANDB_DATA_DIR" in os.environ
    os.environ.setdefault("WANDB_DATA_DIR", str(folder.wandb.absolute()))
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ["WANDB_DATA_DIR"]


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _quoted(path: object) -> str:
    return f'"{path}"' if os.name == "nt" else shlex.quote(str(path))


def _identity(folder: RunFolder, continues: bool) -> dict[str, Any]:
    path, name = folder.wandb / "identity.json", folder.path.resolve().name
    stored = json.loads(path.read_bytes()) if path.is_file() else {}
    # A sweep's agent gives the id.
    new = {"id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4), "name": name}
    if continues and _is_copy(stored, folder):
        logger.info(f"{folder.path} is a copy of {stored['folder']}, so it goes on as a new run in wandb.")
        new["id"] = secrets.token_hex(4) if new["id"] == stored["id"] else new["id"]
        continues = False
    group = stored.get("group", f"{name}-{secrets.token_hex(2)}")
    identity = new | (stored if continues else {}) | {"group": group, "folder": str(folder.path.resolve())}
    _write_identity(folder, identity)
    return identity


def _is_copy(identity: dict[str, Any], folder: RunFolder) -> bool:
    """Whether the folder that it was written in is another, and still has its id. A moved one leaves none behind."""
    try:
        original = RunFolder(Path(identity["folder"]))
        theirs = json.loads((original.wandb / "identity.json").read_bytes())
        return not original.path.samefile(folder.path) and theirs["id"] == identity["id"]
    except (KeyError, OSError, ValueError):
        return False


def _write_identity(folder: RunFolder, identity: dict[str, Any]) -> None:
    folder.wandb.mkdir(exist_ok=True)
    atomic.write_text(folder.wandb / "identity.json", json.dumps(identity))


def _why_offline(mode: str) -> str | None:
    """Gives the reason why the run cannot be online, or None if it can."""
    import wandb

    if mode == "offline" or os.environ.get("WANDB_MODE") in ("offline", "dryrun"):
        return "as asked"
    try:
        if not wandb.login(prompt=False, verify=False):
            return "since you are not logged in"
    except wandb.Error as error:
        return f"since the login is not valid ({error})"
    address = wandb.setup().settings.base_url
    return None if _is_reachable(address) else f"since {address} cannot be reached"


def _is_reachable(address: str) -> bool:
    """A server that takes the connection but is slow to answer counts, and gets all of wandb's own time limit."""
    reached = threading.Event()

    def ask() -> None:
        try:
            urllib.request.urlopen(address, timeout=_SECONDS_TO_CONNECT).close()
            reached.set()
        except urllib.error.HTTPError as error:
            if error.code < 500:
                reached.set()
        except TimeoutError:  # A failure to connect is wrapped in a URLError.
            logger.info(f"Waiting for {address}, which is slow to answer. WANDB_INIT_TIMEOUT sets how long.")
            reached.set()
        except (OSError, ValueError):
            pass

    # It runs in a thread, since no timeout covers looking the name up.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(2 * _SECONDS_TO_CONNECT)
    return reached.is_set()
