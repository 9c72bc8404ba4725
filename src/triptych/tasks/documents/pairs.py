"""Two texts as one document. As text, a tab stands between them, and as tokens, the end token does."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from triptych.data.text import join_fields
from triptych.nn.tokens import ControlTokens, Tokens


class Pair(str):
    @classmethod
    def of(cls, cells: Sequence[Any]) -> "Pair":
        """The last cell is the second text."""
        return cls("\t".join(join_fields(side).replace("\t", " ") for side in (cells[:-1], cells[-1:])))


def joined(first: Iterable[int], second: Iterable[int], control: ControlTokens) -> list[int]:
    return [*first, *[control.end] * control.separators, *second]


def kept_places(tokens: Tokens, room: int, control: ControlTokens) -> np.ndarray:
    """Of a pair that is cut to `room` tokens: the longer text loses its end first, as in transformers."""
    middle, room = int(np.flatnonzero(np.asarray(tokens) == control.end)[0]), room - control.separators
    start = middle + control.separators
    sizes = middle, len(tokens) - start
    shorter = min(*sizes, room // 2)
    longer = min(max(sizes), room - shorter)
    first, second = (longer, shorter) if sizes[0] > sizes[1] else (shorter, longer)
    return np.r_[:first, middle : start + second]
