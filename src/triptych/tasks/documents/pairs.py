"""Two texts as one document. As text, a tab stands between them, and as tokens, the tokenizer's separators do."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from triptych.data.files.text import join_fields
from triptych.errors import require
from triptych.nn.tokens import ControlTokens, Tokens


class Pair(str):
    @classmethod
    def of(cls, cells: Sequence[Any]) -> "Pair":
        """Joins cells into a pair. The last cell is the second text, and the others make the first."""
        return cls("\t".join(join_fields(side).replace("\t", " ") for side in (cells[:-1], cells[-1:])))


def separators(control: ControlTokens) -> tuple[int, ...]:
    """Gives the tokens that stand between a pair's two texts. The first is always the end token."""
    found = control.template.between if control.template else (control.end,) * control.separators
    require(
        found,
        "This model's tokenizer has a template for pairs that Triptych cannot reproduce: it must frame a pair as it "
        "does one text, with a token between the two. Give the pair as one text.",
    )
    return found


def joined(first: Iterable[int], second: Iterable[int], control: ControlTokens) -> list[int]:
    return [*first, *separators(control), *second]


def kept_places(tokens: Tokens, room: int, control: ControlTokens) -> np.ndarray:
    """Gives the positions that stay when a pair is cut to `room`. The longer text is cut first, as in transformers."""
    middle, between = int(np.flatnonzero(np.asarray(tokens) == control.end)[0]), len(separators(control))
    start, room = middle + between, room - between
    sizes = middle, len(tokens) - start
    shorter = min(*sizes, room // 2)
    longer = min(max(sizes), room - shorter)
    first, second = (longer, shorter) if sizes[0] > sizes[1] else (shorter, longer)
    if control.template and control.template.keeps_end:
        return np.r_[middle - first : start, len(tokens) - second : len(tokens)]
    return np.r_[:first, middle : start + second]
