"""Compares each variant with its config's baseline, and says whether the difference is more than noise."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from triptych.evaluation.scorer import Metric
from triptych.studies.matching import TOLERANCE, is_matched
from triptych.studies.records import Record, Scores
from triptych.studies.statistics import LEVEL, Estimate, detectable, estimate, holm, p_value

WITHIN_NOISE, OTHER_TOKENS = "within noise", "scored on other tokens"
CONTROL_MARGINS = 3
"""A task depends on attention if its control is worse by this many times the margin of that difference."""


class Test(NamedTuple):
    p: float
    corrected_p: float
    detectable: float


class Rematch(NamedTuple):
    """Names the loser of a comparison, which must run again at the winner's learning rate.

    A noisy search may give equal variants different rates, and their scores then truly differ. So a difference
    between variants at different rates counts only if it also holds at one rate.
    """

    loser: Record
    rate: float


@dataclass(frozen=True)
class Comparison:
    record: Record
    measure: Metric
    baseline: Record | None = None
    test: Test | None = None

    @property
    def metric(self) -> str:
        return f"{self.record.split}/{self.measure.name}"

    @property
    def values(self) -> dict[int, float]:
        """Maps each seed to its score, if that is finite."""
        return self._values(self.record.scores)

    @property
    def score(self) -> Estimate | None:
        return estimate(list(self.values.values()))

    @cached_property
    def differences(self) -> list[float]:
        """Pairs the scores by seed. Such runs share their batches and augmentation, so some noise cancels."""
        if self.baseline is None or self.record.leaks or self.baseline.leaks:
            return []
        return _paired(self.values, self._values(self.baseline.scores))

    @cached_property
    def difference(self) -> Estimate | None:
        return estimate(self.differences)

    @property
    def untested(self) -> str | None:
        """Returns the verdict if there is no difference to test, and otherwise None."""
        difference = self.difference
        if self.record.leaks:
            return "no verdict: it leaks"
        if not self.values:
            return "no finished run" if self.record.parameters is None else "no score"
        if self.baseline is None:
            return "baseline"
        if self.baseline.leaks:
            return "no verdict: the baseline leaks"
        if difference is None or len(self.differences) < 2:
            return "too few seeds to tell"
        if self.record.examples != self.baseline.examples:
            return "scored on other examples"
        if self.measure.per_token and self.record.vocabulary != self.baseline.vocabulary:
            return OTHER_TOKENS
        if difference.margin is None:
            return "too few seeds to tell" if difference.mean else WITHIN_NOISE
        return None

    @cached_property
    def rematch(self) -> Rematch | None:
        """Returns the rematch that is needed, or None if both share a rate or the loser diverged at the winner's."""
        if self.untested or not self.baseline:
            return None
        winner, loser = (self.baseline, self.record) if self._is_worse else (self.record, self.baseline)
        rate = winner.search and winner.search.best
        if not (rate and loser.search) or rate == loser.search.best or loser.search.scores.get(rate, 0) is None:
            return None
        return Rematch(loser, rate)

    @cached_property
    def rematch_p(self) -> float | None:
        """Returns the rematch's p-value. It is 0 if none is needed, and None if one is due but has not been run."""
        if not (self.rematch and self.baseline):
            return 0.0
        loser, rate = self.rematch
        if rate not in loser.rematches:
            return None
        again = self._values(loser.rematches[rate])
        found = _paired(self._values(self.baseline.scores) if self._is_worse else self.values, again)
        is_ahead = len(found) > 1 and (sum(found) > 0) == self.measure.higher_is_better
        return p_value(found) if is_ahead else 1.0

    @property
    def verdict(self) -> str:
        """Returns the verdict as if this were the study's only comparison."""
        return self._verdict(self.test and self.test.p)

    @property
    def corrected_verdict(self) -> str:
        return self._verdict(self.test and self.test.corrected_p)

    @property
    def margins_worse(self) -> float | None:
        """Says how much worse than the baseline the variant is, in margins of that difference."""
        if not (self.test and (difference := self.difference) and difference.margin):
            return None
        return difference.mean / difference.margin * (-1 if self.measure.higher_is_better else 1)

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
        if self.rematch and self.test and self.rematch_p is not None and self.test.p < LEVEL <= self.rematch_p:
            found.append(f"the difference does not hold when both have the learning rate {self.rematch.rate:g}")
        if self.is_blind:
            found.append("it is not clearly worse, so this task may not see attention")
        return found

    @property
    def is_blind(self) -> bool:
        record = self.record
        if not (record.is_control and record.must_see_attention and self.measure == record.compared[0]):
            return False
        margins = self.margins_worse
        return self.untested == WITHIN_NOISE if margins is None else margins < CONTROL_MARGINS

    @property
    def _is_worse(self) -> bool:
        return (sum(self.differences) < 0) == self.measure.higher_is_better

    def _values(self, scores: Scores) -> dict[int, float]:
        return {seed: value for seed, value in scores.get(self.measure.name, {}).items() if math.isfinite(value)}

    def _verdict(self, p: float | None) -> str:
        if p is None or p >= LEVEL:
            return self.untested or WITHIN_NOISE
        return "worse" if self._is_worse else "better"


def compare(records: Sequence[Record], withdrawn: int = 0) -> list[Comparison]:
    """Makes one comparison for each config, metric and variant. A config's first record is its baseline.

    All of them together are the family that is corrected for. It includes the `withdrawn` comparisons, which were
    made and are not reported: leaving them out would make the others' verdicts easier to earn.
    """
    rows = _untested(records)
    tested = {number: row for number, row in enumerate(rows) if not row.untested}
    family = list(tested.values())
    corrected = _corrected(family, withdrawn, _awaiting_rematch(family, withdrawn))
    # One more comparison would have been found, had it reached the level at which Holm's procedure stopped.
    level = LEVEL / max(1, withdrawn + sum(p >= LEVEL for p in corrected))
    for (number, row), p in zip(tested.items(), corrected, strict=True):
        rows[number] = replace(row, test=Test(p_value(row.differences), p, detectable(row.differences, level)))
    return rows


def rematches_due(records: Sequence[Record], withdrawn: int = 0) -> list[Rematch]:
    """Lists the rematches that have not been run, and that could lead to a corrected verdict."""
    rows = [row for row in _untested(records) if not row.untested]
    return [rematch for number in _awaiting_rematch(rows, withdrawn) if (rematch := rows[number].rematch)]


def _untested(records: Sequence[Record]) -> list[Comparison]:
    rows = []
    for config in dict.fromkeys(record.config for record in records):
        baseline, *others = (record for record in records if record.config == config)
        for measure in baseline.compared:
            rows += [Comparison(baseline, measure), *(Comparison(record, measure, baseline) for record in others)]
    return rows


def _awaiting_rematch(rows: Sequence[Comparison], withdrawn: int) -> list[int]:
    return [n for n, p in enumerate(_corrected(rows, withdrawn)) if p < LEVEL and rows[n].rematch_p is None]


def _corrected(rows: Sequence[Comparison], withdrawn: int, unconfirmed: Collection[int] = ()) -> list[float]:
    """Corrects the p-values. Each is the larger of a comparison's own and its rematch's, and a withdrawn one is 1."""
    own = [max(p_value(row.differences), row.rematch_p or 0, n in unconfirmed) for n, row in enumerate(rows)]
    return holm(own + [1.0] * withdrawn)[: len(own)]


def _paired(values: dict[int, float], others: dict[int, float]) -> list[float]:
    return [value - others[seed] for seed, value in values.items() if seed in others]
