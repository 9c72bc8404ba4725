"""Says what becomes of a variant's gap to the baseline between a study's smallest size and its largest."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from triptych.studies import statistics
from triptych.studies.comparisons import Comparison
from triptych.studies.statistics import LEVEL, Estimate, fewest_to_agree, fewest_to_differ
from triptych.studies.verdicts import BETTER, UNDECIDED, VERDICTS, WORSE

GROWS, HOLDS, CLOSES, REVERSES, NO_VERDICT = "grows", "holds", "closes", "reverses", "no verdict"


@dataclass(frozen=True)
class Trend:
    rows: list[Comparison]
    """Holds one variant's comparisons on one score of one task, from the smallest size."""
    family: int = 1
    """The variant has this many trends in the study, which share its chance of a false one."""

    @property
    def change(self) -> Estimate | None:
        """Gives the gap at the largest size, less the gap at the smallest."""
        small, large = ends = self.rows[0], self.rows[-1]
        if any(row.verdict not in VERDICTS for row in ends):
            return None
        change = statistics.between(large.gap, small.gap)
        has_seeds = change.seeds >= fewest_to_differ(self._level)
        return Estimate(change.mean, change.half_width(self._level) if has_seeds else None)

    @property
    def verdict(self) -> str:
        """A gap grows or closes only where its wider end is a verdict, since that has been through its rematch."""
        small, large = self.rows[0], self.rows[-1]
        if not (change := self.change):
            return NO_VERDICT
        if {small.verdict, large.verdict} == {BETTER, WORSE}:
            return REVERSES
        if change.half_width is None:
            return UNDECIDED
        margin, seeds = min(small.margin, large.margin), min(len(small.seeds), len(large.seeds))
        if abs(change.mean) + change.half_width < margin and seeds >= fewest_to_agree(self._level):
            return HOLDS
        wider = max(small, large, key=lambda row: abs(row.gap.mean))
        if abs(change.mean) > max(change.half_width, margin / 2) and wider.verdict in (BETTER, WORSE):
            return GROWS if wider is large else CLOSES
        return UNDECIDED

    @property
    def _level(self) -> float:
        return LEVEL / self.family / max(1, len(self.rows[0].record.rounds))


def trends_of(comparisons: Sequence[Comparison]) -> list[Trend]:
    ladders: dict[tuple[str, str, str], list[Comparison]] = defaultdict(list)
    for row in sorted(comparisons, key=lambda row: row.record.size or 0):
        if row.baseline and row.record.size and row.record.is_judged:
            ladders[row.record.task, row.metric, row.record.variant].append(row)
    found = [rows for rows in ladders.values() if len(rows) > 1]
    families = Counter(rows[0].record.variant for rows in found)
    return [Trend(rows, families[rows[0].record.variant]) for rows in found]
