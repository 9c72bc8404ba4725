"""Checks a verdict at other learning rates.

A noisy search may miss a side's best rate. Equal variants then truly differ, and unequal ones may tie.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from triptych.studies import statistics
from triptych.studies.records import Record
from triptych.studies.verdicts import BETTER, EQUIVALENT, WORSE, Match, finite_scores

_BEYOND_TUNING = 5
"""A gap of this many standard deviations of a seed's score needs no rematch, if the searches showed it too."""


class Rematch(NamedTuple):
    """Names one side of a comparison, whose first `seeds` must run again at another learning rate."""

    side: Record
    rate: float
    seeds: int


@dataclass(frozen=True)
class Rematches:
    first: Match
    """Each side is at the rate that its search chose."""

    @property
    def due(self) -> list[Rematch]:
        """Lists the rematches that the verdict waits for."""
        return [rematch for rematch, match in self._played if match is None]

    @property
    def upset(self) -> Rematch | None:
        """Gives the rematch in which the verdict does not hold. Of several, it is the one that its side leads most."""
        return self._deciding[0]

    @property
    def deciding(self) -> Match:
        """Gives the match that the verdict is read from."""
        return self._deciding[1]

    @property
    def depends_on_rate(self) -> bool:
        """Tells whether a rematch contradicts the verdict at a rate which the other side has not run."""
        if not self.upset or self.upset.rate in self._chosen_rates:
            return False
        return self.deciding.verdict in (BETTER, WORSE, EQUIVALENT)

    @property
    def may_be_tuning(self) -> bool:
        """Tells whether a gap could be the searches' doing, and has not been tested for that."""
        return len(self._chosen_rates) > 1 and not (self.upset or self._searches_agree)

    @cached_property
    def _deciding(self) -> tuple[Rematch | None, Match]:
        upsets = [(own, match) for own, match in self._played if match and not self._holds(own.side, match)]
        if self.due or not upsets:
            return None, self.first
        return max(upsets, key=lambda upset: upset[1].lead_of(upset[0].side))

    @cached_property
    def _played(self) -> list[tuple[Rematch, Match | None]]:
        """Pairs each rematch with its result. A side's best rate may be the other's, or one between the two."""
        seeds = len(self.first.seeds) + self.first.record.failed_seeds
        return [
            (Rematch(side, rate, seeds), self._at(side, rate))
            for side in self._challengers
            if side.search
            for rate in side.search.others_within(self._chosen_rates)
        ]

    @property
    def _challengers(self) -> list[Record]:
        """Lists the sides that another rate could take past the verdict."""
        if len(self._chosen_rates) < 2:
            return []
        winner, loser = self.first.order
        if self.first.verdict == EQUIVALENT:
            return [side for side in (loser, winner) if self._could_lead(side)]
        return [loser] if self.first.verdict in (BETTER, WORSE) and not self._is_beyond_tuning else []

    def _at(self, side: Record, rate: float) -> Match | None:
        """Gives the match with one side at another rate, if all of its seeds have run there."""
        first, again = self.first, finite_scores(side.rematches.get(rate, {}), self.first.measure)
        if not set(first.seeds) <= again.keys():
            return None
        scores = [again[seed] for seed in first.seeds]
        return replace(first, own=scores) if side is first.record else replace(first, theirs=scores)

    def _holds(self, side: Record, match: Match) -> bool:
        """A side that does worse at another rate is equivalent still."""
        if self.first.verdict == EQUIVALENT:
            return match.lead_of(side) + match.half_width < match.margin
        return match.verdict == self.first.verdict

    @property
    def _chosen_rates(self) -> set[float]:
        return {
            side.search.best for side in (self.first.record, self.first.baseline) if side.search and side.search.best
        }

    @property
    def _searches_agree(self) -> bool:
        """Tells whether the winner's search runs also beat all of the loser's."""
        winner, loser = self.first.order
        return bool(winner.search and loser.search and winner.search.is_always_ahead_of(loser.search))

    @property
    def _is_beyond_tuning(self) -> bool:
        deviation = math.sqrt(max(map(statistics.variance, (self.first.own, self.first.theirs))))
        return self._searches_agree and abs(self.first.gap.mean) > _BEYOND_TUNING * deviation

    def _could_lead(self, side: Record) -> bool:
        """No rate puts a side a margin ahead of an accuracy that is within the margin of perfect."""
        first = self.first
        others = first.theirs if side is first.record else first.own
        return first.measure.chance is None or statistics.mean(others) + first.margin < first.measure.scale
