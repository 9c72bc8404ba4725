"""The published orderings that the verdicts are held against. They were fixed before the table was measured."""

from collections.abc import Sequence
from typing import NamedTuple

from triptych.studies.records import Record
from triptych.studies.report import Report, Table
from triptych.studies.verdicts import BETTER, EQUIVALENT, WORSE

BEATS, LEVEL, AT_LEAST = {BETTER}, {EQUIVALENT}, {BETTER, EQUIVALENT}
TEXT, LONG_TEXT = ("language_model", "loss"), ("language_model", "loss_4x")
LONG_RECALL = "recall", "accuracy_4x"
"""At the trained length every state is large enough, and the papers speak of recall that strains it."""
_FIXED_STATES = "linear gla mamba2 delta gated_delta"


class Ordering(NamedTuple):
    """Each of `rows` should get one of the `verdicts` against each of `baselines`. Both are separated by spaces."""

    rows: str
    verdicts: set[str]
    baselines: str
    score: tuple[str, str]


FINDINGS = {
    "Text: Gated DeltaNet beats DeltaNet": [Ordering("gated_delta", BEATS, "delta", TEXT)],
    "Text: Mamba-2 and the delta rules beat linear attention": [
        Ordering("mamba2 delta gated_delta", BEATS, "linear", TEXT)
    ],
    "Text: Gated DeltaNet and Mamba-2 are level with softmax or better": [
        Ordering("gated_delta mamba2", AT_LEAST, "softmax", TEXT)
    ],
    "Text: a hybrid is as good as both of its parts": [Ordering("hybrid", AT_LEAST, "softmax gated_delta", TEXT)],
    "Text: forgetting attention beats softmax": [Ordering("forgetting", BEATS, "softmax", TEXT)],
    "Text past the trained length: ALiBi and forgetting beat rotary positions": [
        Ordering("alibi forgetting", BEATS, "softmax", LONG_TEXT)
    ],
    "Recall: softmax beats every fixed state, and a hybrid closes the gap": [
        Ordering(_FIXED_STATES, {WORSE}, "softmax", LONG_RECALL),
        Ordering("hybrid", AT_LEAST, "softmax", LONG_RECALL),
    ],
    "Recall: Gated DeltaNet is level with DeltaNet, and ahead of GLA and Mamba-2": [
        Ordering("gated_delta", LEVEL, "delta", LONG_RECALL),
        Ordering("gated_delta", BEATS, "gla mamba2", LONG_RECALL),
    ],
    "Parity past the trained length: β up to 2 beats β up to 1": [
        Ordering("delta_beta2", BEATS, "delta", ("parity", "accuracy_4x"))
    ],
}


def findings_table(records: Sequence[Record]) -> Table:
    rows = [[claim, *_outcome(records, orderings)] for claim, orderings in FINDINGS.items()]
    return Table("Published orderings", ["published", "found", "here"], rows)


def _outcome(records: Sequence[Record], orderings: list[Ordering]) -> tuple[str, str]:
    """Says whether the records bear out all of these orderings, and gives each comparison's difference."""
    holds, evidence = set[str](), []
    for ordering in orderings:
        for baseline in ordering.baselines.split():
            columns = Report("", list(records), baseline=baseline).columns
            column = next((own for own in columns if (own.task.config, own.measure.name) == ordering.score), None)
            rows = {row.record.variant: row for row in column.rows} if column else {}
            for name in ordering.rows.split():
                if not (column and (row := rows.get(name))):
                    holds.add("not measured")
                    continue
                is_decided = row.verdict in (BETTER, WORSE, EQUIVALENT)
                holds.add("yes" if row.verdict in ordering.verdicts else "no" if is_decided else "undecided")
                evidence.append(f"{row.record.label} against {column.task.label}: {column.brief(row)}")
    return next(word for word in ("no", "not measured", "undecided", "yes") if word in holds), "; ".join(evidence)
