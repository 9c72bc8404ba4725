"""Reads a verdict from the scores of two variants on the same seeds. docs/ablations.md has the method."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from triptych.evaluation.scorer import Metric
from triptych.studies import statistics
from triptych.studies.records import Record, Scores
from triptych.studies.statistics import Difference, fewest_to_agree, fewest_to_differ

BETTER, WORSE, EQUIVALENT, UNDECIDED = VERDICTS = "better", "worse", "equivalent", "undecided"
BASELINE, NOT_JUDGED, OTHER_TOKENS = "baseline", "not judged", "scored on other tokens"
AT_CHANCE, STILL_IMPROVING = "no verdict: both are at chance", "no verdict: still improving"
SEEDS_FAILED = "no verdict: too many seeds failed"
_LARGEST = 1e150
"""A larger score, such as the perplexity of a run that has blown up, counts as not finite: its square is not."""


class Side(NamedTuple):
    """Holds one variant's runs at one learning rate."""

    record: Record
    scores: list[float]
    is_still_improving: bool
    """Longer training would improve its mean."""
    has_lost_seeds: bool
    """Its mean is that of the runs which survived, and so flatters it."""


@dataclass(frozen=True)
class Match:
    own: Side
    theirs: Side
    """The baseline has the same seeds, in the same order."""
    measure: Metric
    margin: float
    level: float

    @cached_property
    def gap(self) -> Difference:
        return statistics.difference(self.own.scores, self.theirs.scores, self.level)

    @cached_property
    def half_width(self) -> float:
        return self.gap.half_width(self.level)

    @property
    def order(self) -> tuple[Side, Side]:
        """Gives the side that is ahead, and then the other."""
        is_behind = (self.gap.mean < 0) == self.measure.higher_is_better
        return (self.theirs, self.own) if is_behind else (self.own, self.theirs)

    def lead_of(self, record: Record) -> float:
        return abs(self.gap.mean) * (1 if self.order[0].record is record else -1)

    @cached_property
    def verdict(self) -> str:
        """A clear difference waits if its interval is within the margin, or if it is under half of that."""
        size, (winner, loser) = abs(self.gap.mean), self.order
        if loser.is_still_improving:  # More seeds would prove nothing.
            return STILL_IMPROVING
        if winner.has_lost_seeds:
            return SEEDS_FAILED
        if size + self.half_width < self.margin:
            if self.gap.seeds < fewest_to_agree(self.level):
                return UNDECIDED
            if winner.is_still_improving:
                return STILL_IMPROVING
            return SEEDS_FAILED if loser.has_lost_seeds else EQUIVALENT
        if size > max(self.half_width, self.margin / 2) and self.gap.seeds >= fewest_to_differ(self.level):
            return WORSE if loser is self.own else BETTER
        return UNDECIDED


def finite_scores(scores: Scores, measure: Metric) -> dict[int, float]:
    """Maps each seed to its score, if that is finite."""
    return {seed: value for seed, value in scores.get(measure.name, {}).items() if abs(value) < _LARGEST}
