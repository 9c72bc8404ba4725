"""Compares each variant with a baseline: its verdict or why it has none, and the seeds that would settle it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from triptych.evaluation.scorer import Metric
from triptych.studies import statistics
from triptych.studies.matching import TOLERANCE, is_matched
from triptych.studies.records import Record
from triptych.studies.rematches import Rematch, Rematches
from triptych.studies.statistics import LEVEL, Difference, Estimate, fewest_to_agree, fewest_to_differ, rounds_of
from triptych.studies.verdicts import (
    AT_CHANCE,
    BASELINE,
    BETTER,
    EQUIVALENT,
    NOT_JUDGED,
    OTHER_TOKENS,
    UNDECIDED,
    Match,
    Side,
    finite_scores,
)

MOST_SEEDS = 1000
"""No larger number of seeds is proposed."""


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
        return finite_scores(self.record.scores, self.measure)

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

    @property
    def gap(self) -> Difference:
        """Gives the difference that the verdict is read from, with its noise. It needs two seeds."""
        return (self._rematches.first if self._why_untested else self._rematches.deciding).gap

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
        return UNDECIDED if self.hinges_on_rates else self._rematches.deciding.verdict

    @property
    def is_lower_bound(self) -> bool:
        return self.record.is_still_improving(list(self.values))

    @property
    def rematches_due(self) -> list[Rematch]:
        return [] if self._why_untested else self._rematches.due

    @property
    def upset(self) -> Rematch | None:
        return None if self._why_untested else self._rematches.upset

    @property
    def depends_on_rate(self) -> bool:
        return not self._why_untested and self._rematches.depends_on_rate

    @property
    def hinges_on_rates(self) -> bool:
        """Tells whether it is the learning rates that leave it undecided, and not the noise."""
        return bool(self.rematches_due) or self.depends_on_rate

    @property
    def wants_seeds(self) -> bool:
        """Tells whether the comparison is open, and the study's budget has a fair chance to settle it."""
        budget = max(self.record.rounds, default=0)
        if self.verdict != UNDECIDED or budget <= len(self.seeds):
            return False
        if self.depends_on_rate and self._rematches.deciding.verdict != UNDECIDED:
            return False
        if len(self.seeds) < 4:  # So few say little of the noise.
            return True
        gap = self.gap
        return gap.with_seeds(budget).half_width(self.level) < max(self.margin, abs(gap.mean) + 1.25 * gap.doubt)

    @cached_property
    def seeds_needed(self) -> int | None:
        """Gives the `--max_seeds` that settles an undecided comparison at least four times in five.

        An interval of half the margin settles any, and a slightly wider one most. A likely difference needs less.
        """
        if self.verdict != UNDECIDED or self.depends_on_rate:
            return None
        gap = self.gap
        is_likely_real = abs(gap.mean) > 2.25 * gap.doubt and not self._rematches.may_be_tuning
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
        if self.has_unequal_convolution:
            found.append("only one of the two has a short convolution in its mixer")
        found += [f"{own.side.label} has not been tried at the rate {own.rate:g}" for own in self.rematches_due]
        if upset := self.upset:
            found.append(f"the difference is that with {upset.side.label} at the rate {upset.rate:g}")
        if self.is_blind:
            found.append("it is not clearly worse, so this task may not see attention")
        return found

    @property
    def has_unequal_convolution(self) -> bool:
        if not self.baseline or self.record.is_control:
            return False
        return self.record.has_own_convolution != self.baseline.has_own_convolution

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
        means = (statistics.mean([side[seed] for seed in self.seeds]) for side in (self.values, self._others))
        if chance is not None and max(means) <= chance + self.margin:
            return AT_CHANCE
        return None

    @cached_property
    def _rematches(self) -> Rematches:
        assert self.baseline
        own, theirs = self._side(self.record, self.values), self._side(self.baseline, self._others)
        return Rematches(Match(own, theirs, self.measure, self.margin, self.level), self.seeds)

    def _side(self, record: Record, values: dict[int, float]) -> Side:
        planned = len(record.scores.get(self.measure.name, ())) + record.failed_seeds
        has_lost_seeds = 5 * (planned - len(values)) >= planned
        return Side(
            record, [values[seed] for seed in self.seeds], record.is_still_improving(self.seeds), has_lost_seeds
        )

    @cached_property
    def _others(self) -> dict[int, float]:
        return finite_scores(self.baseline.scores, self.measure) if self.baseline else {}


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
