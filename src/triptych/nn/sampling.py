"""Continues prompts, greedily or by sampling each token."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from triptych.errors import require, require_range
from triptych.nn.beam import Hypothesis
from triptych.nn.tokens import Tokens

IsDone = Callable[[list[int]], bool]
"""Tells from a continuation's tokens so far whether it should end."""


class Continuer(Protocol):
    def step(self, history: Tensor) -> Tensor:
        """Takes all tokens so far, (rows, length), and gives log-probabilities of the next, (rows, vocabulary)."""

    def select(self, rows: Tensor) -> None:
        """Continues with these rows."""


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    max_new_tokens: int = 50
    max_context: int | None = None
    """The model reads at most this many tokens. Default: as many as its positions suit."""
    temperature: float | None = None
    """0 always takes the likeliest token. Default: 1 if any setting below is given, and otherwise 0."""
    top_k: int | None = None
    """Draw among this many likeliest tokens."""
    top_p: float | None = None
    """Draw among the fewest likeliest tokens whose probabilities reach this (Holtzman et al., 2020)."""
    seed: int | None = None
    """Seed of the sampling. Default: another draw each time."""

    def __post_init__(self) -> None:
        require_range(self, "", "max_new_tokens", low=1, high=1_000_000)
        require_range(self, "", "max_context", low=2, high=1_000_000)
        require_range(self, "", "temperature", low=0, high=1000)
        require_range(self, "", "top_k", low=1)
        require_range(self, "", "seed", low=0)
        require(self.top_p is None or 0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        for name in ("top_k", "top_p", "seed"):
            require(
                self.temperature != 0 or getattr(self, name) is None,
                f"{name} is for drawing tokens, and temperature 0 always takes the likeliest: leave one of them out.",
            )

    @property
    def is_greedy(self) -> bool:
        if self.temperature is None:
            return self.top_k is None and self.top_p is None and self.seed is None
        return self.temperature == 0


def next_token_probabilities(log_probs: Tensor, config: SamplingConfig) -> Tensor:
    """Returns (rows, vocabulary) probabilities, after applying the temperature, then top-k, then top-p."""
    scores = (log_probs - log_probs.amax(-1, keepdim=True)) / (config.temperature or 1.0)
    if config.top_k is not None:
        floor = scores.topk(min(config.top_k, scores.shape[1])).values[:, -1:]
        scores = scores.masked_fill(scores < floor, -torch.inf)
    if config.top_p is not None:
        ranked, order = scores.softmax(-1).sort(descending=True)
        is_spare = ranked.cumsum(-1) - ranked >= config.top_p
        scores = scores.masked_fill(is_spare.scatter(1, order, is_spare), -torch.inf)
    return scores.softmax(-1)


@torch.inference_mode()
def continue_prompts(
    model: Continuer,
    prompts: Sequence[Tokens],
    numbers: Sequence[int],
    config: SamplingConfig,
    end: int,
    device: torch.device,
    stops: Collection[int] = (),
    is_done: IsDone | None = None,
) -> list[Hypothesis]:
    """Returns each prompt's new tokens, without `end` or one of the `stops`, and their mean log-probability.

    Rows advance together from the shortest prompt's end, and a longer one is fed its own tokens until they run out. So
    nothing is padded. Each draws from a stream that the seed and its number decide, whatever else is in the batch.
    A row that meets a NaN ends there, with that score.
    """
    streams = [np.random.default_rng(None if config.seed is None else [config.seed, number]) for number in numbers]
    drawn: list[list[tuple[int, float]]] = [[] for _ in prompts]
    ends = {end, *stops}
    active, shortest = list(range(len(prompts))), min(map(len, prompts))
    history = torch.tensor([list(prompt[:shortest]) for prompt in prompts], device=device)
    while active:
        log_probs, place = model.step(history), history.shape[1]
        tokens = [int(prompts[row][place]) if place < len(prompts[row]) else end for row in active]
        if free := [i for i, row in enumerate(active) if place >= len(prompts[row])]:
            own = log_probs[free]
            is_broken = own.amax(-1).isnan()
            own[is_broken] = 0  # Nothing can be drawn from NaN.
            chosen = _choose(own, config, [streams[active[i]] for i in free])
            scores = log_probs[free, chosen].masked_fill(is_broken, torch.nan).tolist()
            for i, token, score in zip(free, chosen, scores, strict=True):
                tokens[i] = end if math.isnan(score) else token
                drawn[active[i]].append((tokens[i], score))
        ended = {i for i in free if tokens[i] in ends or len(drawn[active[i]]) == config.max_new_tokens}
        if is_done:
            ended |= {i for i in free if is_done([token for token, _ in drawn[active[i]]])}
        history = torch.cat([history, history.new_tensor(tokens)[:, None]], dim=1)
        if ended:
            kept = [i for i in range(len(active)) if i not in ended]
            active, history = [active[i] for i in kept], history[kept]
            model.select(history.new_tensor(kept))
    return [Hypothesis(sum(s for _, s in row) / len(row), [t for t, _ in row if t not in ends]) for row in drawn]


def _choose(log_probs: Tensor, config: SamplingConfig, streams: Sequence[np.random.Generator]) -> list[int]:
    if config.is_greedy:
        return log_probs.argmax(-1).tolist()
    totals = next_token_probabilities(log_probs, config).cpu().double().cumsum(-1)
    draws = totals.new_tensor([[stream.random()] for stream in streams]) * totals[:, -1:]
    return torch.searchsorted(totals, draws, right=True).flatten().tolist()
