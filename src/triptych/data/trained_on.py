"""Records hashes of what a model and its ancestors were trained on, so that no later run scores on any of it."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from triptych._support import atomic
from triptych._support.places import cache_root
from triptych.data.digests import digest, folded
from triptych.errors import InputError

TRAINED_ON_FILE, REFERENCE_FILE = "trained_on.npz", "trained_on.json"
_WINDOW = 256
"""Running text is recorded as windows of this many bytes, and as the lines that are too short to hold one."""
_SHORTEST_LINE, _LONGEST_LINE = 24, 320
_MOST_REPEATS = 2
"""A line that occurs more often than this is a stock phrase, and no sign of a copy."""
_SHARE_OF_A_PASSAGE = 0.1


class PassageHashes(NamedTuple):
    windows: np.ndarray
    covering: np.ndarray
    """Holds just enough of the windows to cover the passage."""
    lines: np.ndarray
    line_sizes: np.ndarray
    size: int


class TrainedOn:
    def __init__(self, parts: Iterable[np.ndarray] = ()) -> None:
        self.marks = np.unique(np.concatenate([np.empty(0, np.uint64), *parts]))

    @classmethod
    def read(cls, file: Path | None) -> Self:
        if file is None:
            return cls()
        try:
            with np.load(file) as stored:
                return cls([stored["marks"]])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{file} is damaged: delete it, and it is made again from that run's data.") from error

    def write(self, file: Path) -> None:
        # When numpy writes to a file itself, it does not report a full disk.
        np.savez(saved := io.BytesIO(), marks=self.marks)
        with atomic.replacing(file) as opened:
            opened.write(saved.getbuffer())

    def __bool__(self) -> bool:
        return bool(len(self.marks))

    def holds(self, marks: np.ndarray) -> np.ndarray:
        """Returns True for each of the marks that is recorded."""
        if not self:
            return np.zeros(len(marks), bool)
        return self.marks.take(self.marks.searchsorted(marks), mode="clip") == marks

    def holds_part_of(self, passage: str) -> bool:
        """Tells whether over a tenth of a passage is recorded. Whole passages seldom match, since cuts differ."""
        return self.holds_much_of(hashes_of(passage))

    def holds_much_of(self, passage: PassageHashes) -> bool:
        known = _WINDOW * self.holds(passage.windows).sum() + passage.line_sizes[self.holds(passage.lines)].sum()
        return bool(known > _SHARE_OF_A_PASSAGE * passage.size)


def withhold_record(folder: Path) -> None:
    """Moves a folder's record into the cache, and leaves its hash. An export must not reveal who is in the data."""
    if not (record := folder / TRAINED_ON_FILE).is_file():
        return
    name = hashlib.sha256(content := record.read_bytes()).hexdigest()
    with suppress(OSError):  # The cache may be read-only.
        _withheld(name).parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(_withheld(name)) as file:
            file.write(content)
    (folder / REFERENCE_FILE).write_text(json.dumps({"sha256": name}) + "\n", encoding="utf-8")
    record.unlink()


def find_record(folder: Path) -> Path | None:
    """Gives a model folder's own record or, for an export that was made here, the one in the cache."""
    record = folder / TRAINED_ON_FILE
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = _withheld(bytes.fromhex(json.loads((folder / REFERENCE_FILE).read_bytes())["sha256"]).hex())
    return record if record.is_file() else None


def _withheld(name: str) -> Path:
    return cache_root() / "trained-on" / f"{name}.npz"


def passage_marks(passages: Iterable[str]) -> np.ndarray:
    """Returns the hashes that `holds_part_of` looks for: short lines, and windows that cover each passage."""
    hashes = [(own.covering, own.lines) for own in map(hashes_of, passages)]
    return joined_marks([covering for covering, _ in hashes], [lines for _, lines in hashes])


def joined_marks(covering: Iterable[np.ndarray], lines: Iterable[np.ndarray]) -> np.ndarray:
    distinct, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *lines]), return_counts=True)
    return np.concatenate([*covering, distinct[counts <= _MOST_REPEATS]])


def hashes_of(passage: str) -> PassageHashes:
    windows, starts = _windows(content := folded(passage).encode(errors="replace"))
    is_first = np.diff(starts // _WINDOW, prepend=-1) > 0
    return PassageHashes(windows, np.concatenate([windows[is_first], windows[-1:]]), *_lines(passage), len(content))


def _windows(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the hashes and starts of about an eighth of the windows, which are picked by their hash."""
    windows = np.frombuffer(content, np.uint8).astype(np.uint64)
    for half in (1, 2, 4, 8, 16, 32, 64, 128):  # Each pass joins the hashes of two halves.
        windows = (windows[:-half] ^ (windows[:-half] >> 29)) * np.uint64(0x9E3779B97F4A7C15) + windows[half:]
    starts = np.flatnonzero(windows >> 61 == 0)
    return windows[starts], starts


def _lines(passage: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the marks and the lengths of a passage's short lines."""
    lines = [line for line in map(folded, passage.split("\n")) if _SHORTEST_LINE <= len(line) < _LONGEST_LINE]
    return np.array(list(map(digest, lines)), np.uint64), np.array(list(map(len, lines)), np.int64)
