"""Runs beam search on a batch. A beam of one is greedy search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from triptych.errors import require_range
from triptych.nn.extensions import best_extensions
from triptych.nn.generation import block_repeats
from triptych.nn.tokens import OWN_CONTROL, ControlTokens


class Stepper(Protocol):
    """Decodes a batch of sequences, one token at a time."""

    def step(self, tokens: Tensor) -> Tensor:
        """Takes each row's newest token, (rows,), and gives log-probabilities of the next, (rows, vocabulary)."""

    def select(self, rows: Tensor) -> None:
        """Continues with these rows, (sentences, width). Sentences may leave, but keep their order and own rows."""


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """How translations are searched for."""

    beam_size: int = 5
    """Hypotheses kept for each sentence; 1 is greedy search."""
    length_penalty: float = 1.0
    """A hypothesis scores its log-probability divided by its length to this power."""
    no_repeat_ngram: int = 0
    """Forbids repeating any run of this many tokens; 0 allows all."""
    max_length: int | None = None
    """Most tokens in a translation. Default: it follows from its source's, as the training targets did."""

    def __post_init__(self) -> None:
        require_range(self, "", "beam_size", low=1, high=1000)
        require_range(self, "", "max_length", low=1)
        require_range(self, "", "no_repeat_ngram", low=0)
        require_range(self, "", "length_penalty", low=-10, high=10)


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    """The start and end tokens are not included."""


def beam_search(
    stepper: Stepper,
    limits: Sequence[int],
    config: SearchConfig,
    device: torch.device,
    control: ControlTokens = OWN_CONTROL,
    *,
    force_end: bool = False,
) -> list[list[Hypothesis]]:
    """Returns up to `beam_size` hypotheses a sentence, best first. `limits` bounds each length, end token included.

    A sentence leaves the batch once its beam is full of ended hypotheses that no open one currently beats. One that
    meets a NaN leaves at once, with an empty hypothesis of that score.
    """
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    active = list(range(len(limits)))
    history = torch.full((len(active), 1), control.start, device=device)  # (sentences · width, length)
    scores = torch.zeros(len(active), 1, device=device)  # (sentences, width)
    while active:
        length = history.shape[1]
        log_probs = block_repeats(stepper.step(history[:, -1]), history[:, 1:], config.no_repeat_ngram)
        at_limit = torch.tensor([length >= limits[sentence] for sentence in active], device=device)
        if force_end and (forced := at_limit.repeat_interleave(scores.shape[1])).any():
            log_probs[forced], log_probs[forced, control.end] = -torch.inf, 0
        scores, rows, tokens = best_extensions(scores, log_probs, 2 * config.beam_size)
        is_broken = scores.isnan().any(1)
        for i in is_broken.nonzero()[:, 0].tolist():
            finished[active[i]] = [Hypothesis(torch.nan, [])]
        scores = scores.masked_fill(is_broken[:, None], -torch.inf)
        history = torch.cat([history[rows], tokens[..., None]], dim=-1)
        ends = (tokens == control.end) | at_limit[:, None]
        penalty = length**config.length_penalty
        _collect_finished(
            finished, active, ends[:, : config.beam_size], scores / penalty, history, config.beam_size, control.end
        )

        scores, open_ = scores.masked_fill(ends, -torch.inf).topk(min(config.beam_size, scores.shape[1]))
        best_open = (scores[:, 0] / penalty).tolist()
        kept = [
            i
            for i, sentence in enumerate(active)
            if best_open[i] > _score_to_beat(finished[sentence], config.beam_size)
        ]
        keep = torch.tensor(kept, dtype=torch.long, device=device)
        active, scores = [active[i] for i in kept], scores[keep]
        history = history[keep[:, None], open_[keep]].flatten(0, 1)
        stepper.select(rows[keep[:, None], open_[keep]])
    return finished


def _collect_finished(
    finished: list[list[Hypothesis]],
    active: list[int],
    ends: Tensor,
    scores: Tensor,
    history: Tensor,
    size: int,
    end: int,
) -> None:
    where = (ends & scores[:, : ends.shape[1]].isfinite()).nonzero(as_tuple=True)
    for i, score, tokens in zip(where[0].tolist(), scores[where].tolist(), history[where].tolist(), strict=True):
        hypotheses = finished[active[i]]
        hypotheses.append(Hypothesis(score, tokens[1:-1] if tokens[-1] == end else tokens[1:]))
        hypotheses[:] = sorted(hypotheses, reverse=True)[:size]


def _score_to_beat(hypotheses: list[Hypothesis], size: int) -> float:
    return hypotheses[-1].score if len(hypotheses) == size else -torch.inf
