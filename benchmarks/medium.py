"""Writes docs/medium.md and its figures from the records in docs/results/medium/.

python -m benchmarks.medium [--add runs/TASK/report.json ...]
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from benchmarks import verdicts
from benchmarks.orders import SIGN_HEADER, ordered_pairs, sign_counts
from benchmarks.pages import rewritten
from benchmarks.published_findings import findings_table
from triptych.studies.mechanisms import BASELINE
from triptych.studies.records import Record
from triptych.studies.report import Report, Table, escaped, markdown_table
from triptych.studies.report.columns import Column
from triptych.studies.report.tables import marks_key, verdict_key
from triptych.studies.suite import Suite
from triptych.views.canvas import as_bytes

ROOT = Path(__file__).parents[1]
PAGE, RECORDS = ROOT / "docs" / "medium.md", ROOT / "docs" / "results" / "medium"
Ladders = dict[str, Report]
"""Holds each task's study, with all of its sizes."""


def read_ladders(folder: Path = RECORDS) -> Ladders:
    found = {task: verdicts.read_stored(folder / task).values() for task in Suite.read("medium").tasks}
    records = {task: [record for own in stored for record in own.records.values()] for task, stored in found.items()}
    return {task: Report("", sorted(own, key=_size), baseline=BASELINE) for task, own in records.items() if own}


def _size(record: Record) -> float:
    return record.size or 1


def ladder_table(task: str, ladder: Report, quick: Report) -> Table:
    """Puts the quick suite's verdicts beside those at each size."""
    small = _quick_column(task, quick)
    columns, trends = [small, *ladder.judged], {own.rows[0].record.label: own.verdict for own in ladder.trends}
    rows = [[label, *verdicts.briefs(columns, label), trends.get(label, "")] for label in ladder.labels]
    rows.append(["parameters", *(f"{column.task.parameters:,}" for column in columns), ""])
    rows.append(["compute", *(f"{_operations(column) / _operations(small):,.0f}×" for column in columns), ""])
    header = [columns[-1].label, "quick suite", *(f"size {column.task.size:g}" for column in ladder.judged), "the gap"]
    return Table(columns[-1].task.task_title, header, rows)


def _quick_column(task: str, quick: Report) -> Column:
    return next(column for column in quick.judged if column.task.config == task)


def _operations(column: Column) -> int:
    assert column.task.operations
    return column.task.operations


def signs_table(ladders: Ladders, quick: Report) -> Table:
    """Counts the orders of two mechanisms that a small study gives, and those that the largest size keeps."""
    rows = []
    for task, ladder in ladders.items():
        smallest, largest = ladder.judged[0].task, ladder.judged[-1].task
        sources = {"the quick suite": (quick, task), f"size {smallest.size:g}": (ladder, smallest.config)}
        for name, (report, config) in sources.items():
            pairs = ordered_pairs(report.records, ladder.records, config, largest.config)
            rows.append([largest.task_title, name, *sign_counts(pairs)])
    return Table("Do the signs hold?", ["", "decided by", *SIGN_HEADER], rows)


def published_table(ladders: Ladders, quick: Report) -> Table:
    """Holds the published orderings on text against the largest size, where it has their mechanisms."""
    ladder = ladders["language_model"]
    # The orderings name the task. The other sizes stay, since they share each row's chance of a false verdict.
    largest = ladder.judged[-1].task.config
    renamed = [replace(own, config=own.task if own.config == largest else f"{own.config}-") for own in ladder.records]
    rows = [
        [claim, small, found, evidence]
        for (claim, found, evidence), (_, small, _) in zip(
            findings_table(renamed).rows, findings_table(quick.records).rows, strict=True
        )
        if found != "not measured"
    ]
    return Table("Published orderings", ["published", "quick suite", "largest size", "at the largest size"], rows)


def generated_part(ladders: Ladders, quick: Report) -> list[str]:
    parts = []
    for table in (signs_table(ladders, quick), published_table(ladders, quick)):
        parts += [f"## {table.title}", markdown_table(table)]
    columns = [column for task, own in ladders.items() for column in (_quick_column(task, quick), *own.judged)]
    key = f"Softmax's row has its test scores, and the others have differences from them. {verdict_key(columns)}"
    scope = " The quick suite's scores are on its own data. [The gap](sizes.md#a-study-at-several-sizes) is the trend."
    parts += ["## By size", escaped(key + marks_key(columns)) + scope]
    for task, ladder in ladders.items():
        table = ladder_table(task, ladder, quick)
        parts += [f"### {table.title}", markdown_table(table), f"![](images/{_picture(task).name})"]
    origins = (verdicts.read_stored(RECORDS / task)[BASELINE].origin for task in ladders)
    return [*parts, verdicts.measured_on(list(origins))]


def _picture(task: str) -> Path:
    return ROOT / "docs" / "images" / f"medium-{task.replace('_', '-')}.png"


def page() -> str:
    parts = generated_part(read_ladders(), verdicts.as_report(verdicts.read_stored()))
    return rewritten(PAGE, __file__, "\n\n".join(parts) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", type=Path, nargs="+", default=[], metavar="REPORT", help="each of one task")
    for path in parser.parse_args().add:
        content = json.loads(path.read_bytes())
        tasks = {record["task"] for record in content["records"]}
        if why := verdicts.why_unfit(content) or "--add needs a report of one task." * (len(tasks) > 1):
            parser.error(why)
        verdicts.add(content, RECORDS / tasks.pop())
    PAGE.write_text(page(), encoding="utf-8")
    for task, ladder in read_ladders().items():
        _picture(task).write_bytes(as_bytes(ladder.figures["-scaling"][1], dpi=150, trim=False))


if __name__ == "__main__":
    main()
