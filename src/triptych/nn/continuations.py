"""Scores given continuations of given contexts, which is what most benchmarks of language models ask."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triptych.core.parts import linear
from triptych.nn.tokens import Tokens, pad

_LOGITS_AT_ONCE = 1 << 24


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """It is true if each of the continuation's tokens is the likeliest."""


class Question(NamedTuple):
    """Continuations that differ only in their last token have the same input, and share one forward pass."""

    tokens: Tokens
    continuations: list[Tokens]


def likelihoods(network: nn.Module, questions: Sequence[Question], device: torch.device) -> list[list[Likelihood]]:
    """Runs the questions as one batch. Logits are computed only where a continuation is predicted."""
    asked = [(row, own) for row, question in enumerate(questions) for own in question.continuations]
    cells = [
        (row, len(questions[row].tokens) - len(own) + place, int(token))
        for row, own in asked
        for place, token in enumerate(own)
    ]
    rows, places, targets = torch.tensor(cells, device=device).T

    def head(features: Tensor, table: Tensor) -> Tensor:
        size = max(1, _LOGITS_AT_ONCE // len(table))
        chunks = zip(features[rows, places].split(size), targets.split(size), strict=True)
        return torch.cat([_scored(linear(x, table), y) for x, y in chunks])

    scored = network(pad([question.tokens for question in questions]).to(device), head).cpu().double()
    found: list[list[Likelihood]] = [[] for _ in questions]
    for (row, _), own in zip(asked, scored.split([len(own) for _, own in asked]), strict=True):
        found[row].append(Likelihood(float(own[:, 0].sum()), bool(own[:, 1].all())))
    return found


def _scored(logits: Tensor, targets: Tensor) -> Tensor:
    """Gives each target's log-probability, and 1 if it is the likeliest token."""
    log_probs = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return torch.stack([log_probs, (logits.argmax(-1) == targets).to(log_probs.dtype)], dim=1)
