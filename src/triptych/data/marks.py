"""Computes marks, which are 64-bit hashes of an example. Two examples that share a mark count as copies."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from triptych.data.reader import Example, Stored

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
Marker = Callable[[list[Example]], Iterable[Sequence[int]]]
"""Gives each example's marks. The first decides its split, so no setting of a model may change it."""


def digest(content: Any) -> int:
    """Hashes a text, bytes or numbers."""
    if not isinstance(content, bytes):
        content = content.encode(errors="replace") if isinstance(content, str) else np.asarray(content).tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def folded(text: str) -> str:
    """Removes what a tokenizer may ignore: letter case, spacing, and how a character is composed."""
    return " ".join(_INVISIBLE.sub("", normalize("NFKC", text)).casefold().split())


def unordered(marks: Iterable[int]) -> int:
    """Combines several marks into one that does not depend on their order."""
    return digest(np.array(sorted(marks), np.uint64))


def input_marks(examples: list[Example]) -> list[list[int]]:
    return [_marks_of(example.input) for example in examples]


def _marks_of(item: Any) -> list[int]:
    if isinstance(item, Stored):
        return [item.source_digest, item.digest]
    return [digest(folded(item) if isinstance(item, str) else item)]
