"""Control tokens, and padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

CONTROL_TOKENS = ["<pad>", "<s>", "</s>"]
"""What a vocabulary that is trained here starts with."""

Tokens = Sequence[int] | np.ndarray
Sliced = TypeVar("Sliced", bound=Any)


@dataclass(frozen=True, kw_only=True)
class Template:
    """How the tokens of a text, or of a pair of texts, become a model's input."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    """What parts the texts of a pair. Without any, the model reads no pairs."""
    second_segment: int | None = None
    """How many of those still have the first text's token type. None if the whole pair has that type."""
    keeps_end: bool = False
    """Whether a text that is too long loses its start, and not its end."""
    prompt: str = ""
    """What is put before every text, ahead of tokenising."""
    unpooled: int = 0
    """How many of an input's first tokens are left out of its mean."""

    @property
    def tokens(self) -> set[int]:
        return {*self.before, *self.between, *self.after}

    @property
    def added(self) -> int:
        """How many tokens it puts around a text."""
        return len(self.before) + len(self.after)

    def cut(self, tokens: Sliced, size: int) -> Sliced:
        return tokens[max(0, len(tokens) - size) :] if self.keeps_end else tokens[:size]

    def around(self, tokens: Tokens) -> Tokens:
        return np.concatenate([self.before, tokens, self.after]).astype(np.int64) if self.added else tokens


@dataclass(frozen=True)
class ControlTokens:
    """Their ids. In a pretrained vocabulary, one token may serve as several."""

    pad: int = 0
    start: int = 1
    end: int = 2
    frame_documents: bool = False
    """Whether a classifier reads each document between `start` and `end`, as BERT does, or a language model
    reads it after `start`, as Llama does."""
    separators: int = 1
    """How many `end` tokens stand between the texts of a pair."""
    template: Template | None = None
    """That of a published tokenizer. Without one, a task makes its own from the fields above."""
    markers: tuple[int, ...] = ()
    """Special tokens that are found in a text, as a chat's are, and that an output does not show."""

    def shown(self, tokens: Tokens) -> list[int]:
        return [token for token in tokens if token not in self.markers]


OWN_CONTROL = ControlTokens()


def both_ends(tokens: Tokens, size: int) -> Tokens:
    """At most `size` tokens: a quarter from the start, and the rest from the end (Sun et al., 2019)."""
    if len(tokens) <= size:
        return tokens
    return np.concatenate([tokens[: size // 4], tokens[size // 4 - size :]]).astype(np.int32)


def pad(
    sequences: Sequence[Tokens], control: ControlTokens = OWN_CONTROL, *, start: bool = False, end: bool = False
) -> Tensor:
    """(batch, longest) ids, padded on the right, each sequence between a start and an end token if asked."""
    batch = np.full((len(sequences), max(1, start + max(map(len, sequences)) + end)), control.pad, dtype=np.int64)
    for row, tokens in zip(batch, sequences, strict=True):
        row[:start] = control.start
        row[start : start + len(tokens)] = tokens
        row[start + len(tokens) : start + len(tokens) + end] = control.end
    return torch.from_numpy(batch)
