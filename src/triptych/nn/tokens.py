"""Control tokens, and padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

CONTROL_TOKENS = ["<pad>", "<s>", "</s>"]
"""What a vocabulary that is trained here starts with."""

Tokens = Sequence[int] | np.ndarray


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
