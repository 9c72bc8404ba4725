"""Searches learning rates for every variant alike, on validation data, with seeds that are not used again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from triptych.evaluation.scorer import LOSS, Metric
from triptych.studies.statistics import mean
from triptych.studies.variants import MAX_RUNS

DEFAULT_FACTORS = (0.3, 1.0, 3.0)
SEARCH_SEEDS = (0, MAX_RUNS + 1)
"""These are added to the config's seed. The seeds that are compared lie between them."""
MOST_EXTENSIONS = 4
"""The grid grows by at most this many rates."""
SOLVED, STILL_RISING = "solved", "cap"
"""A run that trains until it is done gives one of these as its `ending`, or another if it has stopped improving."""
_NEAR_CHANCE = 0.02


@dataclass(frozen=True)
class Search:
    metric: str
    scores: dict[float, float | None]
    """Maps each rate, from the lowest, to its mean score, or to None if a run diverged."""
    best: float | None
    edge: str | None = None
    """Is `lowest` or `highest`, if that rate is the best and does better than its neighbour."""
    peak: float | None = None
    """Holds the merit of the best single run at any rate. Merit is the score, signed so that more is better."""
    low: float | None = None
    """Holds the merit of the worst run at the best rate."""

    def is_always_ahead_of(self, other: "Search") -> bool:
        return self.low is not None and other.peak is not None and self.low > other.peak

    def others_within(self, ends: set[float]) -> list[float]:
        """Lists these two rates and the grid's between them, except its best and those that diverged."""
        rates = {*ends, *(rate for rate in self.scores if min(ends) < rate < max(ends))} - {self.best}
        return sorted(rate for rate in rates if self.scores.get(rate, 0) is not None)

    @property
    def next_rate(self) -> float | None:
        """Continues the grid past its best edge, or downwards if every rate has diverged."""
        rates = list(self.scores)
        if self.edge == "highest":
            return _rounded(rates[-1] ** 2 / rates[-2])
        return _rounded(rates[0] ** 2 / rates[1]) if self.edge or self.best is None else None


class _Rank(NamedTuple):
    merit: float
    speed: float
    is_inside: bool
    fit: float


def factors_of(tune: bool | Sequence[float], usual: Sequence[float]) -> Sequence[float]:
    """Gives the multiples of the rate to search. There are none if the rate itself is the only one."""
    factors = tuple(usual if tune is True else tune or ())
    return () if factors == (1,) else factors


def first_rates(own: float, factors: Sequence[float]) -> list[float]:
    return [_rounded(factor * own) for factor in factors]


def choose_rate(metric: Metric, results: Mapping[float, Sequence[Mapping[str, Any]]]) -> Search:
    """Chooses among rates, given the results of each one's runs, by the mean of the metric that picks a checkpoint.

    All solved runs score the same, and so do all at chance. Of rates that always solve, the quickest wins. Any other
    tie goes to a rate inside the grid, since one at its edge may be a step from failing, and then to the loss.
    """
    name, sign, rates = f"validation/{metric.name}", 1 if metric.higher_is_better else -1, sorted(results)
    top = metric.scale if metric.higher_is_better else 0

    def merit(run: Mapping[str, Any]) -> float:
        return top if _is_solved(run) else sign * _or_chance(run["metrics"][name], metric)

    def rank(rate: float) -> _Rank:
        runs = results[rate]
        return _Rank(
            mean(list(map(merit, runs))),
            -mean([run["training"]["steps"] for run in runs]) if all(map(_is_solved, runs)) else -math.inf,
            rates[0] < rate < rates[-1],
            -mean([run["metrics"].get(f"validation/{LOSS.name}", 0) for run in runs]),
        )

    means = {rate: mean([run.get("metrics", {}).get(name, math.nan) for run in results[rate]]) for rate in rates}
    ranks = {rate: rank(rate) for rate in rates if math.isfinite(means[rate])}
    best, edge = max(ranks, key=ranks.__getitem__, default=None), None
    for side, (rate, neighbour) in {"lowest": rates[:2], "highest": rates[:-3:-1]}.items():
        if rate == best and (neighbour not in ranks or ranks[rate][:2] != ranks[neighbour][:2]):
            edge = side
    peak = max((merit(run) for rate in ranks for run in results[rate]), default=None)
    low = None if best is None else min(map(merit, results[best]))
    return Search(name, {rate: means[rate] if rate in ranks else None for rate in rates}, best, edge, peak, low)


def _is_solved(run: Mapping[str, Any]) -> bool:
    return run["training"].get("ending") == SOLVED


def _or_chance(score: float, metric: Metric) -> float:
    is_guess = metric.chance is not None and score <= metric.chance + _NEAR_CHANCE * metric.scale
    return metric.chance or 0 if is_guess else score


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")
