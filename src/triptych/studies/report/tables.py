"""Composes a report's tables as plain text, which the terminal, Markdown and LaTeX then set."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from triptych.studies.comparisons import MOST_SEEDS, Comparison
from triptych.studies.cost import Cost
from triptych.studies.origin import without_folders
from triptych.studies.records import Record
from triptych.studies.report.columns import MARKS, REMATCH_MARK, Column, by_task, has_one_seed, rematch_mark, shown
from triptych.studies.report.wording import MEANINGS, seed_numbers
from triptych.studies.trends import Trend
from triptych.studies.verdicts import BASELINE, UNDECIDED

EDGE_MARK, FAULT_MARK = "†", "‡"
_DETAILS = ["variant", "seeds", "mean ± 95%", "difference", "verdict", "solved", "steps", "parameters", "throughput"]
_DETAILS += ["learning rate"]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    """The first says how to read the table."""


def overviews(columns: Sequence[Column], labels: Sequence[str]) -> list[Table]:
    """Makes tables with a row for each variant, and a column for each task and score."""
    tables = []
    for name in dict.fromkeys(column.task.table for column in columns):
        own = [column for column in columns if column.task.table == name]
        header = [f"{column.title}{f' at {column.length}' * bool(column.length)}: {column.label}" for column in own]
        cells = [{row.record.label: _overview_cell(column, row) for row in column.rows} for column in own]
        scale = [["guessing gets", *(c.chance for c in own)], ["margin", *(f"±{c.margin}" for c in own)]]
        rows = [*_body(labels, cells), *(row for row in scale if any(row[1:]))]
        tables.append(Table(name or "Scores", ["", *header], rows, [_key(own)]))
    return tables


def step_tables(columns: Sequence[Column], labels: Sequence[str]) -> list[Table]:
    """Tabulates how soon the tasks that train until they are done were solved."""
    tasks = [own[0] for own in by_task(columns) if any(row.record.endings for row in own[0].rows)]
    if not tasks:
        return []
    cells = [{row.record.label: ending(row.record) for row in task.rows} for task in tasks]
    note = (
        "The seeds that solved the task on validation data, out of those that ran, and in brackets the median steps "
        "of a run. A run ends when it has solved the task, has stopped improving or has reached the cap. "
        + seed_numbers(tasks)
    )
    header = ["", *(f"{task.title}: solved (steps)" for task in tasks)]
    return [Table("Seeds that solved it, and steps taken", header, _body(labels, cells), [note])]


def size_tables(columns: Sequence[Column], trends: Sequence[Trend]) -> list[Table]:
    """Makes a table for each score that was measured at several sizes, with each variant's gaps and their trend."""
    tables = []
    for task, metric in dict.fromkeys((own.rows[0].record.task, own.rows[0].metric) for own in trends):
        rungs = [column for column in columns if (column.task.task, column.rows[0].metric) == (task, metric)]
        first = rungs[0]
        rows = [[first.task.label, *(rung.brief(rung.rows[0]) for rung in rungs), "", ""]]
        for trend in (own for own in trends if any(own.rows[0] is row for rung in rungs for row in rung.rows)):
            label = trend.rows[0].record.label
            gaps = [rung.brief(row) if (row := rung.row_of(label)) else "" for rung in rungs]
            change = shown(first.scaled(trend.change), first.digits, "+").replace("-", "−")
            rows.append([label, *gaps, change, trend.verdict])
        rows.append(["parameters", *(_number(rung.task.parameters) for rung in rungs), "", ""])
        header = ["", *(f"size {rung.task.size:g}" for rung in rungs), "change", "the gap"]
        note = (
            f"The first row is the baseline's score ({first.direction}), and the others are gaps to it. "
            f"{verdict_key(rungs)}{marks_key(rungs)} The change is from the smallest size to the largest, and a "
            f"gap holds if that lies within ±{first.margin}."
        )
        tables.append(Table(f"By size: {first.task.task_title}, {first.heading}", header, rows, [note]))
    return tables


def details(column: Column) -> Table:
    """Tabulates all that was measured for one score, without the empty columns that follow the verdict."""
    body = [_cells(column, row) for row in column.rows]
    always = _DETAILS.index("verdict")
    used = [number for number in range(len(_DETAILS)) if number <= always or any(row[number] for row in body)]
    header, *body = ([row[number] for number in used] for row in [_DETAILS, *body])
    return Table(column.key, header, body, [f"{column.meaning} {seed_numbers([column])}{marks_key([column])}"])


def cost_tables(costs: Mapping[str, Cost]) -> list[Table]:
    if not costs:
        return []
    first = next(iter(costs.values()))
    short, long = f"{first.lengths[0]:,}", f"{first.lengths[-1]:,}"
    header = ["", "parameters", "in mixers", f"MFLOP a token at {short}", f"MFLOP a token at {long}"]
    header += [f"state in bytes at {short}", f"state in bytes at {long}", f"ms at {long}", f"peak MB at {long}"]
    rows = [
        [label, f"{cost.parameters:,}", f"{cost.mixer_parameters:,}"]
        + [_number(cost.operations[end], 1e-6, 2) for end in (0, -1)]
        + [_number(cost.state_bytes[end]) for end in (0, -1)]
        + [_number(cost.seconds[-1], 1e3), _number(cost.peak_bytes[-1], 1e-6)]
        for label, cost in costs.items()
    ]
    return [Table("Cost", header, rows, [f"Lengths are in tokens. {first.method}", *cost_notes(costs)])]


def cost_notes(costs: Mapping[str, Cost]) -> list[str]:
    notes = dict.fromkeys(note for cost in costs.values() for note in cost.notes)
    return [f"{', '.join(name for name, cost in costs.items() if note in cost.notes)}: {note}" for note in notes]


def settings(records: Iterable[Record], baseline: str) -> Table:
    """Tabulates each variant's settings that differ from the baseline's, with every value that the configs give."""
    changes: dict[str, dict[str, dict[str, None]]] = {}
    for record in records:
        for key, value in record.changes.items():
            if not key.endswith("sha256") and value != {}:
                changes.setdefault(record.label, {}).setdefault(key, {})[without_folders(str(value))] = None
    rows = [[label, key, ", ".join(values)] for label, own in changes.items() for key, values in own.items()]
    return Table(f"What differs from {baseline}", ["variant", "setting", "value"], rows)


def median_steps(record: Record) -> float | None:
    return statistics.median(record.steps.values()) if record.steps else None


def ending(record: Record) -> str:
    return f"{record.solved} of {len(record.endings)} ({_number(median_steps(record))})" if record.endings else ""


def flags(record: Record) -> str:
    """Marks a variant that a note is about."""
    scores = (score for by_seed in record.scores.values() for score in by_seed.values())
    has_fault = bool(record.failed_seeds or record.broken_invariants) or not all(map(math.isfinite, scores))
    return EDGE_MARK * bool(record.search and record.search.edge) + FAULT_MARK * has_fault


def legend(columns: Sequence[Column], cell: Callable[[Column, Comparison], str] = Column.brief) -> dict[str, str]:
    """Explains the marks that these columns' cells use, other than the verdicts'."""
    used = "".join(
        cell(column, row) + rematch_mark(row) + flags(row.record) for column in columns for row in column.rows
    )
    meanings = {
        "≥": "a lower bound, since runs were still improving at their cap",
        "≤": "an upper bound, since runs were still improving at their cap",
        REMATCH_MARK: "a verdict and a difference from a rematch, with one side at another learning rate",
        EDGE_MARK: "the best learning rate was at the edge of the grid",
        FAULT_MARK: "some seeds failed, or the mechanism breaks an invariant",
    }
    return {mark: meaning for mark, meaning in meanings.items() if mark in used}


def marks_key(columns: Sequence[Column]) -> str:
    """Explains the marks that `Column.brief` writes beside a number."""
    own = {mark: meaning for mark, meaning in legend(columns).items() if mark not in (EDGE_MARK, FAULT_MARK)}
    return "".join(f" {mark} marks {meaning}." for mark, meaning in own.items())


def verdict_key(columns: Sequence[Column]) -> str:
    used = {row.verdict for column in columns for row in column.rows}
    marks = [f"{mark} {MEANINGS[verdict]}" for verdict, mark in MARKS.items() if verdict in used]
    if any(has_one_seed(row) for column in columns for row in column.rows):
        marks.append("no mark: too few seeds to tell")
    return f"Against {columns[0].task.label}: {'; '.join(marks)}." * bool(marks)


def _key(columns: Sequence[Column]) -> str:
    basis = f"Mean ± 95% interval on {columns[0].task.split} data, with the number of seeds in brackets."
    others = "; ".join(f"{mark} {meaning}" for mark, meaning in legend(columns, Column.score).items())
    return " ".join(filter(None, [basis, seed_numbers(columns), verdict_key(columns), others and f"{others}."]))


def _body(labels: Sequence[str], columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    rows = ([label, *(column.get(label, "") for column in columns)] for label in labels)
    return [row for row in rows if any(row[1:])]


def _overview_cell(column: Column, row: Comparison) -> str:
    if row.record.leaks or not row.values:
        return row.verdict
    doubt = f"({row.verdict})" * (row.verdict not in (*MARKS, BASELINE) and not has_one_seed(row))
    marks = MARKS.get(row.verdict, "") + rematch_mark(row) + flags(row.record)
    return " ".join(filter(None, [column.score(row), f"({len(row.values)})", marks, doubt]))


def _cells(column: Column, row: Comparison) -> list[str]:
    record, verdict = row.record, row.verdict
    digits = max(0, row.measure.decimals - 2 * (column.factor == 100))
    if verdict == UNDECIDED and not row.hinges_on_rates:
        verdict += f" (needs {row.seeds_needed or f'over {MOST_SEEDS:,}'} seeds)"
    solved = "" if record.solved is None else str(record.solved)
    speed = f"{record.throughput:,.0f} {record.unit}/s" if record.throughput else ""
    rate = f"{record.search.best:g}" if record.search and record.search.best else ""
    score = column.bound(row) + shown(column.scaled(row.score), digits)
    difference = column.difference_bound(row) + shown(column.scaled(row.difference), digits, "+") + rematch_mark(row)
    facts = [solved, _number(median_steps(record)), _number(record.parameters), speed, rate]
    return [record.label, str(len(row.values)), score, difference, verdict, *facts]


def _number(value: float | None, scale: float = 1, digits: int = 0) -> str:
    return "" if value is None else f"{value * scale:,.{digits}f}"
