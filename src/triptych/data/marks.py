"""Computes marks, which are 64-bit hashes of an example. Two examples that share a mark count as copies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from triptych.data.digests import digest, folded
from triptych.data.reader import Example, Stored

Marker = Callable[[list[Example]], Iterable[Sequence[int]]]
"""Gives each example's marks. The first decides its split, so no setting of a model may change it."""


def unordered(marks: Iterable[int]) -> int:
    """Combines several marks into one that does not depend on their order."""
    return digest(np.array(sorted(marks), np.uint64))


def input_marks(examples: list[Example]) -> list[list[int]]:
    return [_marks_of(example.input) for example in examples]


def _marks_of(item: Any) -> list[int]:
    if isinstance(item, Stored):
        return [item.source_digest, item.digest]
    return [digest(folded(item) if isinstance(item, str) else item)]
