"""Names each score of a study, and writes its numbers in the same way for every format."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from triptych.evaluation.scorer import Metric
from triptych.studies.comparisons import Comparison
from triptych.studies.records import Record
from triptych.studies.statistics import Estimate
from triptych.studies.verdicts import AT_CHANCE, BETTER, EQUIVALENT, STILL_IMPROVING, UNDECIDED, WORSE
from triptych.views.scales import Scale, linear_scale

MARKS = {BETTER: "▲", WORSE: "▼", EQUIVALENT: "≈", UNDECIDED: "?", AT_CHANCE: "○", STILL_IMPROVING: "↗"}
REMATCH_MARK = "*"
_SPELLINGS = {"bleu": "BLEU", "chrf": "chrF", "f1": "F1", "rmse": "RMSE", "mae": "MAE", "auroc": "AUROC"}
_MULTIPLE = re.compile(r"_\d+x$")


@dataclass(frozen=True, eq=False)
class Column:
    """Holds the comparisons on one score of one task, with the baseline's first."""

    rows: list[Comparison]

    @property
    def task(self) -> Record:
        """Returns the baseline's record, which also describes the task."""
        return self.rows[0].record

    @property
    def measure(self) -> Metric:
        return self.rows[0].measure

    @property
    def key(self) -> str:
        return f"{self.task.config}: {self.rows[0].metric}"

    def row_of(self, label: str) -> Comparison | None:
        return next((row for row in self.rows if row.record.label == label), None)

    # Names.

    @property
    def title(self) -> str:
        return self.task.title or self.task.config

    @property
    def length(self) -> str:
        return "{:,} {}".format(*self.measure.length) if self.measure.length else ""

    @property
    def place(self) -> str:
        """Names the task, and the length if it has several."""
        return f"{self.title} at {self.length}" if self.length and len(self.task.compared) > 1 else self.title

    @property
    def label(self) -> str:
        """Names the metric, and its direction if that is not the usual one."""
        return self.metric + f", {self.direction}" * (not self.measure.higher_is_better)

    @property
    def metric(self) -> str:
        return metric_label(self.measure)

    @property
    def unit(self) -> str:
        """Says what a difference is counted in."""
        return "points" if self.factor == 100 else _metric_name(self.measure)

    @property
    def direction(self) -> str:
        return f"{'higher' if self.measure.higher_is_better else 'lower'} is better"

    @property
    def heading(self) -> str:
        return f"{_metric_name(self.measure)}{f' at {self.length}' * bool(self.length)}{', %' * (self.factor == 100)}"

    @cached_property
    def meaning(self) -> str:
        """Says all that a reader needs to understand the numbers."""
        trained, longer = trained_metric(self.task), ""
        if trained and trained.length and self.measure.length and self.measure.length != trained.length:
            longer = f", which is {self.measure.length[0] / trained.length[0]:g} times the length in training"
        name = _metric_name(self.measure) + " in %" * (self.factor == 100)
        text = f"The metric is {name} on {self.task.split} data{f' at {self.length}' * bool(self.length)}{longer}"
        text += f", and {self.direction}."
        if self.chance:
            text += f" Guessing gets {self.chance}."
        if self.task.is_judged:
            text += f" A difference within ±{self.margin} counts as equivalent."
        return text

    # Numbers.

    @cached_property
    def factor(self) -> int:
        return factor_of(self.measure)

    @cached_property
    def digits(self) -> int:
        """Counts the decimals that show a tenth of the margin, or of the usual one if a wider was declared."""
        usual = Comparison(replace(self.task, margins={}), self.measure).margin
        margin = self.factor * min(self.rows[0].margin, usual or math.inf)
        return min(6, max(0, 1 - math.floor(math.log10(margin) + 1e-9))) if margin else self.measure.decimals

    @property
    def margin(self) -> str:
        return f"{float(f'{self.factor * self.rows[0].margin:.2g}'):g}"

    @property
    def chance(self) -> str:
        return "" if self.measure.chance is None else self.number(self.measure.chance)

    def number(self, value: float, sign: str = "") -> str:
        return _written(self.factor * value, self.digits, sign).replace("-", "−")

    def scaled(self, value: Estimate | None) -> Estimate | None:
        return value and Estimate(self.factor * value.mean, value.half_width and self.factor * value.half_width)

    def bound(self, row: Comparison) -> str:
        """Marks a score that longer training would improve."""
        return ("≥ " if self.measure.higher_is_better else "≤ ") * row.is_lower_bound

    def difference_bound(self, row: Comparison) -> str:
        """Marks a difference that longer training would move one way. If both sides still improve, it may go either."""
        if not row.difference or row.is_lower_bound == self.rows[0].is_lower_bound:
            return ""
        return "≥ " if row.is_lower_bound == self.measure.higher_is_better else "≤ "

    def score(self, row: Comparison) -> str:
        return self.bound(row) + shown(self.scaled(row.score), self.digits).replace("-", "−")

    def difference(self, row: Comparison) -> str:
        return self.difference_bound(row) + shown(self.scaled(row.difference), self.digits, "+").replace("-", "−")

    def brief(self, row: Comparison) -> str:
        """Gives the baseline's mean, or another row's mark and difference. A bound has its sign."""
        if row.baseline is None and row.score and not row.record.leaks:
            return self.bound(row) + self.number(row.score.mean)
        if row.difference and (row.verdict in MARKS or has_one_seed(row)):
            gap = self.difference_bound(row) + self.number(row.difference.mean, "+") + rematch_mark(row)
            return f"{MARKS.get(row.verdict, '')} {gap}".strip()
        return "leaks" if row.record.leaks else "n/a"

    # Axes.

    @cached_property
    def score_scale(self) -> Scale:
        return self._scale([[self.factor * value for value in row.values.values()] for row in self.rows], [])

    @cached_property
    def difference_scale(self) -> Scale:
        gaps, margin = (self.scaled(row.difference) for row in self.rows), self.factor * self.rows[0].margin
        ends = [[gap.mean + side * (gap.half_width or 0) for side in (-1, 1)] if gap else [] for gap in gaps]
        return self._scale(ends, [-margin, margin])

    def _scale(self, by_row: list[list[float]], always: list[float]) -> Scale:
        """Leaves the control off the scale if it is so far away that the others could not be told apart."""
        is_rival = [row.baseline is None or not row.record.is_control for row in self.rows]
        near = [*always, *itertools.chain(*itertools.compress(by_row, is_rival))]
        every = [*always, *itertools.chain(*by_row)]
        return linear_scale(near if near and 0 < 4 * (max(near) - min(near)) < max(every) - min(every) else every)


def columns_of(comparisons: Iterable[Comparison]) -> list[Column]:
    groups = itertools.groupby(comparisons, lambda row: (row.record.config, row.metric))
    return [Column(list(rows)) for _, rows in groups]


def by_task(columns: Iterable[Column]) -> list[list[Column]]:
    return [list(own) for _, own in itertools.groupby(columns, lambda column: column.task.config)]


def in_groups(columns: Sequence[Column], most: int) -> list[list[Column]]:
    """Splits columns into groups of at most so many, and between tasks where that is possible."""
    groups: list[list[Column]] = []
    for own in by_task(columns):
        for start in range(0, len(own), most):
            if not groups or len(groups[-1]) + len(own[start : start + most]) > most:
                groups.append([])
            groups[-1] += own[start : start + most]
    return groups


def rematch_mark(row: Comparison) -> str:
    """Marks a difference that is not that of the two means which are shown."""
    return REMATCH_MARK * bool(row.upset)


def has_one_seed(row: Comparison) -> bool:
    """Tells whether a difference lacks a verdict only because one seed says nothing of the noise."""
    return len(row.seeds) == 1 and row.record.is_judged


def factor_of(measure: Metric) -> int:
    """An accuracy is shown in percent."""
    return 100 if measure.is_share else 1


def metric_label(measure: Metric) -> str:
    return _metric_name(measure) + ", %" * (factor_of(measure) == 100)


def trained_metric(record: Record) -> Metric | None:
    """Finds the score at the length of training. The others add their length to its name."""
    return min(record.series, key=lambda metric: len(metric.name), default=None)


def shown(value: Estimate | None, digits: int, sign: str = "") -> str:
    if value is None or not value.half_width:
        return "" if value is None else _written(value.mean, digits, sign)
    places = min(9, max(digits, -math.floor(math.log10(value.half_width))))  # A narrow interval must not read as zero.
    return f"{_written(value.mean, places, sign)} ± {_written(value.half_width, places)}"


def _written(value: float, digits: int, sign: str = "") -> str:
    """Uses an exponent for a huge number, such as the perplexity of a run that has nearly diverged."""
    return f"{value:{sign}.2g}" if abs(value) >= 1e9 else f"{value:{sign}z.{digits}f}"


def _metric_name(measure: Metric) -> str:
    name = _MULTIPLE.sub("", measure.name) if measure.length else measure.name
    return " ".join(_SPELLINGS.get(word, word) for word in name.split("_"))
