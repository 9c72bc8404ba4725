"""Writes docs/verdicts.md, its figures and the README's table from the records in docs/results/verdicts/.

python -m benchmarks.verdicts [--add runs/bench/report.json] [--costs]
"""

import argparse
import json
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from benchmarks.pages import rewritten
from benchmarks.published_findings import findings_table
from triptych.core import CoreConfig
from triptych.runs.config import parse_config
from triptych.runs.python_settings import as_flags
from triptych.studies.cost import Cost, measure_costs
from triptych.studies.mechanisms import BASELINE, CONTROL, known_mechanisms
from triptych.studies.records import Record
from triptych.studies.report import Report, Table, escaped, markdown_table
from triptych.studies.report.columns import Column
from triptych.studies.report.tables import marks_key, verdict_key
from triptych.studies.suite import Suite
from triptych.studies.verdicts import AT_CHANCE, BETTER, EQUIVALENT, STILL_IMPROVING, UNDECIDED, WORSE
from triptych.views.canvas import as_bytes

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs" / "verdicts.md", ROOT / "README.md"
RECORDS = ROOT / "docs" / "results" / "verdicts"
DISGUISE = "SoftmaxInDisguise"
"""This row, from examples/, differs from softmax in its rounding alone."""


@dataclass
class Stored:
    """One mechanism's file."""

    records: dict[str, Record] = field(default_factory=dict)
    """By task."""
    cost: Cost | None = None
    origin: dict[str, Any] = field(default_factory=dict)


def row_names() -> list[str]:
    return sorted([*known_mechanisms(), DISGUISE], key=lambda name: name == CONTROL)


def read_stored(folder: Path = RECORDS) -> dict[str, Stored]:
    files = (folder / f"{name}.json" for name in row_names())
    return {file.stem: TypeAdapter(Stored).validate_json(file.read_bytes()) for file in files if file.is_file()}


def why_unfit(report: dict[str, Any]) -> str:
    """Says why a report may not be stored, if so."""
    if report["failures"] or not report["commit"] or report["commit"].endswith("-dirty"):
        return "--add needs a report without failed runs, from a checkout without uncommitted changes."
    unknown = {record["variant"] for record in report["records"]} - set(row_names())
    return f"Name {min(unknown)} in configs/bench/mechanisms.yaml first." if unknown else ""


def add(report: dict[str, Any], folder: Path = RECORDS) -> None:
    """Stores a report's records. A row that was measured with other code is replaced whole."""
    stored, origin = read_stored(folder), {key: report[key] for key in ("machine", "versions", "commit")}
    # Records are rounded as the stored ones are, so that the same search is equal in both.
    for record in TypeAdapter(list[Record]).validate_json(_rounded(report["records"])):
        if record.variant not in stored or stored[record.variant].origin["commit"] != origin["commit"]:
            stored[record.variant] = Stored(origin=origin)
        own = stored[record.variant].records
        changes = {key: value for key, value in record.changes.items() if not key.endswith(".source")}  # It is a path.
        record = replace(record, throughput=None, changes=changes)
        own[record.config] = _joined(own[record.config], record) if record.config in own else record
    write_stored(stored, folder)


def _joined(earlier: Record, later: Record) -> Record:
    """Each command holds only the seeds and rematches that its own comparisons called for."""

    def count(scores: dict[str, dict[int, float]]) -> int:
        return sum(map(len, scores.values()))

    if earlier.search != later.search:
        return later
    both = earlier, later
    fullest = {
        rate: max(both[::-1], key=lambda own: count(own.rematches.get(rate, {})))
        for rate in sorted({*earlier.rematches, *later.rematches})
    }
    return replace(
        max(both, key=lambda own: count(own.scores)),
        rematches={rate: own.rematches[rate] for rate, own in fullest.items() if rate in own.rematches},
        rematch_endings={
            rate: own.rematch_endings[rate] for rate, own in fullest.items() if rate in own.rematch_endings
        },
        changes=earlier.changes,
    )


def cores_of(stored: dict[str, Stored], suite: Suite) -> dict[str, CoreConfig]:
    """Gives the blocks that each row was trained with, on the task whose cost is measured."""
    layers = suite.layers(suite.cost_task, trust_code=False)
    records = {name: own.records.get(suite.cost_task) for name, own in stored.items() if name != DISGUISE}
    return {name: parse_config(layers, as_flags(record.changes)).core for name, record in records.items() if record}


def measure(stored: dict[str, Stored]) -> None:
    """All costs in one go, so that their times can be compared."""
    suite = Suite.read("quick")
    for name, cost in measure_costs(cores_of(stored, suite), suite.cost_lengths, torch.device("cpu")).items():
        stored[name].cost = cost
    write_stored(stored)


def write_stored(stored: dict[str, Stored], folder: Path = RECORDS) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in stored.items():
        content = _rounded(TypeAdapter(Stored).dump_python(own, mode="json", exclude_defaults=True))
        # A line for each innermost list or object keeps the file short.
        content = re.sub(r"[\[{][^\[\]{}]*[\]}]", lambda match: " ".join(match[0].split()), content)
        (folder / f"{name}.json").write_text(content + "\n", encoding="utf-8")


def _rounded(content: Any) -> str:
    """Gives JSON whose long decimals have seven digits."""
    return re.sub(r"(?<=: )-?\d+\.\d{8,}(?=,?\n)", lambda own: f"{float(own[0]):.7g}", json.dumps(content, indent=1))


def as_report(stored: dict[str, Stored]) -> Report:
    tasks = Suite.read("quick").tasks
    records = [own.records[task] for task in tasks for own in stored.values() if task in own.records]
    labels = {record.variant: record.label for record in records}
    costs = {labels[name]: own.cost for name, own in stored.items() if own.cost}
    return Report("", records, costs=costs, order=[labels[name] for name in stored], baseline=BASELINE)


def verdict_table(report: Report, stored: dict[str, Stored]) -> list[str]:
    """Gives the table of every verdict with its size, its key, and what it lacks."""
    columns = report.judged
    header = ["", *(column.place for column in columns)]
    rows = [["score", *(column.label for column in columns)]]
    rows += [[label, *briefs(columns, label)] for label in report.labels]
    rows.append(["margin", *(f"±{column.margin}" for column in columns)])
    key = "Softmax's row has its test scores, and the others have differences from them. "
    key += verdict_key(columns) + marks_key(columns)
    missing = ["the empty cells"] * any("" in row for row in rows)
    missing += [f"`{name}`" for name in known_mechanisms() if name not in stored]
    missing += [f"`{task}`" for task in judged_tasks() if task not in stored[BASELINE].records]
    lacks = f" Not measured: {', '.join(missing)}." * bool(missing)
    return [markdown_table(Table("", header, rows)), escaped(key) + lacks]


def briefs(columns: list[Column], label: str) -> list[str]:
    return [column.brief(row) if (row := column.row_of(label)) else "" for column in columns]


def judged_tasks() -> list[str]:
    return [name for name, task in Suite.read("quick").tasks.items() if task.verdicts]


def share_decided(report: Report) -> str:
    rows = [row for column in report.judged for row in column.rows if row.baseline]
    counts = Counter(row.verdict for row in rows if not row.record.is_control and row.record.variant != DISGUISE)
    decided, cells = counts[BETTER] + counts[WORSE] + counts[EQUIVALENT], counts.total()
    if not cells:
        return "The control and the disguise check the method, and no mechanism has a row."
    share = f"{decided} of {cells} measured cells are decided ({decided / cells:.0%})"
    others = f"{counts[UNDECIDED]} are undecided, {counts[STILL_IMPROVING]} have a score that was still improving"
    return f"Control and disguise aside, {share}. Of the others, {others}, and {counts[AT_CHANCE]} have both at chance."


def generated_part(stored: dict[str, Stored], report: Report) -> list[str]:
    parts = [*verdict_table(report, stored), share_decided(report)]
    for table in [findings_table(report.records), *report.summary_tables]:
        new_notes = [note for note in map(escaped, table.notes) if note not in parts]
        parts += [f"## {table.title}", markdown_table(table), *new_notes]
    parts.append("## Curves")
    parts += [f"{caption}\n\n![](images/verdicts{name}.png)" for name, (caption, _) in report.figures.items() if name]
    return [*parts, measured_on([own.origin for own in stored.values()])]


def measured_on(origins: list[dict[str, Any]]) -> str:
    versions = (f"{own['machine']}, torch {own['versions']['torch']}, commit {own['commit'][:7]}" for own in origins)
    return f"Measured on {'; '.join(dict.fromkeys(versions))}."


def pages(stored: dict[str, Stored]) -> dict[Path, str]:
    """Gives each page's text, with the part between its markers written anew."""
    report = as_report(stored)
    parts = {PAGE: generated_part(stored, report), README: verdict_table(report, stored)}
    return {path: rewritten(path, __file__, "\n\n".join(own) + "\n") for path, own in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", type=Path, nargs="+", default=[], metavar="REPORT", help="of the quick suite")
    parser.add_argument("--costs", action="store_true", help="measure every row's cost again, on an idle machine")
    options = parser.parse_args()
    for path in options.add:
        content = json.loads(path.read_bytes())
        if why := why_unfit(content):
            parser.error(why)
        add(content)
    if options.costs:
        measure(read_stored())
    for path, text in pages(stored := read_stored()).items():
        path.write_text(text, encoding="utf-8")
    for name, (_, figure) in as_report(stored).figures.items():
        if name:
            (ROOT / "docs" / "images" / f"verdicts{name}.png").write_bytes(as_bytes(figure, dpi=150, trim=False))


if __name__ == "__main__":
    main()
