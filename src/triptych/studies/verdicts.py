"""Reads a verdict from the scores of two variants on the same seeds. docs/ablations.md has the method."""

from dataclasses import dataclass
from functools import cached_property

from triptych.evaluation.scorer import Metric
from triptych.studies import statistics
from triptych.studies.records import Record, Scores
from triptych.studies.statistics import Difference, fewest_to_agree, fewest_to_differ

BETTER, WORSE, EQUIVALENT, UNDECIDED = VERDICTS = "better", "worse", "equivalent", "undecided"
BASELINE, NOT_JUDGED, OTHER_TOKENS = "baseline", "not judged", "scored on other tokens"
AT_CHANCE, STILL_IMPROVING = "no verdict: both are at chance", "no verdict: still improving"
_LARGEST = 1e150
"""A larger score, such as the perplexity of a run that has blown up, counts as not finite: its square is not."""


@dataclass(frozen=True)
class Match:
    """Holds a variant's scores and its baseline's, each at one learning rate, in the order of `seeds`."""

    record: Record
    baseline: Record
    measure: Metric
    seeds: list[int]
    own: list[float]
    theirs: list[float]
    margin: float
    level: float

    @cached_property
    def gap(self) -> Difference:
        return statistics.difference(self.own, self.theirs, self.level)

    @cached_property
    def half_width(self) -> float:
        return self.gap.half_width(self.level)

    @property
    def order(self) -> tuple[Record, Record]:
        """Gives the side that is ahead, and then the other."""
        is_behind = (self.gap.mean < 0) == self.measure.higher_is_better
        return (self.baseline, self.record) if is_behind else (self.record, self.baseline)

    def lead_of(self, side: Record) -> float:
        return abs(self.gap.mean) * (1 if self.order[0] is side else -1)

    @cached_property
    def verdict(self) -> str:
        """A clear difference of under half the margin waits, since it will prove equivalent."""
        size, (winner, loser) = abs(self.gap.mean), self.order
        if loser.is_still_improving(self.seeds):  # More seeds would prove nothing.
            return STILL_IMPROVING
        if size + self.half_width < self.margin and len(self.seeds) >= fewest_to_agree(self.level):
            return STILL_IMPROVING if winner.is_still_improving(self.seeds) else EQUIVALENT
        if size > max(self.half_width, self.margin / 2) and len(self.seeds) >= fewest_to_differ(self.level):
            return WORSE if loser is self.record else BETTER
        return UNDECIDED


def finite_scores(scores: Scores, measure: Metric) -> dict[int, float]:
    """Maps each seed to its score, if that is finite."""
    return {seed: value for seed, value in scores.get(measure.name, {}).items() if abs(value) < _LARGEST}
