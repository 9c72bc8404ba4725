import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import verdicts
from benchmarks.published_findings import findings_table
from tests.support.studies import record
from triptych.evaluation.scorer import TOKEN_LOSS
from triptych.studies.report import Report, as_json
from triptych.studies.suite import Suite
from triptych.studies.tuning import Search

REAL_TASKS = ["language_model", "translation", "documents", "images"]


@pytest.fixture(scope="module")
def stored():
    return verdicts.read_stored()


@pytest.fixture(scope="module")
def rows(stored):
    return [row for column in verdicts.as_report(stored).judged for row in column.rows]


def test_the_pages_say_what_the_records_do(stored, rows):
    assert not any(row.rematches_due for row in rows)
    for path, text in verdicts.pages(stored).items():
        assert "written by benchmarks/verdicts.py" in text
        assert path.read_text(encoding="utf-8") == text


@pytest.mark.parametrize("task", REAL_TASKS)
def test_each_real_task_sees_attention_and_is_off_its_ceiling(rows, task):
    own = [row for row in rows if row.record.config == task]
    assert next(row for row in own if row.record.is_control).verdict == "worse"
    if own[0].measure.higher_is_better:
        assert max(row.score.mean for row in own) < 0.98 * own[0].measure.scale


def test_softmax_in_disguise_is_never_called_different(rows):
    found = [row.verdict for row in rows if row.record.variant == verdicts.DISGUISE]
    assert not {"better", "worse"} & set(found)
    assert found.count("equivalent") > len(found) / 2


def test_costs_are_of_the_blocks_that_were_trained(stored):
    (core,) = verdicts.cores_of({"hybrid": stored["hybrid"]}, Suite.read("quick")).values()
    assert ([entry.source for entry in core.mixers], core.mixer_args) == (
        ["gated_delta", "softmax"],
        {"convolution": 0},
    )


def test_adding_a_report_keeps_the_seeds_and_rematches_of_the_same_code(tmp_path):
    def add(*records, commit="a"):
        content = json.loads(json.dumps(as_json(Report("", list(records)))))
        verdicts.add(content | {"machine": "a CPU", "commit": commit}, tmp_path)
        return verdicts.read_stored(tmp_path)["softmax"].records

    add(record([1, 2, 3], "softmax", rematches={0.1: {"score": {0: 1.0}}}), record([3], "softmax", config="b"))
    found = add(record([1, 2], "softmax", rematches={0.2: {"score": {0: 2.0}}}))
    assert (list(found["a"].rematches), len(found["a"].scores["score"]), list(found)) == ([0.1, 0.2], 3, ["a", "b"])
    assert add(record([1, 2], "softmax", search=Search("score", {1: 1}, 1)))["a"].rematches == {}
    assert list(add(record([1, 2], "softmax"), commit="b")) == ["a"]
    search = Search("score", {1: 1 / 3}, 1)  # Its score is rounded when it is stored.
    add(record([1, 2, 3], "softmax", search=search))
    assert len(add(record([1, 2], "softmax", search=search))["a"].scores["score"]) == 3


@pytest.mark.parametrize(
    ("gain", "spread", "found"), [(0.1, 0, "yes"), (-0.1, 0, "no"), (0, 0, "no"), (0, 1, "undecided")]
)
def test_a_published_ordering_is_found_only_by_its_verdict(gain, spread, found):
    first = record([3.0] * 6, "delta", TOKEN_LOSS, "language_model")
    scores = {"loss": dict(enumerate(3 - gain + spread * np.linspace(-1, 1, 6)))}
    table = findings_table([first, replace(first, variant="gated_delta", label="Gated", scores=scores)])
    assert [row[1] for row in table.rows[:2]] == [found, "not measured"]
