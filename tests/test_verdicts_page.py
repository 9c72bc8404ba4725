import json

import pytest

from benchmarks import verdicts
from tests.support.studies import record
from triptych.studies.report import Report, as_json
from triptych.studies.verdicts import compare, rematches_due


def test_the_page_says_what_the_records_do():
    stored = verdicts.read_stored()
    report = verdicts.as_report(stored)
    assert rematches_due(report.records, report.withdrawn) == []
    assert verdicts.PAGE.read_text(encoding="utf-8") == verdicts.page(stored)


@pytest.mark.parametrize("task", ["language_model", "translation", "documents", "images"])
def test_each_real_task_sees_attention_and_is_off_its_ceiling(task):
    rows = [row for row in verdicts.as_report(verdicts.read_stored()).comparisons if row.record.config == task]
    assert next(row for row in rows if row.record.is_control).margins_worse >= 3
    if rows[0].measure.higher_is_better:
        assert max(row.score.mean for row in rows) < 0.98 * rows[0].measure.scale


def test_adding_a_report_keeps_other_tasks_and_the_baselines_other_rematches(tmp_path):
    def add(*records):
        verdicts.add(json.loads(json.dumps(as_json(Report("", list(records))))), "a CPU", tmp_path)
        return verdicts.read_stored(tmp_path)["softmax"].records

    add(record([1, 2], "softmax", rematches={0.1: {"score": {0: 1.0}}}), record([3], "softmax", config="b"))
    found = add(record([1, 2], "softmax", rematches={0.2: {"score": {0: 2.0}}}))
    assert (list(found["a"].rematches), found["b"].scores) == ([0.1, 0.2], {"score": {0: 3}})
    assert list(add(record([1, 2.01], "softmax"))["a"].rematches) == [0.1, 0.2]
    assert add(record([1, 2], "softmax", examples="others"))["a"].rematches == {}


def test_a_finding_that_the_records_contradict_is_reported_as_such():
    def finding(delta):
        scores = {"delta": delta, "linear": [0.5, 0.5, 0.5]}
        records = {name: record([0], scores={"accuracy": dict(enumerate(own))}) for name, own in scores.items()}
        stored = {name: verdicts.Stored({"recall": own}) for name, own in records.items()}
        return [row[1] for row in verdicts.Findings(stored).table().rows[:2]]

    assert finding([0.8, 0.81, 0.82]) == ["yes", "not measured"]
    assert finding([0.2, 0.21, 0.22]) == finding([0.3, 0.6, 0.9]) == ["no", "not measured"]


def test_runs_that_stopped_while_learning_are_not_published_and_cannot_be_added(tmp_path):
    published = {(name, task) for name, own in verdicts.read_stored().items() for task in own.records}
    assert published.isdisjoint(verdicts.WITHDRAWN)
    records = [record([1, 2], "gla", config=task) for task in ("recall", "parity")]
    verdicts.add(json.loads(json.dumps(as_json(Report("", records)))), "a CPU", tmp_path)
    assert list(verdicts.read_stored(tmp_path)["gla"].records) == ["parity"]


def test_withdrawn_comparisons_still_count_in_the_correction():
    records = [record([0, 0, 0], "softmax"), record([1, 1.2, 1.4], "other")]
    alone, among_ten = (compare(records, withdrawn)[1].test for withdrawn in (0, 9))
    assert among_ten.corrected_p == pytest.approx(10 * alone.p)
