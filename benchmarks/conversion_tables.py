"""Writes the tables of docs/converting.md from the records of `benchmarks.conversions`.

python -m benchmarks.conversion_tables
"""

from collections.abc import Sequence
from typing import Any

from benchmarks import medium, verdicts
from benchmarks.conversions import EVERY, OWN, ROOT, STUDIES, read_records
from benchmarks.orders import SIGN_HEADER, ordered_pairs, sign_counts
from benchmarks.pages import rewritten
from triptych.evaluation.scorer import TOKEN_LOSS
from triptych.studies.mechanisms import CONTROL
from triptych.studies.records import Record
from triptych.studies.report import Report, Table, escaped, markdown_table
from triptych.studies.report.tables import verdict_key

Records = dict[str, dict[str, Any]]
Studies = dict[str, tuple[Sequence[Record], str]]
"""Holds each study's records and the config to compare on, by its title."""
PAGE = ROOT / "docs" / "converting.md"
_SCORES = {"perplexity": "perplexity on novels", "lambada": "perplexity on LAMBADA's text", "accuracy": "accuracy, %"}
_ROWS = {"gated_delta": "gated_delta", EVERY: "gated_delta in every layer", OWN: "its own layers", "none": "none"}
_MIXERS = "mixers"


def targets_table(records: Records) -> Table:
    """Has a row for each score of each model that has been converted."""
    rows = []
    for name, study in STUDIES.items():
        found = {row: records.get(f"{name}/{row}/0") for row in _ROWS}
        if name == _MIXERS or not (first := found["gated_delta"]):
            continue
        for score in (score for score in _SCORES if score in first["models"]["original"]["metrics"]):
            original = _shown(first["models"]["original"]["metrics"][score], score)
            cells = [_change(record, score) if record else "" for record in found.values()]
            minutes = f"{first['minutes']:.0f}" if first["minutes"] else ""
            rows.append([study.title, _SCORES[score], original, *cells, minutes])
    return Table("", ["model", "score", "original", *_ROWS.values(), "minutes"], rows)


def _shown(value: float, score: str) -> str:
    return f"{value * (100 if score == 'accuracy' else 1):.1f}"


def _change(record: dict[str, Any], score: str) -> str:
    before, after = (record["models"][side]["metrics"][score] for side in ("original", "converted"))
    change = f"{100 * (after - before):+.1f}" if score == "accuracy" else f"{after / before - 1:+.1%}"
    return f"{_shown(after, score)} ({change.replace('-', '−')})"


def mixer_records(records: Records) -> list[Record]:
    """Gives each row that has all its seeds as a study's record, with the original's own layers first."""
    study, found = STUDIES[_MIXERS], []
    for row in study.rows:
        seeds = {seed: own for seed in range(study.seeds) if (own := records.get(f"{_MIXERS}/{row}/{seed}"))}
        if len(seeds) == study.seeds:
            losses = {seed: own["models"]["converted"]["metrics"]["loss"] for seed, own in seeds.items()}
            names: dict[str, Any] = {"config": _MIXERS, "variant": row, "label": _ROWS.get(row, row), "split": "test"}
            names["is_control"] = row == CONTROL
            found.append(Record(compared=[TOKEN_LOSS], scores={TOKEN_LOSS.name: losses}, parameters=1, **names))
    return found


def small_studies() -> Studies:
    """Gives the language models trained from scratch with the least and the most compute."""
    ladder = medium.read_ladders()["language_model"]
    return {
        "the quick suite": (verdicts.as_report(verdicts.read_stored()).records, "language_model"),
        "the medium suite's largest size": (ladder.records, ladder.judged[-1].task.config),
    }


def agreement_table(converted: list[Record], small: Studies) -> Table:
    """Counts the pairs that each small study puts in an order, and those that the conversions keep."""
    rows = [
        [name, *sign_counts(ordered_pairs(records, converted, config, _MIXERS))]
        for name, (records, config) in small.items()
    ]
    return Table("", ["decided by", *SIGN_HEADER], rows)


def generated_part(records: Records) -> list[str]:
    parts = [markdown_table(targets_table(records))]
    if (converted := mixer_records(records)) and converted[0].variant == OWN:
        (column,) = Report("", converted).columns
        rows = [[row.record.label, column.score(row), column.brief(row) * bool(row.baseline)] for row in column.rows]
        parts += [markdown_table(Table("", ["in half of DistilGPT-2", "loss", "verdict"], rows))]
        parts += [escaped(verdict_key([column])), markdown_table(agreement_table(converted, small_studies()))]
    machines = (
        f"{own['processor']} with {own['threads']} thread{'s' * (own['threads'] > 1)}" for own in records.values()
    )
    commits = dict.fromkeys(own["commit"][:7] for own in records.values())
    return [*parts, f"Measured on {'; '.join(dict.fromkeys(machines))}, at commit {', '.join(commits)}."]


def page(records: Records) -> str:
    return rewritten(PAGE, __file__, "\n\n".join(generated_part(records)) + "\n")


if __name__ == "__main__":
    PAGE.write_text(page(read_records()), encoding="utf-8")
