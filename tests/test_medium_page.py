from dataclasses import replace

import pytest

from benchmarks import medium
from benchmarks.orders import ordered_pairs
from tests.support.studies import record
from triptych.studies.suite import Suite


def study(config, **scores):
    rows = [record([score + seed / 1e4 for seed in range(5)], name, config=config) for name, score in scores.items()]
    return [replace(own, is_control=own.variant == "none") for own in rows]


@pytest.fixture(scope="module")
def ladders():
    return medium.read_ladders()


def test_the_page_says_what_the_records_do():
    text = medium.PAGE.read_text(encoding="utf-8")
    assert "written by benchmarks/medium.py" in text
    assert medium.page() == text


def test_the_records_cover_the_suites_tasks_and_sizes(ladders):
    found = {task: tuple(column.task.size for column in own.judged) for task, own in ladders.items()}
    assert found == {name: task.sizes for name, task in Suite.read("medium").tasks.items()}


def test_a_pair_counts_if_the_small_study_orders_it_and_keeps_its_sign_however_narrowly():
    small = study("small", a=0.5, b=0.7, c=0.7, d=0.9, none=0.1)
    large = study("large", a=0.5, b=0.501, c=0.3, d=0.9, none=0.1)
    found = {own.name: (own.keeps_sign, own.is_decided_twice) for own in ordered_pairs(small, large, "small", "large")}
    assert found == {
        "b against a": (True, False),
        "c against a": (False, True),
        "d against a": (True, True),
        "d against b": (True, True),
        "d against c": (True, True),
    }
