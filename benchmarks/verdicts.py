"""Writes docs/verdicts.md and its figures from the records in docs/results/verdicts/.

python -m benchmarks.verdicts [--add runs/bench/report.json --hardware "two cores of ..."] [--costs]
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from triptych.runs.config import parse_config
from triptych.studies.cost import Cost, measure_costs
from triptych.studies.mechanisms import CONTROL, known_mechanisms
from triptych.studies.records import Record
from triptych.studies.report import Report, Table, escaped, markdown_table, shown
from triptych.studies.statistics import LEVEL, estimate, p_value
from triptych.studies.suite import Suite
from triptych.studies.verdicts import WITHIN_NOISE, rematches_due
from triptych.views.canvas import as_bytes

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "verdicts.md"
RECORDS = ROOT / "docs" / "results" / "verdicts"
WITHDRAWN = {(name, task) for name in ("gla", "mamba2", "gated_delta") for task in ("recall", "selective_copy")}
"""The quick suite stops these runs while they are still learning, so their scores are neither stored nor shown."""
_WHY_WITHDRAWN = (
    "GLA, Mamba-2 and Gated DeltaNet have no recall or copying scores, because those runs stopped while they were "
    "still learning."
)
_GENERATED = re.compile(r"(?s)(?<=<!-- written by benchmarks/verdicts.py -->\n)(?:(?!<!-- end -->).)*")
_SAME_RUN = ("examples", "parameters", "changes")


@dataclass
class Stored:
    """One mechanism's file."""

    records: dict[str, Record] = field(default_factory=dict)
    """By task."""
    cost: Cost | None = None
    origin: dict[str, Any] = field(default_factory=dict)


def read_stored(folder: Path = RECORDS) -> dict[str, Stored]:
    files = (folder / f"{name}.json" for name in sorted(known_mechanisms(), key=lambda name: name == CONTROL))
    return {file.stem: TypeAdapter(Stored).validate_json(file.read_bytes()) for file in files if file.is_file()}


def add(report: dict[str, Any], hardware: str, folder: Path = RECORDS) -> None:
    """What the report has takes the place of what was there, and the rest stays."""
    stored = read_stored(folder)
    for record in TypeAdapter(list[Record]).validate_python(report["records"]):
        if (record.variant, record.config) in WITHDRAWN:
            continue
        own = stored.setdefault(record.variant, Stored())
        earlier = own.records.get(record.config)
        # Each command holds only those of the baseline's rematches that its own mechanisms call for.
        # They are runs of their own, so they still count if another machine has rounded the rest otherwise.
        is_same = earlier and all(getattr(earlier, name) == getattr(record, name) for name in _SAME_RUN)
        kept = earlier.rematches if earlier and is_same else {}
        own.records[record.config] = replace(record, rematches=kept | record.rematches, throughput=None)
        own.origin = {"hardware": hardware, "versions": report["versions"], "commit": report["commit"]}
    write_stored(stored, folder)


def measure(stored: dict[str, Stored]) -> None:
    """All costs in one go, so that their times can be compared."""
    suite, cores = Suite.read("quick"), {}
    for name, own in stored.items():
        if record := own.records.get(suite.cost_task):
            changes = {key: value for key, value in record.changes.items() if value != {}}
            cores[name] = parse_config([*suite.layers(suite.cost_task, trust_code=False), changes]).core
    for name, cost in measure_costs(cores, suite.cost_lengths, torch.device("cpu")).items():
        stored[name].cost = cost
    write_stored(stored)


def write_stored(stored: dict[str, Stored], folder: Path = RECORDS) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in stored.items():
        content = json.dumps(TypeAdapter(Stored).dump_python(own, mode="json", exclude_defaults=True), indent=1)
        # A line for each innermost list or object keeps the file short.
        content = re.sub(r"[\[{][^\[\]{}]*[\]}]", lambda match: " ".join(match[0].split()), content)
        (folder / f"{name}.json").write_text(content + "\n", encoding="utf-8")


def as_report(stored: dict[str, Stored]) -> Report:
    records = [
        own.records[task]
        for task in Suite.read("quick").tasks
        for name, own in stored.items()
        if task in own.records and (name, task) not in WITHDRAWN
    ]
    labels = {name: variant.label for name, variant in known_mechanisms().items()}
    costs = {labels[name]: own.cost for name, own in stored.items() if own.cost}
    compared = {record.config: len(record.compared) for record in records}
    withdrawn = sum(compared.get(task, 0) for _, task in WITHDRAWN)
    return Report("", records, costs=costs, withdrawn=withdrawn, order=[labels[name] for name in stored])


class Findings:
    """Each gives whether the records reproduce a published finding, and the figures that say so.

    These few comparisons were fixed beforehand, so they are not corrected with the table's.
    """

    def __init__(self, stored: dict[str, Stored]) -> None:
        self.stored = stored

    def table(self) -> Table:
        claims: dict[str, Callable[[], tuple[bool, str]]] = {
            "The delta rule recalls more than linear attention with the same state (Schlag et al., 2021)": self.delta,
            "Only β up to 2 carries parity past the trained length (Grazzi et al., 2025)": self.parity,
            "ALiBi (Press et al., 2022) and forgetting (Lin et al., 2025) hold their loss past the trained length, "
            "where rotary positions do not": self.length,
            "The control is at chance on recall": self.control,
        }
        rows = []
        for claim, find in claims.items():
            try:
                holds, figures = find()
                rows.append([claim, "yes" if holds else "no", figures])
            except KeyError:
                rows.append([claim, "not measured", ""])
        return Table("Published findings", ["finding", "reproduced", "here"], rows)

    def delta(self) -> tuple[bool, str]:
        delta, linear = (self._values(name, "recall", "accuracy") for name in ("delta", "linear"))
        lead = [100 * (a - b) for a, b in zip(delta, linear, strict=True)]
        figures = f"At 16 pairs, {statistics.fmean(delta):.1%} against {statistics.fmean(linear):.1%}"
        return sum(lead) > 0 and p_value(lead) < LEVEL, f"{figures}: {shown(estimate(lead), 1, '+')} points."

    def parity(self) -> tuple[bool, str]:
        names = [name for name, own in self.stored.items() if "parity" in own.records and name != "delta_beta2"]
        reflecting, *others = (self._mean(name, "parity", "accuracy_4x") for name in ("delta_beta2", "delta", *names))
        figures = f"At 64 bits, it has {reflecting:.1%}. No other has over {max(others):.1%}, and chance is 50%."
        return reflecting > 0.9 and max(others) < 0.6, figures

    def length(self) -> tuple[bool, str]:
        rises = [self._change(name, "language_model", "loss", "loss_4x") for name in ("alibi", "forgetting", "softmax")]
        holds = max(map(sum, rises[:2])) < sum(rises[2]) / 10 > 0 and p_value(rises[2]) < LEVEL
        figures = (
            "At four times the length, the loss changes by {} with ALiBi, {} with forgetting and {} with rotary. To "
            "hold is to rise by under a tenth of that."
        )
        return holds, figures.format(*(shown(estimate(rise), 2, "+") for rise in rises))

    def control(self) -> tuple[bool, str]:
        score = self._mean(CONTROL, "recall", "accuracy")
        return abs(score - 1 / 64) < 0.01, f"At 16 pairs it has {score:.1%}, and chance is {1 / 64:.1%}."

    def _values(self, name: str, task: str, metric: str) -> list[float]:
        return list(self.stored[name].records[task].scores[metric].values())

    def _mean(self, name: str, task: str, metric: str) -> float:
        return statistics.fmean(self._values(name, task, metric))

    def _change(self, name: str, task: str, before: str, after: str) -> list[float]:
        return [b - a for a, b in zip(self._values(name, task, before), self._values(name, task, after), strict=True)]


def sensitivity(report: Report) -> Table:
    """What each score can show."""
    rows = []
    for found in report.sections.values():
        first, control = found[0], next(row for row in found if row.record.is_control)
        sizes = [row.test.detectable for row in found if row.test and row.corrected_verdict == WITHIN_NOISE]
        seen = [f"{pick(sizes):.2g}" if sizes else "" for pick in (statistics.median, max)]
        name = f"{first.record.title}: {first.measure.name.replace('_', ' ')}"
        rows.append([name, f"{control.margins_worse or 0:.1f}", *seen])
    return Table(
        "What the study could see", ["", "control worse by, in margins", "median size", "largest"], rows, [_SEEN]
    )


_SEEN = (
    "A task sees attention if the control is worse than softmax by three times the margin of that difference. The "
    "sizes are of the true differences that a comparison without a mark would have found four times in five."
)


def generated_part(stored: dict[str, Stored], report: Report) -> str:
    parts = [_WHY_WITHDRAWN]
    if missing := [f"`{name}`" for name in known_mechanisms() if name not in stored]:
        parts.append(f"Not measured yet: {', '.join(missing)}.")
    for table in [Findings(stored).table(), *report.overviews, sensitivity(report), *report.cost_tables]:
        new_notes = [note for note in map(escaped, table.notes) if note not in parts]
        parts += [f"## {table.title}", markdown_table(table), *new_notes]
    parts.append("## Curves")
    parts += [f"{caption}\n\n![](images/verdicts{name}.png)" for name, (caption, _) in report.figures.items() if name]
    machines = dict.fromkeys(
        f"{own.origin['hardware']}, torch {own.origin['versions']['torch']}" for own in stored.values()
    )
    parts.append(
        f"Measured on {'; '.join(machines)}. The correction is for all {report.corrected_for} comparisons that were "
        f"made, including the {report.withdrawn} that are not shown."
    )
    return "\n\n".join(parts) + "\n"


def page(stored: dict[str, Stored]) -> str:
    """Gives the page's text, with the part between its markers written anew."""
    text = generated_part(stored, as_report(stored))
    return _GENERATED.sub(lambda _: text, PAGE.read_text("utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", type=Path, nargs="+", default=[], metavar="REPORT", help="of the quick suite")
    parser.add_argument("--hardware", help="what the runs trained on")
    parser.add_argument("--costs", action="store_true", help="measure every row's cost again, on an idle machine")
    options = parser.parse_args()
    for path in options.add:
        content = json.loads(path.read_bytes())
        if not options.hardware or content["failures"]:
            parser.error("--add needs --hardware, and a report without failed runs.")
        if unknown := {record["variant"] for record in content["records"]} - known_mechanisms().keys():
            parser.error(f"Name {min(unknown)} in configs/bench/mechanisms.yaml first.")
        add(content, options.hardware)
    if options.costs:
        measure(read_stored())
    report = as_report(stored := read_stored())
    PAGE.write_text(page(stored), encoding="utf-8")
    for name, (_, figure) in report.figures.items():
        if name:
            (ROOT / "docs" / "images" / f"verdicts{name}.png").write_bytes(as_bytes(figure, dpi=100, trim=False))
    if due := {loser.variant for loser, _ in rematches_due(report.records, report.withdrawn)}:
        sys.exit(f"error: some verdicts need runs that the records lack. Bench {', '.join(due)} with the others again.")


if __name__ == "__main__":
    main()
