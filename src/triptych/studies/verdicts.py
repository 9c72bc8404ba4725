"""Each variant against its config's baseline: the difference, whether it is more than noise, and what else to know."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from triptych.inference.scoring import Metric
from triptych.studies.matching import TOLERANCE, is_matched
from triptych.studies.records import Record
from triptych.studies.statistics import LEVEL, Corrected, Estimate, correct, estimate

WITHIN_NOISE = "within noise"
CONTROL_MARGINS = 3
"""A task sees attention if its control is worse by so many times the margin of that difference."""


@dataclass(frozen=True)
class Comparison:
    record: Record
    measure: Metric
    baseline: Record | None = None
    test: Corrected | None = None

    @property
    def metric(self) -> str:
        return f"{self.record.split}/{self.measure.name}"

    @property
    def values(self) -> dict[int, float]:
        """By seed."""
        return self._values(self.record)

    @property
    def score(self) -> Estimate | None:
        return estimate(list(self.values.values()))

    @property
    def differences(self) -> list[float]:
        """Paired: runs of one seed share their batches and augmentation, so some of their noise cancels."""
        first = self._values(self.baseline) if self.baseline and not self.record.leaks + self.baseline.leaks else {}
        return [value - first[seed] for seed, value in self.values.items() if seed in first]

    @property
    def difference(self) -> Estimate | None:
        return estimate(self.differences)

    @property
    def untested(self) -> str | None:
        """The verdict, if there is no difference to test."""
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
        if difference.margin is None:
            return "too few seeds to tell" if difference.mean else WITHIN_NOISE
        return None

    @property
    def verdict(self) -> str:
        """As if this were the study's only comparison."""
        return self._verdict(self.test and self.test.p)

    @property
    def corrected_verdict(self) -> str:
        return self._verdict(self.test and self.test.corrected_p)

    @property
    def margins_worse(self) -> float | None:
        """How much worse than the baseline it is, in margins of that difference."""
        if not (self.test and (difference := self.difference) and difference.margin):
            return None
        return difference.mean / difference.margin * (-1 if self.measure.higher_is_better else 1)

    @property
    def findings(self) -> list[str]:
        """What is wrong with the variant's attention or devices, or unfair in the comparison."""
        record, search = self.record, self.record.search
        found = [*(f"leaks the future: {leak}" for leak in record.leaks), *record.broken_invariants, *record.devices]
        if search and search.edge:
            found.append(f"its best learning rate, {search.best:g}, is the {search.edge} that was tried")
        target = self.baseline.parameters if self.baseline and record.should_match else None
        if target and record.parameters and not is_matched(record.parameters, target):
            found.append(
                f"its parameters differ from the baseline's by {record.parameters / target - 1:+.1%}, and no "
                f"feed-forward size brings that within {TOLERANCE:.0%}"
            )
        return found + ["it is not clearly worse, so this task may not see attention"] * self.is_blind

    @property
    def is_blind(self) -> bool:
        record = self.record
        if not (record.is_control and record.must_see_attention and self.measure == record.compared[0]):
            return False
        margins = self.margins_worse
        return self.untested == WITHIN_NOISE if margins is None else margins < CONTROL_MARGINS

    def _values(self, record: Record) -> dict[int, float]:
        return {seed: value for seed, value in record.scores.get(self.measure.name, {}).items() if math.isfinite(value)}

    def _verdict(self, p: float | None) -> str:
        if p is None or p >= LEVEL:
            return self.untested or WITHIN_NOISE
        return "worse" if (self.margins_worse or 0) > 0 else "better"


def compare(records: Sequence[Record]) -> list[Comparison]:
    """One comparison for each config, metric and variant. A config's first record is its baseline.

    All of them together are the family that is corrected for.
    """
    rows = []
    for config in dict.fromkeys(record.config for record in records):
        baseline, *others = (record for record in records if record.config == config)
        for measure in baseline.compared:
            rows += [Comparison(baseline, measure), *(Comparison(record, measure, baseline) for record in others)]
    tested = [number for number, row in enumerate(rows) if not row.untested]
    for number, test in zip(tested, correct([rows[number].differences for number in tested]), strict=True):
        rows[number] = replace(rows[number], test=test)
    return rows
