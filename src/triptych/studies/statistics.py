"""Computes intervals over seeds, and how many seeds a verdict takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy import special

LEVEL = 0.05
"""Bounds the chance that a variant gets any false verdict in a study."""
_GROWTH = 1.7
"""A round has at most this many times the seeds of the one before."""
_DOUBT = 0.15
"""In planning seeds, the noise is taken to be larger and the difference smaller than all but this share allows."""


class Estimate(NamedTuple):
    mean: float
    half_width: float | None
    """Holds half of the interval, or None if the seeds say nothing about the noise."""


class Difference(NamedTuple):
    """Holds the difference of two means, and its standard error with that error's degrees of freedom."""

    mean: float
    error: float
    freedom: float
    seeds: int

    def half_width(self, level: float) -> float:
        """Spends half of the level, since the narrower of two intervals was chosen."""
        return -float(special.stdtrit(self.freedom, level / 4)) * self.error

    def with_seeds(self, seeds: int) -> "Difference":
        freedom = self.freedom * (seeds - 1) / (self.seeds - 1)
        return Difference(self.mean, self.error * math.sqrt(self.seeds / seeds), freedom, seeds)

    @property
    def doubt(self) -> float:
        """Says how far the true difference may well be from this one."""
        return -float(special.stdtrit(self.freedom, _DOUBT)) * self.error

    def with_more_noise(self) -> "Difference":
        return self._replace(error=self.error * math.sqrt(self.freedom / special.chdtri(self.freedom, 1 - _DOUBT)))


def rounds_of(first: int, most: int) -> list[int]:
    """Lists the numbers of seeds at which a study looks at its scores."""
    steps = math.ceil(math.log(most / first, _GROWTH))
    return sorted({most, *(round(first * (most / first) ** (step / steps)) for step in range(steps))})


def estimate(values: Sequence[float]) -> Estimate | None:
    """Gives the mean with Student's 95% interval."""
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    half_width = -float(special.stdtrit(len(values) - 1, LEVEL / 2)) * math.sqrt(variance(values) / len(values))
    return Estimate(mean(values), half_width if half_width > 1e-12 * max(1, abs(mean(values))) else None)


def difference(values: Sequence[float], others: Sequence[float], level: float) -> Difference:
    """Compares the scores of the same two or more seeds, by the paired t or by Welch's, whichever is narrower.

    Close variants share their noise, which pairing cancels. Distant ones do not, and there it only costs freedom.
    """
    seeds, gaps = len(values), [value - other for value, other in zip(values, others, strict=True)]
    paired = Difference(mean(gaps), math.sqrt(variance(gaps) / seeds), seeds - 1, seeds)
    if not paired.error:
        return paired
    own, theirs = variance(values), variance(others)
    freedom = (seeds - 1) / ((own / (own + theirs)) ** 2 + (theirs / (own + theirs)) ** 2)
    welch = Difference(paired.mean, math.sqrt((own + theirs) / seeds), freedom, seeds)
    return min(paired, welch, key=lambda found: found.half_width(level))


def between(first: Difference, second: Difference) -> Difference:
    """Subtracts one difference from another, whose runs are independent of it, with Welch's degrees of freedom."""
    error, seeds = math.hypot(first.error, second.error), min(first.seeds, second.seeds)
    shares = sum((own.error / error) ** 4 / own.freedom for own in (first, second)) if error else 1 / (seeds - 1)
    return Difference(first.mean - second.mean, error, 1 / shares, seeds)


def fewest_to_differ(level: float) -> int:
    """Counts the seeds below which coin flips would too often solve a task in all runs of one side and no other.

    The t interval cannot see that risk, since such runs show no noise.
    """
    return max(2, math.ceil(math.log(2 / level, 4)))


def fewest_to_agree(level: float) -> int:
    """Counts the seeds below which a variant that fails in half of its runs would too often fail in none."""
    return math.ceil(math.log2(1 / level))


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def variance(values: Sequence[float]) -> float:
    centre = mean(values)
    return math.fsum((value - centre) ** 2 for value in values) / (len(values) - 1)
