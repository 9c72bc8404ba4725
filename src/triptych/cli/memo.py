"""Answers that took Lightning to find, kept in the cache. Importing it takes several times as long as torch does."""

import hashlib
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import triptych
from triptych._support import atomic
from triptych._support.folders import file_version
from triptych._support.places import cache_root


class Watched(NamedTuple):
    """Files and folders as they were at some time, with Triptych's own code. A folder changes with its entries."""

    paths: list[str]
    digest: str

    @classmethod
    def now(cls, paths: Iterable[str | Path] = ()) -> "Watched":
        names, digest = sorted(map(str, paths)), hashlib.sha256(version("lightning").encode())
        for path in [*map(Path, names), *sorted(Path(triptych.__file__).parent.rglob("*.py"))]:
            digest.update(file_version(path))
        return cls(names, digest.hexdigest())


def remember(question: object, answer: object, *watched: Watched) -> None:
    with suppress(OSError):  # A cache that cannot be written only costs time.
        _file(question).parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(_file(question), json.dumps([answer, watched]))


def recall(question: object) -> Any:
    """None, unless all that was watched is unchanged."""
    with suppress(OSError, ValueError, TypeError):
        answer, watched = json.loads(_file(question).read_bytes())
        if all(Watched.now(paths).digest == digest for paths, digest in watched):
            return answer
    return None


def _file(question: object) -> Path:
    name = hashlib.sha256(ascii([question, sys.prefix, triptych.__file__]).encode()).hexdigest()[:24]
    return cache_root() / "answers" / f"{name}.json"
