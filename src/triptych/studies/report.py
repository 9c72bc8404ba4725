"""Composes a report as tables of text and panels of lines. `formats.py` writes them to files."""

import itertools
import math
import statistics
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from triptych.studies.cost import Cost
from triptych.studies.matching import TOLERANCE, is_matched
from triptych.studies.records import Record
from triptych.studies.statistics import Estimate
from triptych.studies.verdicts import (
    BASELINE,
    BETTER,
    EQUIVALENT,
    MOST_SEEDS,
    NOT_JUDGED,
    OTHER_TOKENS,
    UNDECIDED,
    VERDICTS,
    WORSE,
    Comparison,
    compare,
)
from triptych.views.canvas import Picture
from triptych.views.curves import Line, Panel, curves_figure
from triptych.views.reports import Row, intervals_figure

HEADER = ["variant", "seeds", "mean ± 95%", "difference", "verdict", "solved", "steps", "parameters", "throughput"]
HEADER += ["learning rate"]
MARKS = {BETTER: "▲", WORSE: "▼", EQUIVALENT: "≈", UNDECIDED: "?"}
EDGE_MARK, FAULT_MARK = "†", "‡"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()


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

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return compare(self.records)

    @property
    def labels(self) -> list[str]:
        """Lists the variants' labels, with the baseline first and the control last."""
        recorded = (own.label for own in sorted(self.records, key=lambda own: own.is_control))
        return list(dict.fromkeys([*self.order, *recorded]))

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
        elif not all(map(_has_equal_size, self.comparisons)):
            sentences.append(f"The variants' parameters differ by more than {TOLERANCE:.0%}: see --match.")
        return " ".join(sentences)

    @property
    def warnings(self) -> list[str]:
        found = []
        if any(record.devices for record in self.records):
            found.append("Some runs fell back to the CPU, or differ in their kind of device. The report says which.")
        if edges := [f"{own.label} on {own.config}" for own in self.records if own.search and own.search.edge]:
            found.append(
                f"The best learning rate is at the edge of the grid for {'; '.join(edges[:8])}"
                f"{f'; and {len(edges) - 8} more' * (len(edges) > 8)}. A wider --tune may raise those scores."
            )
        if unlike := {row.record.config: None for row in self.comparisons if row.verdict == OTHER_TOKENS}:
            found.append(
                f"On {', '.join(unlike)}, the variants have different tokenizers, so a score for each token gets no "
                "verdict. For a language model, compare the bits_per_byte of `triptych evaluate`."
            )
        if blind := [row.record.config for row in self.comparisons if row.is_blind]:
            found.append(
                f"On {', '.join(blind)}, the control is not clearly worse, so the verdicts may say little of attention."
            )
        return found

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Returns the rows of report.csv."""
        return [
            {"config": own.config, "metric": row.metric, "variant": own.variant, "seeds": len(row.values)}
            | dict(zip(("mean", "margin"), row.score or (None, None), strict=True))
            | dict(zip(("difference", "difference_margin"), row.difference or (None, None), strict=True))
            | {"verdict": row.verdict, "parameters": own.parameters, "throughput": own.throughput, "unit": own.unit}
            | {"values": row.values, "findings": "; ".join(row.findings), "name": own.label}
            | {"baseline": (row.baseline or own).variant, "equivalence_margin": row.margin}
            | {"seeds_needed": row.seeds_needed, "lower_bound": row.is_lower_bound, "chance": row.measure.chance}
            | {"solved": own.solved, "steps": median_steps(own), "state_bytes": own.state_bytes}
            | {"learning_rate": own.search and own.search.best}
            for row in self.comparisons
            for own in [row.record]
        ]

    # Tables.

    @property
    def sections(self) -> dict[str, list[Comparison]]:
        grouped = itertools.groupby(self.comparisons, lambda row: f"{row.record.config}: {row.metric}")
        return {title: list(rows) for title, rows in grouped}

    @property
    def details(self) -> list[Table]:
        """Returns a table for each config and metric."""
        tables = []
        for title, rows in self.sections.items():
            header, *body = columns = [HEADER, *map(cells, rows)]
            used = [number for number in range(len(header)) if any(row[number] for row in body)]
            header, *body = ([row[number] for number in used] for row in columns)
            tables.append(Table(f"{title}, with a margin of {rows[0].margin:.2g}", header, body, _findings(rows)))
        return tables

    @property
    def overviews(self) -> list[Table]:
        """Returns tables with a row for each variant, and a column for each config and metric."""
        key = f"Mean ± 95% on {self.records[0].split} data, with the number of seeds in brackets. Against "
        key += f"{self.labels[0]}: {', '.join(f'{mark} {verdict}' for verdict, mark in MARKS.items())}."
        if any(row.is_lower_bound for row in self.comparisons):
            key += " ≥ marks a lower bound, since runs were still improving at their cap."
        if any(record.search and record.search.edge for record in self.records):
            key += f" {EDGE_MARK} The best learning rate was at the edge of the grid."
        if any(map(_has_fault, self.records)):
            key += f" {FAULT_MARK} Some seeds failed, or the mechanism breaks an invariant: see the full report."
        tables = []
        for name in dict.fromkeys(record.table for record in self.records):
            columns = [rows for rows in self.sections.values() if rows[0].record.table == name]
            header = [f"{rows[0].record.title}: {rows[0].measure.name.replace('_', ' ')}" for rows in columns]
            found = [{row.record.label: _overview_cell(row) for row in rows} for rows in columns]
            body = [[label, *(column.get(label, "") for column in found)] for label in self.labels]
            tables.append(Table(name or "Overview", ["", *header], [row for row in body if any(row[1:])], [key]))
        return tables

    @property
    def cost_tables(self) -> list[Table]:
        if not self.costs:
            return []
        first = next(iter(self.costs.values()))
        short, long = f"{first.lengths[0]:,}", f"{first.lengths[-1]:,}"
        header = ["", "parameters", "in mixers", f"MFLOP a token at {short}", f"at {long}"]
        header += [f"state in bytes at {short}", f"at {long}", f"ms at {long}", f"peak MB at {long}"]
        rows = [
            [label, f"{cost.parameters:,}", f"{cost.mixer_parameters:,}"]
            + [_number(cost.operations[end], 1e-6, 2) for end in (0, -1)]
            + [_number(cost.state_bytes[end]) for end in (0, -1)]
            + [_number(cost.seconds[-1], 1e3), _number(cost.peak_bytes[-1], 1e-6)]
            for label, cost in self.costs.items()
        ]
        return [Table("Cost", header, rows, [first.method, *self.cost_notes])]

    @property
    def cost_notes(self) -> list[str]:
        notes = dict.fromkeys(note for cost in self.costs.values() for note in cost.notes)
        return [
            f"{', '.join(name for name, cost in self.costs.items() if note in cost.notes)}: {note}" for note in notes
        ]

    @property
    def settings(self) -> Table:
        """Tabulates each variant's settings that differ from the baseline's, with every value that the configs give."""
        changes: dict[str, dict[str, dict[str, None]]] = {label: {} for label in self.labels[1:]}
        for record in self.records:
            for key, value in record.changes.items():
                if not key.endswith("sha256") and value != {}:
                    changes[record.label].setdefault(key, {})[str(value)] = None
        rows = [[label, key, ", ".join(values)] for label, own in changes.items() for key, values in own.items()]
        return Table("What differs from the baseline", ["variant", "setting", "value"], rows)

    # Figures.

    @cached_property
    def figures(self) -> dict[str, tuple[str, Picture]]:
        """Maps the ending of each figure's file name to its caption and the figure."""
        band = "A line is the mean over seeds, and its band their range."
        panels = {
            "-learning": (f"Learning curves. {band}", self._panels(_learning_curve)),
            "-lengths": (f"Scores by length. Training ends at the dotted line. {band}", self._panels(_by_length)),
            "-cost": ("Cost by length.", _cost_panels(self.costs)),
        }
        curves = {name: (text, curves_figure(found, self.labels)) for name, (text, found) in panels.items() if found}
        # The scores at other lengths have their curves.
        sections = {
            title: [_plotted(row) for row in rows if row.score or row.findings]
            for title, rows in self.sections.items()
            if not (rows[0].measure.length and rows[0].measure != rows[0].record.compared[0])
        }
        caption = "Each variant's seeds, and its difference from the first, with the verdict."
        return curves | {"": (caption, intervals_figure(sections))}

    def _panels(self, make: Callable[[list[Record]], Panel]) -> list[Panel]:
        configs = dict.fromkeys(record.config for record in self.records)
        panels = (make([own for own in self.records if own.config == config and not own.leaks]) for config in configs)
        return [panel for panel in panels if panel.lines]


def cells(row: Comparison) -> list[str]:
    record, digits, verdict = row.record, row.measure.decimals, row.verdict
    if verdict == UNDECIDED:
        verdict += f" (needs {row.seeds_needed or f'over {MOST_SEEDS:,}'} seeds)"
    ending = ["", ""] if record.solved is None else [str(record.solved), f"{median_steps(record):,.0f}"]
    costs = [f"{record.parameters:,}", f"{record.throughput:,.0f} {record.unit}/s"] if row.values else ["", ""]
    rate = f"{record.search.best:g}" if record.search and record.search.best else ""
    estimates = "≥ " * row.is_lower_bound + shown(row.score, digits), shown(row.difference, digits, "+")
    return [record.label, str(len(row.values)), *estimates, verdict, *ending, *costs, rate]


def median_steps(record: Record) -> float | None:
    return statistics.median(record.steps.values()) if record.steps else None


def shown(value: Estimate | None, digits: int, sign: str = "") -> str:
    if value is None or not value.half_width:
        return "" if value is None else f"{value.mean:{sign}.{digits}f}"
    places = min(9, max(digits, -math.floor(math.log10(value.half_width))))  # A narrow interval must not read as zero.
    return f"{value.mean:{sign}.{places}f} ± {value.half_width:.{places}f}"


def _overview_cell(row: Comparison) -> str:
    if row.record.leaks or not row.values:
        return row.verdict
    search = row.record.search
    marks = MARKS.get(row.verdict, "") + EDGE_MARK * bool(search and search.edge) + FAULT_MARK * _has_fault(row.record)
    doubt = f"({row.verdict})" * (row.verdict not in (*VERDICTS, BASELINE, NOT_JUDGED))
    score = "≥ " * row.is_lower_bound + shown(row.score, min(3, row.measure.decimals))
    return " ".join(filter(None, [score, f"({len(row.values)})", marks, doubt]))


def _has_fault(record: Record) -> bool:
    scores = (score for by_seed in record.scores.values() for score in by_seed.values())
    return bool(record.failed_seeds or record.broken_invariants) or not all(map(math.isfinite, scores))


def _findings(rows: list[Comparison]) -> list[str]:
    named = ((row.record.label, finding) for row in rows for finding in row.findings)
    return [finding if finding.startswith(f"{label} ") else f"{label}: {finding}" for label, finding in named]


def _has_equal_size(row: Comparison) -> bool:
    own, target = row.record.parameters, row.baseline and row.baseline.parameters
    return not (own and target) or is_matched(own, target)


def _number(value: float | None, scale: float = 1, digits: int = 0) -> str:
    return "" if value is None else f"{value * scale:,.{digits}f}"


def _plotted(row: Comparison) -> Row:
    names = [text.partition(":")[0].rpartition(" breaks ")[2] for text in row.record.broken_invariants]
    note = textwrap.fill(f"breaks {', '.join(names)}", 50) if names else ""
    return Row(row.record.label, list(row.values.values()), row.difference, row.verdict, note)


def _line(values: Mapping[int, Iterable[float]]) -> Line:
    """Summarises the seeds' values at each x as their mean and range."""
    found = {x: listed for x in sorted(values) if (listed := list(values[x]))}
    return Line(list(found), *([summary(ys) for ys in found.values()] for summary in (statistics.fmean, min, max)))


def _learning_curve(records: list[Record]) -> Panel:
    lines = {}
    for record in records:
        curves = record.curves.values()
        if steps := {step for curve in curves for step in curve}:
            lines[record.label] = _line({step: [curve[step] for curve in curves if step in curve] for step in steps})
    title, metric = (records[0].title, records[0].curve_metric.replace("/", " ")) if records else ("", "")
    return Panel(title, "step", metric.replace("_", " "), lines)


def _by_length(records: list[Record]) -> Panel:
    records = [record for record in records if record.series]
    lines = {
        record.label: _line({own.length[0]: record.scores[own.name].values() for own in record.series if own.length})
        for record in records
    }
    if not records or not any(len(line.x) > 1 for line in lines.values()):
        return Panel("", "", "", {})
    first = records[0]
    trained = min(first.series, key=lambda metric: len(metric.name))  # The others add their length to its name.
    length, unit = trained.length or (0, "")
    return Panel(first.title, unit, f"{first.split} {trained.name}", lines, log_x=True, mark=length)


def _cost_panels(costs: dict[str, Cost]) -> list[Panel]:
    panels = []
    for name, title, unit in [
        ("operations", "Operations", "FLOP a token"),
        ("state_bytes", "Decoding state", "bytes"),
        ("seconds", "Forward and backward pass", "seconds"),
        ("peak_bytes", "Its peak memory", "bytes"),
    ]:
        lines = {
            label: _line({n: [value] for n, value in zip(cost.lengths, getattr(cost, name), strict=True) if value})
            for label, cost in costs.items()
        }
        if lines := {label: line for label, line in lines.items() if line.x}:
            panels.append(Panel(title, "tokens", unit, lines, log_x=True, log_y=True))
    return panels
