"""Which runs a study asks for. Its executor makes up their scores."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.studies import SCORE, arms
from triptych.storage.run_folder import RunFolder
from triptych.studies.comparisons import compare
from triptych.studies.design import Design, seed_budget
from triptych.studies.study import Study
from triptych.studies.tuning import choose_rate


class MadeUp:
    """`score` takes a run's number of heads, its rate over the config's, and a normal draw of its own."""

    def __init__(self, score, ending):
        self.ending, self.score, self.runs, self.results = ending, score, [], {}

    def run(self, runs, folder):
        for run in runs:
            model = run.settings["model"]
            heads, factor = model["core"]["heads"], round(model["optimizer"]["lr"] / 0.01, 6)
            self.runs.append((heads, factor, run.seed))
            metrics = {
                "validation/macro_f1": self.score(heads, factor, np.random.default_rng([heads, run.seed]).normal())
            }
            training = {"parameters": 1, "texts_per_second": 1, "steps": 9, "ending": self.ending(heads, factor)}
            content = {"metrics": metrics, "training": training, "data": {"fingerprint": run.fingerprint}}
            self.results[run.folder.path] = content
        return {}


@pytest.fixture
def study(configs, tmp_path, monkeypatch):
    def run(heads, score, ending=lambda heads, factor: None, **design):
        planned = arms(configs["documents"], tmp_path, f"model.core.heads={heads}", **design)
        executor = MadeUp(score, ending)
        monkeypatch.setattr(RunFolder, "read_results", lambda folder: executor.results.get(folder.path, {}))
        rows = compare(Study(planned, Design(**design), executor, tmp_path).run())
        assert len(set(executor.runs)) == len(executor.runs)
        return rows, executor.runs

    return run


def test_only_open_comparisons_get_more_seeds_and_the_baseline_keeps_up(study):
    gains = {1: 0, 2: -0.3, 4: 0}
    rows, runs = study("1,2,4", lambda heads, _, noise: 0.5 + gains[heads] + 0.002 * noise, seeds=4, max_seeds=30)
    assert [(row.verdict, len(row.values)) for row in rows] == [("baseline", 7), ("worse", 4), ("equivalent", 7)]
    assert len(runs) == 18


def test_the_budget_ends_the_rounds_and_the_row_says_what_would_settle_it(study):
    rows, _ = study("1,2", lambda heads, _, noise: 0.5 + 0.001 * noise, seeds=2, max_seeds=3)
    assert (rows[1].verdict, len(rows[1].values)) == ("undecided", 3)
    assert 5 <= rows[1].seeds_needed < 12


def test_another_variant_can_be_the_baseline(study):
    rows, _ = study("1,2,4", lambda heads, _, noise: heads / 5 + 0.001 * noise, seeds=3, baseline="heads=2")
    assert [(row.record.variant, row.verdict) for row in rows] == [
        ("heads=2", "baseline"),
        ("heads=1", "worse"),
        ("heads=4", "better"),
    ]


@pytest.mark.parametrize(
    ("best", "chosen", "edge"), [(1, 1, None), (8, 8, None), (0.25, 0.25, None), (999, 32, "highest")]
)
def test_the_grid_grows_while_its_edge_is_best_and_each_rate_gets_two_runs(study, best, chosen, edge):
    (row,), runs = study("1", lambda _, factor, __: 0.9 - abs(math.log(factor / best)) / 20, seeds=2, tune=[0.5, 1, 2])
    assert (row.record.search.best, row.record.search.edge) == (pytest.approx(chosen / 100), edge)
    searched = [factor for _, factor, seed in runs if seed not in row.values]
    assert sorted(searched) == sorted([round(100 * rate, 6) for rate in row.record.search.scores] * 2)
    assert len(searched) == 2 * {1: 3, 8: 6, 0.25: 5, 999: 7}[best]


def test_a_variant_that_lost_only_through_its_search_is_not_called_worse(study):
    def score(heads, factor, noise):
        is_misled = heads == 2 and noise in {np.random.default_rng([2, seed]).normal() for seed in (0, 10_001)}
        return 0.5 - 0.1 * abs(math.log(factor / (2 if is_misled else 1))) + 0.001 * noise + 0.01 * is_misled

    rows, runs = study("1,2", score, seeds=4, tune=[0.5, 1, 2, 4])
    assert (rows[1].verdict, rows[1].record.search.best) == ("undecided", 0.02)
    assert [seed for heads, factor, seed in runs if (heads, factor) == (2, 1)] == [0, 10_001, 1, 2, 3, 4]
    rows, _ = study("1,2", score, lambda *run: "cap" * (run == (2, 1)), seeds=4, tune=[0.5, 1, 2, 4])
    assert rows[1].record.rematch_endings == {0.01: dict.fromkeys([1, 2, 3, 4], "cap")}


@pytest.mark.parametrize(
    ("seeds", "most", "rounds"), [(None, None, [4, 6, 10]), (5, None, [5]), (None, 2, [2]), (6, 24, [6, 10, 15, 24])]
)
def test_seeds_alone_ask_for_exactly_so_many(seeds, most, rounds):
    assert Design(**seed_budget(seeds, most, (4, 10))).rounds == rounds


def chosen(runs, metric=SCORE):
    def results(rate, score, ending=None, steps=0):
        metrics = {} if score is None else {"validation/score": score, "validation/loss": 1 / rate}
        return {"metrics": metrics, "training": {"ending": ending, "steps": steps}}

    search = choose_rate(metric, {rate: [results(rate, *run) for run in own] for rate, own in enumerate(runs, 1)})
    return search.best, search.edge


@pytest.mark.parametrize(
    ("scores", "best", "edge"),
    [
        ([0.9, 0.99, 1, 1], 3, None),
        ([1, 1, 1, 1], 3, None),
        ([1, 1, 0.9, 0.5], 2, None),
        ([0.9, 0.99, 0.99, 1], 4, "highest"),
        ([3, 2, None], 1, "lowest"),
        ([None, None], None, None),
    ],
)
def test_a_tie_goes_to_a_rate_inside_the_grid_and_then_to_the_lower_loss(scores, best, edge):
    assert chosen([[(score,)] for score in scores]) == (best, edge)


def test_a_rate_is_judged_by_all_its_runs():
    assert chosen([[(0.5,), (0.5,)], [(0.7,), (0.7,)], [(0.9,), (0.2,)], [(0.9,), (None,)]]) == (2, None)


def test_of_rates_that_solve_a_probe_the_quickest_wins_and_guesses_all_tie():
    solved = [[(1.0, "solved", 900)], [(0.991, "solved", 300)], [(0.999, "solved", 500)], [(0.98, "plateau", 100)]]
    assert chosen(solved) == (2, None)
    assert chosen([[(0.51,)], [(0.49,)], [(0.5,)]], replace(SCORE, chance=0.5)) == (2, None)
