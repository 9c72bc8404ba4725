"""Perplexity, from each window's summed loss and its number of tokens."""

import math
from collections.abc import Sequence

import numpy as np

from triptych.scoring.bootstrap import RESAMPLES

_LARGEST_EXPONENT = 700


def score_losses(windows: Sequence[tuple[float, int]]) -> dict[str, float]:
    loss = sum(loss for loss, _ in windows) / sum(tokens for _, tokens in windows)
    return {"perplexity": math.exp(min(loss, _LARGEST_EXPONENT)), "loss": loss}


def perplexity_interval(windows: Sequence[tuple[float, int]]) -> list[float]:
    """The 95% percentile interval over resamplings of the windows."""
    values, random = np.array(windows), np.random.default_rng(0)
    totals = np.array([values[random.integers(len(values), size=len(values))].sum(0) for _ in range(RESAMPLES)])
    return np.exp(np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5]).clip(max=_LARGEST_EXPONENT)).tolist()
