"""Holds the rules that a published model sets for generating tokens."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Generation:
    banned: tuple[int, ...] = ()
    """These tokens are never generated."""
    renormalise: bool = False
    """If this is True, the other tokens share the probability of the banned ones."""
    stops: tuple[int, ...] = ()
    """These tokens end a text, as the end token does."""
    force_end: bool = False
    """If this is True, the last token that the limit allows is always the end token."""
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)
    """Holds the model's defaults for a SamplingConfig."""

    def log_probabilities(self, logits: Tensor, history: Tensor | None = None) -> Tensor:
        """Applies the rules to the next token's (rows, vocabulary) logits, given the (rows, length) tokens so far.

        The logits may be overwritten, since a beam's do not fit in a CPU's cache twice.
        """
        if history is not None and self.repetition_penalty != 1:  # The penalty follows Keskar et al., 2019.
            seen, penalty = logits.gather(1, history), self.repetition_penalty
            logits = logits.scatter(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))
        log_probs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu and not logits.requires_grad else None)
        if history is not None:
            log_probs = block_repeats(log_probs, history, self.no_repeat_ngram)
        if self.banned:
            log_probs[:, list(self.banned)] = -torch.inf
        return log_probs.log_softmax(-1) if self.renormalise else log_probs


NO_RULES = Generation()


def block_repeats(log_probs: Tensor, history: Tensor, size: int) -> Tensor:
    """Rules out each token that would complete an n-gram which its row already holds."""
    if size == 0 or history.shape[1] < size:
        return log_probs
    ngrams = history.unfold(1, size, 1)
    prefix = history[:, None, history.shape[1] - size + 1 :]
    rows, starts = (ngrams[..., :-1] == prefix).all(-1).nonzero(as_tuple=True)
    return log_probs.index_put((rows, ngrams[rows, starts, -1]), log_probs.new_tensor(-torch.inf))
