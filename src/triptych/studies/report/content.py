"""Holds what a report says, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from triptych.studies.comparisons import Comparison, compare
from triptych.studies.cost import Cost
from triptych.studies.matching import TOLERANCE
from triptych.studies.origin import Command, Origin
from triptych.studies.records import Record
from triptych.studies.report import tables, wording
from triptych.studies.report.advice import Advice, cautions, has_equal_size, merged
from triptych.studies.report.columns import Column, by_task, columns_of
from triptych.studies.report.curves import Curves, curves_of
from triptych.studies.report.figures import Figure, study_figures
from triptych.studies.report.tables import Table
from triptych.studies.report.wording import Standing, counted
from triptych.studies.trends import Trend, trends_of

_MOST_IN_FULL = 3
"""With more variants than this, a conclusion counts each one's verdicts, and a table says where they are."""


@dataclass(frozen=True)
class Report:
    title: str
    records: list[Record]
    failures: dict[str, str] = field(default_factory=dict)
    """Maps each failed run to the cause and the path of its log."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """Maps each variant's label to its cost."""
    notes: Sequence[str] = ()
    order: Sequence[str] = ()
    """Lists the labels in the order to show, if that is not the order of the records."""
    origin: Origin | None = None
    baseline: str | None = None
    """Names the variant to compare with, if that is not the study's own baseline."""

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return compare(self.records, self.baseline)

    @cached_property
    def trends(self) -> list[Trend]:
        return trends_of(self.comparisons)

    @cached_property
    def columns(self) -> list[Column]:
        return columns_of(self.comparisons)

    @cached_property
    def judged(self) -> list[Column]:
        return [column for column in self.columns if column.task.is_judged]

    @cached_property
    def labels(self) -> list[str]:
        """Lists the variants' labels, with the baseline first and the control last."""
        recorded = (own.label for own in sorted(self.records, key=lambda own: own.is_control))
        return list(dict.fromkeys([self.columns[0].task.label, *self.order, *recorded]))

    @property
    def command(self) -> Command | None:
        """Gives the command that makes this report."""
        if not self.origin:
            return None
        return self.origin.command.changed(baseline=self.baseline) if self.baseline else self.origin.command

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Returns the rows of report.csv. A trend stands in the row of its largest size."""
        trends = {id(trend.rows[-1]): trend.verdict for trend in self.trends}
        return [
            {"config": own.config, "metric": row.metric, "variant": own.variant, "seeds": len(row.values)}
            | dict(zip(("mean", "margin"), row.score or (None, None), strict=True))
            | dict(zip(("difference", "difference_margin"), row.difference or (None, None), strict=True))
            | {"verdict": row.verdict, "parameters": own.parameters, "throughput": own.throughput, "unit": own.unit}
            | {"values": row.values, "findings": "; ".join(row.findings), "name": own.label}
            | {"baseline": (row.baseline or own).variant, "equivalence_margin": row.margin}
            | {"seeds_needed": row.seeds_needed, "lower_bound": row.is_lower_bound, "chance": row.measure.chance}
            | {"solved": own.solved, "steps": tables.median_steps(own), "state_bytes": own.state_bytes}
            | {"learning_rate": own.search and own.search.best, "size": own.size, "operations": own.operations}
            | {"trend": trends.get(id(row))}
            for row in self.comparisons
            for own in [row.record]
        ]

    # Words.

    @cached_property
    def standings(self) -> list[Standing]:
        return wording.standings(self.judged, self.labels)

    @property
    def has_few_rivals(self) -> bool:
        return sum(not own.is_control for own in self.standings) <= _MOST_IN_FULL

    @property
    def headline(self) -> str:
        return wording.headline(self.standings, self.labels[0])

    @property
    def conclusion(self) -> dict[str, list[str]]:
        """Maps a count of each variant's verdicts to the lines that say where they are, if there is room for those."""
        is_whole = self.has_few_rivals
        return {f"{own.label}: {own.tally}": own.lines * (is_whole and not own.is_control) for own in self.standings}

    @property
    def scope(self) -> str:
        columns = self.judged or self.columns
        seeds = wording.seeds_of(row for column in columns for row in column.rows)
        tasks = counted(len(by_task(columns)), "task")
        return f"{counted(len(columns), 'score')} of {tasks}, on {columns[0].task.split} data, with {seeds} each."

    @property
    def method(self) -> str:
        sentences = [
            "A verdict is read from the interval of the difference: `better` or `worse` if that excludes zero, and "
            "`equivalent` if it lies within the margin.",
            "The intervals are so wide that a variant gets a false verdict in at most one study of twenty, over all "
            "of its scores and all rounds of seeds.",
        ]
        if any(record.search for record in self.records):
            sentences.append(
                "Each variant's learning rate was chosen on validation data, with seeds that do not count."
            )
        else:
            sentences.append("No learning rate was tuned, and one rate may suit the variants unequally: see --tune.")
        if any(record.should_match for record in self.records):
            sentences.append(f"Parameters are matched to within {TOLERANCE:.0%}, through the feed-forward size.")
        elif not all(map(has_equal_size, self.comparisons)):
            sentences.append(f"The variants' parameters differ by more than {TOLERANCE:.0%}: see --match.")
        return " ".join(sentences)

    @cached_property
    def cautions(self) -> list[Advice]:
        return cautions(self.comparisons, self.failures, self.command)

    @property
    def page_notes(self) -> list[Advice]:
        """Adds to the cautions that the page's files do not follow its choice of a baseline."""
        if not self.baseline:
            return self.cautions
        text = f"The files for a paper still compare with {self.records[0].label}."
        return merged([*self.cautions, Advice(text, f"To make the files for {self.labels[0]}", self.command)])

    @property
    def warnings(self) -> list[str]:
        return [advice.text for advice in self.cautions if advice.is_warning]

    @property
    def facts(self) -> dict[str, str]:
        """Says when, where and with which code the study ran."""
        if not (origin := self.origin):
            return {}
        libraries = [f"{name} {origin.versions[name]}" for name in ("python", "torch", "lightning")]
        version = origin.versions["triptych"] + f", commit {origin.commit}" * bool(origin.commit)
        facts = {"Date": origin.date, "Machine": origin.machine, "Triptych": version, "With": ", ".join(libraries)}
        code = "; ".join(f"{own.name} in {own.file}, SHA-256 {own.sha256}" for own in origin.code)
        return facts | ({"Own code": code} if code else {})

    # Tables and figures.

    @property
    def overviews(self) -> list[Table]:
        return tables.overviews(self.judged, self.labels)

    @property
    def step_tables(self) -> list[Table]:
        return tables.step_tables(self.judged, self.labels)

    @property
    def size_tables(self) -> list[Table]:
        return tables.size_tables(self.judged, self.trends)

    @property
    def details(self) -> list[Table]:
        return list(map(tables.details, self.columns))

    @property
    def cost_tables(self) -> list[Table]:
        return tables.cost_tables(self.costs)

    @property
    def cost_notes(self) -> list[str]:
        return tables.cost_notes(self.costs)

    @property
    def summary_tables(self) -> list[Table]:
        return [*self.overviews, *self.size_tables, *self.step_tables, *self.cost_tables]

    @property
    def settings(self) -> Table:
        return tables.settings(self.records, self.records[0].label)

    @cached_property
    def curves(self) -> dict[str, Curves]:
        return curves_of(self.records, self.costs)

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """Maps the ending of each figure's file name to its caption and the figure."""
        return study_figures(self.judged or self.columns, self.curves, self.labels)
