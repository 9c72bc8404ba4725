"""Checks a verdict at other learning rates.

A noisy search may miss a side's best rate. Equal variants then truly differ, and unequal ones may tie.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from triptych.studies import statistics
from triptych.studies.records import Record
from triptych.studies.verdicts import BETTER, EQUIVALENT, STILL_IMPROVING, VERDICTS, WORSE, Match, Side, finite_scores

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
    seeds: list[int]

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
        """Tells whether a rematch upsets the verdict at a rate which the other side has not run.

        It then gives no verdict of its own, however many seeds it has.
        """
        return bool(self.upset and self.upset.rate not in self._chosen_rates and self.deciding.verdict in VERDICTS)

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
        seeds = len(self.seeds) + self.first.own.record.failed_seeds
        return [
            (Rematch(side.record, rate, seeds), self._at(side, rate))
            for side in self._challengers
            if side.record.search
            for rate in side.record.search.others_within(self._chosen_rates)
        ]

    @property
    def _challengers(self) -> list[Side]:
        """Lists the sides that another rate could take past the verdict."""
        if len(self._chosen_rates) < 2:
            return []
        winner, loser = self.first.order
        if self.first.verdict == EQUIVALENT:
            return [side for side in (loser, winner) if self._could_lead(side)]
        return [loser] if self.first.verdict in (BETTER, WORSE) and not self._is_beyond_tuning else []

    def _at(self, side: Side, rate: float) -> Match | None:
        """Gives the match with one side at another rate, if all of its seeds have run there."""
        first, record = self.first, side.record
        scores = finite_scores(record.rematches.get(rate, {}), first.measure)
        if not set(self.seeds) <= scores.keys():
            return None
        again = Side(record, [scores[seed] for seed in self.seeds], record.is_still_improving(self.seeds, rate), False)
        return replace(first, own=again) if side is first.own else replace(first, theirs=again)

    def _holds(self, record: Record, match: Match) -> bool:
        """A side that does worse at another rate is equivalent still, unless it had not finished improving."""
        if self.first.verdict == EQUIVALENT and match.verdict != STILL_IMPROVING:
            return match.lead_of(record) + match.half_width < match.margin
        return match.verdict == self.first.verdict

    @property
    def _chosen_rates(self) -> set[float]:
        searches = self.first.own.record.search, self.first.theirs.record.search
        return {search.best for search in searches if search and search.best}

    @property
    def _searches_agree(self) -> bool:
        """Tells whether the winner's search runs also beat all of the loser's."""
        winner, loser = (side.record.search for side in self.first.order)
        return bool(winner and loser and winner.is_always_ahead_of(loser))

    @property
    def _is_beyond_tuning(self) -> bool:
        deviation = math.sqrt(max(statistics.variance(side.scores) for side in self.first.order))
        return self._searches_agree and abs(self.first.gap.mean) > _BEYOND_TUNING * deviation

    def _could_lead(self, side: Side) -> bool:
        """No rate puts a side a margin ahead of an accuracy that is within the margin of perfect."""
        first = self.first
        others = (first.theirs if side is first.own else first.own).scores
        return first.measure.chance is None or statistics.mean(others) + first.margin < first.measure.scale
