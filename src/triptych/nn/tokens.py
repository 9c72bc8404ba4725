"""Defines the control tokens, and pads sequences into a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

CONTROL_TOKENS = ["<pad>", "<s>", "</s>"]
"""A vocabulary that Triptych trains starts with these tokens."""

Tokens = Sequence[int] | np.ndarray
Head = Callable[[Tensor, Tensor], Tensor]
"""A head takes (batch, tokens, width) features and the (vocabulary, width) table. `F.linear` gives the logits."""
Sliced = TypeVar("Sliced", bound=Any)


@dataclass(frozen=True, kw_only=True)
class Template:
    """Describes how the tokens of a text, or of a pair of texts, become a model's input."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    """These tokens separate the texts of a pair. Without any, the model reads no pairs."""
    second_segment: int | None = None
    """This many of the separators still have the first text's token type. With None, the whole pair has that type."""
    keeps_end: bool = False
    """If this is True, a text that is too long loses its start and not its end."""
    prompt: str = ""
    """This text is put before every input, before it is tokenised."""
    unpooled: int = 0
    """Mean pooling leaves out this many of an input's first tokens."""

    @property
    def tokens(self) -> set[int]:
        return {*self.before, *self.between, *self.after}

    @property
    def added(self) -> int:
        """Counts the tokens that the template puts around a text."""
        return len(self.before) + len(self.after)

    def cut(self, tokens: Sliced, size: int) -> Sliced:
        return tokens[max(0, len(tokens) - size) :] if self.keeps_end else tokens[:size]

    def around(self, tokens: Tokens) -> Tokens:
        return np.concatenate([self.before, tokens, self.after]).astype(np.int64) if self.added else tokens


@dataclass(frozen=True)
class ControlTokens:
    """Holds the ids of the control tokens. In a pretrained vocabulary, one token may serve as several."""

    pad: int = 0
    start: int = 1
    end: int = 2
    frame_documents: bool = False
    """If this is True, a classifier reads each document between `start` and `end`, as BERT does.

    A language model then reads it after `start`, as Llama does.
    """
    separators: int = 1
    """This many `end` tokens stand between the texts of a pair."""
    template: Template | None = None
    """A published tokenizer brings a template. Without one, a task makes its own from the fields above."""
    markers: tuple[int, ...] = ()
    """These special tokens, such as a chat's, are recognised in an input and left out of an output."""

    def shown(self, tokens: Tokens) -> list[int]:
        return [token for token in tokens if token not in self.markers]


OWN_CONTROL = ControlTokens()


def both_ends(tokens: Tokens, size: int) -> Tokens:
    """Keeps at most `size` tokens: a quarter from the start, and the rest from the end (Sun et al., 2019)."""
    if len(tokens) <= size:
        return tokens
    return np.concatenate([tokens[: size // 4], tokens[size // 4 - size :]]).astype(np.int32)


def pad(
    sequences: Sequence[Tokens], control: ControlTokens = OWN_CONTROL, *, start: bool = False, end: bool = False
) -> Tensor:
    """Returns (batch, longest) ids, padded on the right. It adds a start and an end token if asked."""
    batch = np.full((len(sequences), max(1, start + max(map(len, sequences)) + end)), control.pad, dtype=np.int64)
    for row, tokens in zip(batch, sequences, strict=True):
        row[:start] = control.start
        row[start : start + len(tokens)] = tokens
        row[start + len(tokens) : start + len(tokens) + end] = control.end
    return torch.from_numpy(batch)
