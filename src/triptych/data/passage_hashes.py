"""Hashes passages of running text, so that a copy is found wherever it was cut. It imports no torch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from triptych.data.digests import digest, folded_lines
from triptych.data.running_text import chunks

WINDOW = 256
"""Running text is recorded as windows of this many bytes, and as the lines that are too short to hold one."""
_SHORTEST_LINE, _LONGEST_LINE = 24, 320
_MOST_REPEATS = 2
"""A line that occurs more often than this is a stock phrase, and no sign of a copy."""
_CHARACTERS_AT_ONCE = 1 << 20
_WINDOWS_AT_ONCE = 1 << 14
"""So many stay in the processor's cache between the passes."""


class Marks(NamedTuple):
    values: np.ndarray
    passages: np.ndarray
    """Holds the number of each value's passage, in order."""

    def where(self, is_kept: np.ndarray) -> "Marks":
        return Marks(self.values[is_kept], self.passages[is_kept])


class PassageHashes(NamedTuple):
    windows: Marks
    covering: Marks
    """Holds just enough of the windows to cover each passage."""
    lines: Marks
    line_sizes: np.ndarray
    sizes: np.ndarray


def hashes_of(passages: Sequence[str]) -> PassageHashes:
    """Takes many passages at once, since numpy spends more on a call than on one passage's bytes."""
    texts = list(map(folded_lines, passages))
    contents = [" ".join(lines).encode(errors="replace") for lines in texts]
    ends = (sizes := np.array(list(map(len, contents)), np.int64)).cumsum()
    hashes, starts = _windows(b"".join(contents))
    owners = np.repeat(np.arange(len(sizes)), np.diff(starts.searchsorted(ends), prepend=0))
    is_inside = starts + WINDOW <= ends[owners]
    windows = Marks(hashes, owners).where(is_inside)
    blocks = (starts[is_inside] - (ends - sizes)[windows.passages]) // WINDOW
    borders = np.diff(windows.passages, prepend=-1, append=len(sizes)) > 0
    covering = windows.where((np.diff(blocks, prepend=-1) > 0) | borders[:-1] | borders[1:])
    return PassageHashes(windows, covering, *_short_lines(texts), sizes)


def hashes_in_chunks(passages: Iterable[str]) -> Iterator[PassageHashes]:
    return map(hashes_of, chunks(passages, _CHARACTERS_AT_ONCE, len))


def passage_marks(passages: Iterable[str]) -> np.ndarray:
    """Returns the hashes by which these passages are recorded: short lines, and windows that cover each."""
    hashes = [(own.covering.values, own.lines.values) for own in hashes_in_chunks(passages)]
    return joined_marks([covering for covering, _ in hashes], [lines for _, lines in hashes])


def joined_marks(covering: Iterable[np.ndarray], lines: Iterable[np.ndarray]) -> np.ndarray:
    distinct, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *lines]), return_counts=True)
    return np.concatenate([*covering, distinct[counts <= _MOST_REPEATS]])


def _windows(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the hashes and starts of about an eighth of the windows, which are picked by their hash."""
    hashes, starts, values = [], [], np.frombuffer(content, np.uint8)
    for first in range(0, len(values) + 1, _WINDOWS_AT_ONCE):
        windows = values[first : first + _WINDOWS_AT_ONCE + WINDOW - 1].astype(np.uint64)
        for half in (1, 2, 4, 8, 16, 32, 64, 128):  # Each pass joins the hashes of two halves.
            windows = (windows[:-half] ^ (windows[:-half] >> 29)) * np.uint64(0x9E3779B97F4A7C15) + windows[half:]
        picked = np.flatnonzero(windows < 1 << 61)
        hashes.append(windows[picked])
        starts.append(first + picked)
    return np.concatenate(hashes), np.concatenate(starts)


def _short_lines(texts: list[list[str]]) -> tuple[Marks, np.ndarray]:
    """Returns their marks and their lengths."""
    short = [[line for line in lines if _SHORTEST_LINE <= len(line) < _LONGEST_LINE] for lines in texts]
    lines, owners = [line for own in short for line in own], np.repeat(np.arange(len(short)), list(map(len, short)))
    return Marks(np.array(list(map(digest, lines)), np.uint64), owners), np.array(list(map(len, lines)), np.int64)
