"""Student's t over seeds, and Holm's correction for the number of comparisons."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from scipy import integrate, optimize, stats

LEVEL, POWER = 0.05, 0.8


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half of the 95% interval. None for a single value or equal ones, which say nothing of the noise."""


class Corrected(NamedTuple):
    p: float
    corrected_p: float
    detectable: float
    """A true difference of this size would be found in four of five studies with the same noise."""


def estimate(values: Sequence[float]) -> Estimate | None:
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    mean, margin = statistics.fmean(values), _critical(LEVEL, len(values)) * _standard_error(values)
    return Estimate(mean, margin if margin > 1e-12 * max(1, abs(mean)) else None)


def correct(differences: Sequence[Sequence[float]]) -> list[Corrected]:
    """Tests each comparison's paired differences, which must vary (Holm, 1979).

    Of those with no true difference, the chance that any gets a corrected p below LEVEL is at most LEVEL.
    """
    errors, counts = list(map(_standard_error, differences)), list(map(len, differences))
    t = [abs(statistics.fmean(values)) / error for values, error in zip(differences, errors, strict=True)]
    p = (2 * stats.t.sf(t, [count - 1 for count in counts])).tolist()
    corrected, largest = {}, 0.0
    for rank, number in enumerate(sorted(range(len(p)), key=p.__getitem__)):
        corrected[number] = largest = max(largest, min(1.0, (len(p) - rank) * p[number]))
    # One more comparison would have been found, had it reached the level at which the procedure stopped.
    level = LEVEL / max(1, sum(value >= LEVEL for value in corrected.values()))
    return [Corrected(p[i], corrected[i], errors[i] * _detectable(level, counts[i])) for i in range(len(p))]


def _standard_error(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values))


@cache
def _critical(level: float, count: int) -> float:
    return float(stats.t.isf(level / 2, count - 1))


@cache
def _detectable(level: float, count: int) -> float:
    """In standard errors."""
    critical, freedom = _critical(level, count), count - 1

    def power(shift: float) -> float:
        # scipy's noncentral t fails for the large values that two or three seeds lead to.
        def given(noise: float) -> float:
            return stats.norm.pdf(noise) * stats.chi2.cdf(freedom * ((shift + noise) / critical) ** 2, freedom)

        return integrate.fixed_quad(given, -8, 8, n=200)[0]

    return float(optimize.brentq(lambda shift: power(shift) - POWER, 0, 3 * critical + 3))
