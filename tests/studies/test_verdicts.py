"""From scores to verdicts. Nothing trains."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from benchmarks import null_studies
from tests.support.studies import record
from triptych.evaluation.scorer import LOSS, TOKEN_LOSS
from triptych.studies.report import Report, cells
from triptych.studies.statistics import holm
from triptych.studies.tuning import Search, choose_rate
from triptych.studies.verdicts import compare, rematches_due

NOISE = np.array([0.01, -0.01, 0.02, 0.0, -0.02])


def against(values, baseline, measure=None, **more):
    shared = {"measure": measure} if measure else {}
    return compare([record(baseline, "first", **shared), record(values, **shared, **more)])[1]


def test_intervals_and_p_match_scipy_and_pair_by_seed():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    row, paired = against(dict(reversed(list(enumerate(second)))), first[:4]), stats.ttest_rel(second[:4], first[:4])
    for (mean, margin), test in ((row.score, stats.ttest_1samp(second, 0)), (row.difference, paired)):
        assert [mean - margin, mean + margin] == pytest.approx(test.confidence_interval())
    assert row.test.p == row.test.corrected_p == pytest.approx(paired.pvalue)


@pytest.mark.parametrize(
    ("values", "options", "verdict"),
    [
        ([0.71, 0.82, 0.915], {}, "better"),
        ([0.71, 0.82, 0.915], {"measure": LOSS}, "worse"),
        ([0.61, 0.72, 0.815], {"examples": "other"}, "scored on other examples"),
        ([0.71, 0.82, 0.915], {"leaks": ["it sees ahead"]}, "no verdict: it leaks"),
        ([0.65, 0.68, 0.85], {}, "within noise"),
        ([0.6, 0.7, 0.8], {}, "within noise"),
        ([0.9], {}, "too few seeds to tell"),
        ([0.9, np.nan, np.inf], {}, "too few seeds to tell"),
        ([], {}, "no finished run"),
    ],
)
def test_verdicts(values, options, verdict):
    row = against(values, [0.6, 0.7, 0.8], **options)
    assert row.verdict == row.corrected_verdict == verdict


def test_no_interval_has_zero_width():
    assert cells(against([0.7, 0.8], [0.6, 0.7]))[3:5] == ["+0.1000", "too few seeds to tell"]
    assert cells(against([0.5, 0.5], []))[2] == "0.5000"
    assert cells(against([0.5, 0.500002], []))[2] == "0.50000 ± 0.00001"


def test_holm_rejects_what_its_steps_do():
    for p in np.random.default_rng(0).uniform(0, 0.3, (200, 6)) ** 2:
        rejected, left = set(), list(np.argsort(p))
        while left and p[left[0]] < 0.05 / len(left):
            rejected.add(left.pop(0))
        assert set(np.flatnonzero(np.array(holm(p)) < 0.05)) == rejected


def test_the_correction_spans_configs_and_leaves_the_plain_verdict():
    records = []
    for config, gain in enumerate([0.025, 0.5, *[0] * 8]):
        records += [record([0] * 5, "first", config=str(config)), record(gain + NOISE, config=str(config))]
    slight, clear = compare(records)[1:4:2]
    assert (slight.verdict, slight.corrected_verdict, clear.corrected_verdict) == ("better", "within noise", "better")
    assert f"within noise (could see {slight.test.detectable:.2g})" in cells(slight)


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_difference_that_could_be_seen_is_found_four_times_in_five(seeds):
    noise = stats.zscore(np.arange(seeds), ddof=1)
    records = [record([0] * seeds, "first"), *(record(noise, str(number)) for number in range(4))]
    size = compare(records)[1].test.detectable
    p = stats.ttest_1samp(np.random.default_rng(0).normal(size, 1, (20_000, seeds)), 0, axis=1).pvalue
    assert (p < 0.05 / 4).mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("noise", ["normal", "skewed", "tuned"])
@pytest.mark.parametrize(
    ("shape", "studies"), [((4, 3, 3), 400), pytest.param((18, 3, 5), 2000, marks=pytest.mark.slow)]
)
def test_equal_variants_are_called_different_in_at_most_one_study_of_twenty(noise, shape, studies):
    plain, corrected = null_studies.false_verdicts(null_studies.NOISES[noise], shape, studies)
    assert stats.binomtest(round(corrected * studies), studies, 0.05, alternative="greater").pvalue > 0.05
    assert plain > 0.1


def searched(best, diverges_at=None):
    return Search("score", {rate: None if rate == diverges_at else -abs(rate - best) for rate in (1, 2, 3, 4)}, best)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("again", "holds"), [(0, True), (1, False), (2, False), (None, False)])
def test_a_difference_between_rates_must_hold_at_the_winners(sign, again, holds):
    winner, loser = record(1 + NOISE, "winner", search=searched(2)), record([0] * 5, "loser", search=searched(3))
    records = [loser, winner][::sign]
    assert rematches_due(records) == [(loser, 2)]
    if again is not None:
        loser.rematches[2] = record([again] * 5).scores
        assert rematches_due(records) == []
    row = compare(records)[1]
    assert row.verdict == ("better" if sign > 0 else "worse")
    assert row.corrected_verdict == (row.verdict if holds else "within noise")
    assert bool(row.findings) == (again in (1, 2))


@pytest.mark.parametrize("search", [searched(2), searched(3, diverges_at=2)])
def test_no_rematch_is_due_at_one_rate_or_where_the_loser_diverged(search):
    records = [record([0] * 5, "first", search=search), record(1 + NOISE, search=searched(2))]
    assert (rematches_due(records), compare(records)[1].corrected_verdict) == ([], "better")


@pytest.mark.parametrize(
    ("scores", "best", "edge"),
    [([1, 2, 3], 3, "highest"), ([3, 2, None], 1, "lowest"), ([1, 3, 2], 2, None), ([1, 3, 3], 3, None)],
)
def test_a_best_rate_at_the_edge_is_warned_of_unless_its_neighbour_ties(scores, best, edge):
    search = Search("score", dict(enumerate(scores, 1)), best)
    assert search.edge == edge
    assert bool(Report("", [record([0], search=search)]).warnings) == bool(edge)


@pytest.mark.parametrize(("loss", "is_blind"), [(0.07, False), (0.05, True), (-0.5, True)])
def test_a_task_sees_attention_if_the_control_is_worse_by_three_margins(loss, is_blind):
    assert 3 * stats.t.ppf(0.975, 4) * stats.sem(NOISE) == pytest.approx(0.059, abs=0.001)
    report = Report("", [record([0] * 5, "first"), record(NOISE - loss, is_control=True)])
    assert bool(report.warnings) == bool(report.comparisons[1].findings) == is_blind


@pytest.mark.parametrize(("measure", "verdict"), [(TOKEN_LOSS, "scored on other tokens"), (LOSS, "better")])
def test_a_score_for_each_token_is_not_compared_between_tokenizers(measure, verdict):
    assert against(NOISE, [1] * 5, measure, vocabulary="other").corrected_verdict == verdict


def test_a_rematch_that_is_not_due_leaves_holms_p():
    records = [record([0] * 5, "first", search=searched(2)), record(0.01 + NOISE, search=searched(3))]
    test = compare(records)[1].test
    assert 0.05 < test.p == test.corrected_p < 1


@pytest.mark.parametrize("fault", [{"failed_seeds": 1}, {"broken_invariants": ["Mine breaks padding"]}])
def test_the_overview_marks_failed_seeds_and_broken_invariants(fault):
    report = Report("", [record([0] * 5, "first"), record(NOISE, changes={"trainer.max_steps": 9}, **fault)])
    assert ["‡" in row[1] for row in report.overviews[0].rows] == [False, True]
    assert report.settings.rows == [["b", "trainer.max_steps", "9"]]


@pytest.mark.parametrize(
    ("scores", "best"), [([0.9, 0.99, 1, 1], 3), ([1, 1, 1, 1], 3), ([1, 1, 0.9, 0.5], 2), ([0.9, 0.99, 0.99, 1], 4)]
)
def test_a_tie_goes_to_a_rate_inside_the_grid_and_then_to_the_lower_loss(scores, best):
    def trial(rate, score):
        results = {"metrics": {"validation/score": score, "validation/loss": 1 / rate}}
        return SimpleNamespace(folder=SimpleNamespace(read_results=lambda: results))

    arm = SimpleNamespace(tuned_by=SimpleNamespace(name="score", higher_is_better=True))
    assert choose_rate(arm, {rate: trial(rate, score) for rate, score in enumerate(scores, 1)}).best == best
