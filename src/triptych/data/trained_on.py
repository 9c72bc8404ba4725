"""Records hashes of what a model and its ancestors were trained on, so that no later run scores on any of it."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from triptych._support import atomic
from triptych._support.places import cache_root
from triptych.data.passage_hashes import WINDOW, PassageHashes, hashes_in_chunks
from triptych.errors import InputError

TRAINED_ON_FILE, REFERENCE_FILE = "trained_on.npz", "trained_on.json"
_SHARE_OF_A_PASSAGE = 0.1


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
        is_held = np.zeros(len(marks), bool)
        if self:
            order = marks.argsort()  # Searches in order are several times faster.
            is_held[order] = self.marks.take(self.marks.searchsorted(marks[order]), mode="clip") == marks[order]
        return is_held

    def holds_part_of(self, passages: Iterable[str]) -> np.ndarray:
        """Returns True for each passage of which over a tenth is recorded. Whole ones seldom match, as cuts differ."""
        return np.concatenate([np.empty(0, bool), *map(self.holds_much_of, hashes_in_chunks(passages))])

    def holds_much_of(self, hashes: PassageHashes) -> np.ndarray:
        windows, lines, count = hashes.windows, hashes.lines, len(hashes.sizes)
        in_windows = WINDOW * np.bincount(windows.passages[self.holds(windows.values)], minlength=count)
        in_lines = np.bincount(lines.passages, hashes.line_sizes * self.holds(lines.values), count)
        return in_windows + in_lines > _SHARE_OF_A_PASSAGE * hashes.sizes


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
