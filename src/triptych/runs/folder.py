"""The layout of a run folder, and the lock that keeps two live runs out of one."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from triptych import atomic
from triptych.errors import InputError, require

FORMAT = 1
"""The version of all that a run stores: results.json, checkpoints and the model folder."""


def require_known_format(version: object, what: Path) -> None:
    require(isinstance(version, int) and version >= 1, f"{what} was not written by Triptych.")
    assert isinstance(version, int)
    require(
        version <= FORMAT,
        f"{what} has format {version}, and this Triptych reads up to format {FORMAT}: upgrade Triptych to open it.",
    )


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create_under(cls, parent: Path, name: str) -> Self:
        """A new folder, named after the time, that no other run can also have been given."""
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        for attempt in itertools.count(1):
            path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return cls(path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def attention(self) -> Path:
        return self.path / "attention"

    @property
    def origin(self) -> Path:
        """The config and tokenizer of the model that a fine-tuning run started from, so that it resumes without it."""
        return self.path / "origin"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the folder until the block or the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock").acquire(timeout=0)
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

    def read_results(self, task: str | None = None) -> dict[str, Any]:
        """Empty until the run has finished. Given a `task`, a joint run's results are narrowed to that one."""
        results = json.loads(self.results.read_bytes()) if self.results.is_file() else {}
        if task and results.get("task") == "joint":
            for section in results.keys() & {"metrics", "signatures"}:
                own = {name: value for name, value in results[section].items() if f"/{task}/" in name}
                results[section] = {name.replace(f"/{task}/", "/"): value for name, value in own.items()}
            results["data"] = results["data"]["tasks"][task]
        return results

    def write_results(self, results: dict[str, Any]) -> None:
        atomic.write_text(self.results, json.dumps({"format": FORMAT, **results}, indent=2, ensure_ascii=False) + "\n")
