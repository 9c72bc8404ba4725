"""Computes Student's t over seeds, and Holm's correction for the number of comparisons."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from scipy import integrate, optimize, special, stats

LEVEL, POWER = 0.05, 0.8


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Holds half of the 95% interval. It is None for one value or equal ones, which say nothing about the noise."""


def estimate(values: Sequence[float]) -> Estimate | None:
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    mean, margin = statistics.fmean(values), _critical(LEVEL, len(values)) * _standard_error(values)
    return Estimate(mean, margin if margin > 1e-12 * max(1, abs(mean)) else None)


def p_value(differences: Sequence[float]) -> float:
    """Returns the two-sided p-value of two or more paired differences."""
    mean, error = statistics.fmean(differences), _standard_error(differences)
    return float(2 * special.stdtr(len(differences) - 1, -abs(mean) / error) if error else not mean)


def holm(p: Sequence[float]) -> list[float]:
    """Corrects p-values by Holm's method, so that the chance of any false finding is at most LEVEL."""
    corrected, largest = [1.0] * len(p), 0.0
    for rank, number in enumerate(sorted(range(len(p)), key=p.__getitem__)):
        corrected[number] = largest = max(largest, min(1.0, (len(p) - rank) * p[number]))
    return corrected


def detectable(differences: Sequence[float], level: float) -> float:
    """Returns the true difference that four of five studies with this noise would find, at this level of p."""
    return _standard_error(differences) * _detectable(level, len(differences))


def _standard_error(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values))


@cache
def _critical(level: float, count: int) -> float:
    return float(stats.t.isf(level / 2, count - 1))


@cache
def _detectable(level: float, count: int) -> float:
    """Returns the smallest detectable difference, in standard errors."""
    critical, freedom = _critical(level, count), count - 1

    def power(shift: float) -> float:
        # scipy's noncentral t fails for the large values that two or three seeds lead to.
        def given(noise: float) -> float:
            return stats.norm.pdf(noise) * stats.chi2.cdf(freedom * ((shift + noise) / critical) ** 2, freedom)

        return integrate.fixed_quad(given, -8, 8, n=200)[0]

    return float(optimize.brentq(lambda shift: power(shift) - POWER, 0, 3 * critical + 3))
