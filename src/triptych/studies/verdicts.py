"""Gives each variant its verdict against a baseline. docs/ablations.md has the method."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from triptych.evaluation.scorer import Metric
from triptych.studies import statistics
from triptych.studies.matching import TOLERANCE, is_matched
from triptych.studies.records import Record, Scores
from triptych.studies.statistics import LEVEL, Difference, Estimate, fewest_to_agree, fewest_to_differ, rounds_of

BETTER, WORSE, EQUIVALENT, UNDECIDED = VERDICTS = "better", "worse", "equivalent", "undecided"
BASELINE, NOT_JUDGED, OTHER_TOKENS = "baseline", "not judged", "scored on other tokens"
AT_CHANCE, STILL_IMPROVING = "no verdict: both are at chance", "no verdict: still improving"
MOST_SEEDS = 1000
"""No larger number of seeds is proposed."""
_LARGEST = 1e150
"""A larger score, such as the perplexity of a run that has blown up, counts as not finite: its square is not."""
_BEYOND_TUNING = 5
"""A gap of this many standard deviations of a seed's score needs no rematch, if the searches showed it too."""


class Rematch(NamedTuple):
    """Names the loser of a comparison, whose first `seeds` must run again at the winner's learning rate.

    A noisy search may give equal variants different rates, and their scores then truly differ.
    """

    loser: Record
    rate: float
    seeds: int


@dataclass(frozen=True)
class Comparison:
    record: Record
    measure: Metric
    baseline: Record | None = None
    family: int = 1
    """The variant gets this many verdicts in the study, which share its chance of a false one."""

    @property
    def metric(self) -> str:
        return f"{self.record.split}/{self.measure.name}"

    @cached_property
    def values(self) -> dict[int, float]:
        """Maps each seed to its score, if that is finite."""
        return self._values(self.record.scores)

    @property
    def score(self) -> Estimate | None:
        return statistics.estimate(list(self.values.values()))

    @cached_property
    def seeds(self) -> list[int]:
        """Lists the seeds that are compared. Those that the baseline ran for other variants' sake are not."""
        if self.baseline is None or self.record.leaks or self.baseline.leaks:
            return []
        return sorted(self.values.keys() & self._others.keys())

    @cached_property
    def margin(self) -> float:
        """Gives the difference within which two scores are equivalent.

        Unless one is declared, it is a point of a score, or 1% of an error or of a perplexity.
        """
        if (declared := self.record.margins.get(self.measure.name)) is not None:
            return declared
        if self.measure.higher_is_better or (self.measure.per_token and "loss" in self.measure.name):
            return self.measure.scale / 100
        scores = [self._others[seed] for seed in self.seeds] or list(self.values.values()) or [0]
        return abs(statistics.mean(scores)) / 100

    @property
    def level(self) -> float:
        """Gives the chance that this one interval misses the true difference."""
        return LEVEL / self.family / max(1, len(self.record.rounds))

    @cached_property
    def gap(self) -> Difference:
        """Gives the difference from the baseline with its noise. It needs two seeds."""
        return statistics.difference(*self._sides, self.level)

    @property
    def difference(self) -> Estimate | None:
        """Gives the difference from the baseline, with the interval that the verdict is read from."""
        if not self.seeds:
            return None
        if self._why_untested or len(self.seeds) < fewest_to_differ(self.level):
            return Estimate(statistics.mean([self.values[seed] - self._others[seed] for seed in self.seeds]), None)
        return Estimate(self.gap.mean, self.gap.half_width(self.level))

    @cached_property
    def verdict(self) -> str:
        """Gives one of the four verdicts, or the reason that there is none."""
        if why := self._why_untested:
            return why
        return UNDECIDED if self._contest and not self._holds_in_rematch else self._at_chosen_rates

    @property
    def is_lower_bound(self) -> bool:
        return self.record.is_still_improving(list(self.values))

    @property
    def rematch_due(self) -> Rematch | None:
        """Gives the rematch that the verdict waits for."""
        contest = self._contest
        return contest if contest and not set(self.seeds) <= self._in_rematch(contest).keys() else None

    @property
    def wants_seeds(self) -> bool:
        """Tells whether the comparison is open, and the study's budget has a fair chance to settle it."""
        if self.verdict != UNDECIDED or (budget := max(self.record.rounds, default=0)) <= len(self.seeds):
            return False
        if len(self.seeds) < 4:  # So few say little of the noise.
            return True
        return self.gap.with_seeds(budget).half_width(self.level) < max(self.margin, self._size + 1.25 * self.gap.doubt)

    @cached_property
    def seeds_needed(self) -> int | None:
        """Gives the `--max_seeds` that settles an undecided comparison at least four times in five.

        An interval of half the margin settles any, and a slightly wider one most. A likely difference needs less.
        """
        if self.verdict != UNDECIDED:
            return None
        gap = (self._contest and self._rematch_gap(self._contest)) or self.gap
        is_likely_real = abs(gap.mean) > 2.25 * gap.doubt
        wanted, noisier = max(0.58 * self.margin, (abs(gap.mean) - gap.doubt) * is_likely_real), gap.with_more_noise()
        seeds = max([len(self.seeds), *self.record.rounds]) + 1
        while seeds <= MOST_SEEDS:
            level = LEVEL / self.family / len(rounds_of(min(self.record.rounds, default=len(self.seeds)), seeds))
            fewest = fewest_to_differ(level) if wanted > self.margin else fewest_to_agree(level)
            if seeds >= fewest and noisier.with_seeds(seeds).half_width(level) <= wanted:
                return seeds
            seeds = math.ceil(1.05 * seeds)
        return None

    @property
    def findings(self) -> list[str]:
        """Lists what is wrong with the variant's attention or devices, or unfair in the comparison."""
        record, search = self.record, self.record.search
        found = [*(f"leaks the future: {leak}" for leak in record.leaks), *record.broken_invariants, *record.devices]
        if record.failed_seeds and self.values:
            found.append(f"{record.failed_seeds} of its seeds failed, and the mean is that of the others")
        if lost := len(record.scores.get(self.measure.name, ())) - len(self.values):
            found.append(f"its {self.measure.name} is not a finite number in {lost} of its seeds, which are left out")
        if search and search.edge:
            found.append(f"its best learning rate, {search.best:g}, is the {search.edge} that was tried")
        target = self.baseline.parameters if self.baseline and record.should_match else None
        if target and record.parameters and not is_matched(record.parameters, target):
            found.append(
                f"its parameters differ from the baseline's by {record.parameters / target - 1:+.1%}, and no "
                f"feed-forward size brings that within {TOLERANCE:.0%}"
            )
        if (contest := self._contest) and self.verdict == UNDECIDED:
            outcome = "has not been tried" if self.rematch_due else "is not clear"
            found.append(f"the difference {outcome} with both at the learning rate {contest.rate:g}")
        if self.is_blind:
            found.append("it is not clearly worse, so this task may not see attention")
        return found

    @property
    def is_blind(self) -> bool:
        record = self.record
        if not (record.is_control and record.must_see_attention and self.measure == record.compared[0]):
            return False
        is_tested = len(self.seeds) >= fewest_to_differ(self.level)
        return is_tested and self.verdict in (BETTER, EQUIVALENT, UNDECIDED, AT_CHANCE)

    @cached_property
    def _why_untested(self) -> str | None:
        if self.record.leaks:
            return "no verdict: it leaks"
        if not self.values:
            return "no finished run" if self.record.parameters is None else "no score"
        if self.baseline is None:
            return BASELINE
        if self.baseline.leaks:
            return "no verdict: the baseline leaks"
        if not self.record.is_judged:
            return NOT_JUDGED
        if len(self.seeds) < 2:
            return "too few seeds to tell"
        if self.record.examples != self.baseline.examples:
            return "scored on other examples"
        if self.measure.per_token and self.record.vocabulary != self.baseline.vocabulary:
            return OTHER_TOKENS
        chance = self.measure.chance
        if chance is not None and max(map(statistics.mean, self._sides)) <= chance + self.margin:
            return AT_CHANCE
        return None

    @cached_property
    def _at_chosen_rates(self) -> str:
        """Reads the interval. A clear difference of under half the margin waits, since it will prove equivalent."""
        assert self.baseline
        half_width, seeds = self.gap.half_width(self.level), len(self.seeds)
        loser, winner = (self.record, self.baseline) if self._is_behind(self.gap) else (self.baseline, self.record)
        if loser.is_still_improving(self.seeds):  # More seeds would prove nothing.
            return STILL_IMPROVING
        if self._size + half_width < self.margin and seeds >= fewest_to_agree(self.level):
            return STILL_IMPROVING if winner.is_still_improving(self.seeds) else EQUIVALENT
        if self._size > max(half_width, self.margin / 2) and seeds >= fewest_to_differ(self.level):
            return WORSE if loser is self.record else BETTER
        return UNDECIDED

    @cached_property
    def _contest(self) -> Rematch | None:
        """Gives the rematch that a difference needs, unless the search for a rate cannot have caused it."""
        if self._why_untested or not self.baseline or self._at_chosen_rates not in (BETTER, WORSE):
            return None
        winner, loser = (self.baseline, self.record) if self._is_behind(self.gap) else (self.record, self.baseline)
        if not (winner.search and loser.search and (rate := winner.search.best)):
            return None
        if rate == loser.search.best or loser.search.scores.get(rate, 0) is None:
            return None
        is_wide = self._size > _BEYOND_TUNING * math.sqrt(max(map(statistics.variance, self._sides)))
        if is_wide and winner.search.is_always_ahead_of(loser.search):
            return None
        return Rematch(loser, rate, len(self.seeds) + self.record.failed_seeds)

    @property
    def _holds_in_rematch(self) -> bool:
        gap = self._contest and self._rematch_gap(self._contest)
        if not gap or gap.seeds < fewest_to_differ(self.level):
            return False
        return self._is_behind(gap) == self._is_behind(self.gap) and abs(gap.mean) > gap.half_width(self.level)

    def _rematch_gap(self, contest: Rematch) -> Difference | None:
        again = self._in_rematch(contest)
        sides = (again, self._others) if contest.loser is self.record else (self.values, again)
        if len(seeds := [seed for seed in self.seeds if seed in again]) < 2:
            return None
        own, theirs = ([side[seed] for seed in seeds] for side in sides)
        return statistics.difference(own, theirs, self.level)

    def _in_rematch(self, contest: Rematch) -> dict[int, float]:
        return self._values(contest.loser.rematches.get(contest.rate, {}))

    @cached_property
    def _others(self) -> dict[int, float]:
        return self._values(self.baseline.scores) if self.baseline else {}

    @property
    def _sides(self) -> tuple[list[float], list[float]]:
        return [self.values[seed] for seed in self.seeds], [self._others[seed] for seed in self.seeds]

    @property
    def _size(self) -> float:
        return abs(self.gap.mean)

    def _is_behind(self, gap: Difference) -> bool:
        return (gap.mean < 0) == self.measure.higher_is_better

    def _values(self, scores: Scores) -> dict[int, float]:
        return {seed: value for seed, value in scores.get(self.measure.name, {}).items() if abs(value) < _LARGEST}


def compare(records: Sequence[Record], baseline: str | None = None) -> list[Comparison]:
    """Makes one comparison for each config, metric and variant, with each config's baseline first.

    That is the variant of this name, or else the config's first. A config that lacks the named one is left out.
    """
    pairs: list[tuple[Record, Metric, Record | None]] = []
    for config in dict.fromkeys(record.config for record in records):
        own = [record for record in records if record.config == config]
        if first := next((record for record in own if baseline in (None, record.variant)), None):
            for measure in first.compared:
                pairs += [(first, measure, None), *((other, measure, first) for other in own if other is not first)]
    families = Counter(record.variant for record, _, first in pairs if first and record.is_judged)
    return [Comparison(record, measure, first, max(1, families[record.variant])) for record, measure, first in pairs]
