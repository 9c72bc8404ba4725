"""The layout of a run folder, and the lock that keeps two live runs out of one."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from triptych._support import atomic
from triptych.errors import InputError, require

FORMAT = 3
"""The version of all that a run stores: results.json, checkpoints and the model folder."""

_DATA_SHAPE = {"path": str, "splits": {...: int}, "fingerprint": {...: str}}
_RESULTS_SHAPE = {
    "format": int,
    "task": str,
    "metrics": {...: int | float},
    "training": {"steps": int, "best_step": int, "stopped_early": bool, "ran_out_of_time": bool, "budget": dict}
    | dict.fromkeys(["parameters", "seconds", "epochs"], int | float),
    "data": _DATA_SHAPE,
    "attention": {"source": str | None},
}
"""Commands read these keys and types from results.json. The key `...` stands for every key."""
_OPTIONAL_SHAPE = {"signatures": {...: str}, "pretrained": str, "seed": int}


def require_known_format(version: object, what: Path) -> None:
    require(isinstance(version, int) and version >= 1, f"{what} was not written by Triptych.")
    assert isinstance(version, int)
    require(
        version <= FORMAT,
        f"{what} has format {version}, and this Triptych reads up to format {FORMAT}: upgrade Triptych to open it.",
    )


@dataclass(frozen=True)
class _Entry:
    name: str

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config, metrics, results = _Entry("config.yaml"), _Entry("metrics.csv"), _Entry("results.json")
    last_checkpoint, best_checkpoint = _Entry("checkpoints/last.ckpt"), _Entry("checkpoints/best.ckpt")
    model, attention, wandb = _Entry("model"), _Entry("attention"), _Entry("wandb")
    leak = _Entry("leak.json")
    """A run that was stopped by an attention leak writes its findings here, and has no results."""
    origin = _Entry("origin")
    """A fine-tuning run keeps its starting model's config and tokenizer here, so that it resumes without it."""

    @classmethod
    def create_under(cls, parent: Path, name: str) -> Self:
        """Creates a folder named after the current time, which no other run can also have been given."""
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        for attempt in itertools.count(1):
            path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return cls(path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the folder until the block or the process ends, however it ends."""
        lock = self.path / ".lock"
        # Locking empties the file. A run's lock is always empty, so one with content is the user's.
        if lock.is_file() and lock.stat().st_size:
            raise InputError(f"{lock} is not a run's, and would be replaced: choose another --run_dir.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(lock).acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"{self.path} is in use by a live run: stop that run, or choose another --run_dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written ({error.strerror}): choose another --run_dir, or resume from a copy."
            ) from error
        with held:
            yield

    def set_aside(self, files: Sequence[Path]) -> Path | None:
        """Moves files that are about to be replaced, and may be the user's, into a new folder. It returns that."""
        places = (self.last_checkpoint.with_name(f"replaced-{number}") for number in itertools.count(1))
        kept = next(place for place in places if not place.exists())
        for file in files:
            (target := kept / file.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
        return kept if files else None

    def read_results(self, task: str | None = None) -> dict[str, Any]:
        """Reads results.json, or returns {} before the run has finished. `task` picks one task of a joint run."""
        if not self.results.is_file():
            return {}
        try:
            results = json.loads(self.results.read_bytes())
            fault = _fault_in_results(results, self.results, task)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            fault = "it is not valid JSON"
        if fault and not self.config.is_file():
            return {}  # A published model's folder may hold another program's results.
        require(
            not fault,
            f"{self.results} is damaged, or not a run's ({fault}): move it away, and `triptych train --resume "
            f"{self.path}` writes it again.",
        )
        if task and "tasks" in results["data"]:
            for section in results.keys() & {"metrics", "signatures"}:
                own = {name: value for name, value in results[section].items() if f"/{task}/" in name}
                results[section] = {name.replace(f"/{task}/", "/"): value for name, value in own.items()}
            results["data"] = results["data"]["tasks"][task]
        return results

    def read_findings(self) -> dict[str, Any]:
        """Returns what the attention checks found, for a run that has finished or that a leak has stopped."""
        return json.loads(self.leak.read_bytes()) if self.leak.is_file() else self.read_results().get("attention", {})

    def write_results(self, results: dict[str, Any]) -> None:
        atomic.write_text(self.results, json.dumps({"format": FORMAT, **results}, indent=2, ensure_ascii=False) + "\n")


def _fault_in_results(results: Any, path: Path, task: str | None) -> str | None:
    if not isinstance(results, dict):
        return "it is not an object"
    if isinstance(results.get("format"), int):
        require_known_format(results["format"], path)
    shape = _RESULTS_SHAPE | {key: kind for key, kind in _OPTIONAL_SHAPE.items() if key in results}
    if isinstance(results.get("data"), dict) and "tasks" in results["data"]:
        shape["data"] = {"tasks": {task or ...: _DATA_SHAPE}, "fingerprint": {...: str}}
    place = _first_mismatch(results, shape, "")
    return place and f"{place[1:]} is missing or of the wrong type"


def _first_mismatch(value: Any, shape: Any, place: str) -> str | None:
    """Returns the dotted path of the first place where `value` does not have the `shape`, or None."""
    if not isinstance(value, dict if isinstance(shape, dict) else shape):
        return place
    if not isinstance(shape, dict):
        return None
    parts = dict.fromkeys(value, shape[...]) if ... in shape else shape
    return next(
        filter(None, (_first_mismatch(value.get(key, ...), parts[key], f"{place}.{key}") for key in parts)), None
    )
