"""From scores to verdicts. Nothing trains."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks import simulated_studies as simulated
from tests.support.studies import SCORE, record
from triptych.evaluation.scorer import LOSS, TOKEN_LOSS, Metric
from triptych.studies.comparisons import compare
from triptych.studies.report.columns import Column
from triptych.studies.report.wording import reason
from triptych.studies.statistics import rounds_of
from triptych.studies.tuning import Search

NOISE = np.array([0.01, -0.01, 0.02, 0.0, -0.02, 0.0]) / 10
OTHER_NOISE = np.roll(NOISE, 1)


def against(values, baseline, measure=SCORE, theirs=None, **more):
    return compare([record(baseline, "first", measure, **theirs or {}), record(values, measure=measure, **more)])[1]


@pytest.mark.parametrize(("shared", "test"), [([[1], [-1]], "ttest_ind"), (30, "ttest_rel")])
def test_the_interval_is_scipys_narrower_one_at_the_level_that_scores_and_rounds_share(shared, test):
    random = np.random.default_rng(0)
    first, second = random.normal(size=(2, 8)) * [[1], [1.5]] + np.array(shared) * random.normal(size=8)
    records = [
        record(values, name, config=config, rounds=[4, 8])
        for config in "abc"
        for name, values in (("first", first), ("second", dict(reversed(list(enumerate(second))))))
    ]
    row = compare(records)[1]
    expected = getattr(stats, test)(second, first, **{"equal_var": False} if test == "ttest_ind" else {})
    for (mean, half), interval in [
        (row.score, stats.ttest_1samp(second, 0).confidence_interval()),
        (row.difference, expected.confidence_interval(1 - 0.05 / 3 / 2 / 2)),
    ]:
        assert [mean - half, mean + half] == pytest.approx(list(interval))


@pytest.mark.parametrize(
    ("values", "options", "verdict"),
    [
        (0.6 + NOISE, {}, "better"),
        (0.6 + NOISE, {"measure": LOSS}, "worse"),
        (0.5 + NOISE, {}, "equivalent"),
        (0.5 + OTHER_NOISE, {}, "equivalent"),
        (0.504 + OTHER_NOISE, {}, "equivalent"),
        (0.5 + 30 * NOISE, {}, "undecided"),
        (0.6 + NOISE, {"margins": {"score": 0.2}}, "equivalent"),
        (0.6 + NOISE, {"examples": "other"}, "scored on other examples"),
        (0.6 + NOISE, {"leaks": ["it sees ahead"]}, "no verdict: it leaks"),
        (0.6 + NOISE, {"measure": TOKEN_LOSS, "vocabulary": "other"}, "scored on other tokens"),
        (0.6 + NOISE, {"measure": LOSS, "vocabulary": "other"}, "worse"),
        (0.6 + NOISE, {"is_judged": False}, "not judged"),
        ([0.9], {}, "too few seeds to tell"),
        ([0.9, np.nan, np.inf, 1e300], {}, "too few seeds to tell"),
        ([], {}, "no finished run"),
    ],
)
def test_verdicts(values, options, verdict):
    assert against(values, 0.5 + OTHER_NOISE, **options).verdict == verdict


@pytest.mark.parametrize(
    ("measure", "margin"),
    [
        (SCORE, 0.01),
        (Metric("bleu", higher_is_better=True, scale=100), 1),
        (TOKEN_LOSS, 0.01),
        (Metric("perplexity", higher_is_better=False, per_token=True), 0.4),
        (Metric("rmse", higher_is_better=False, scale=900), 0.4),
    ],
)
def test_the_margin_is_a_point_or_one_percent_of_the_baseline(measure, margin):
    assert against([50, 52], [39, 41], measure).margin == pytest.approx(margin)


def test_two_scores_at_chance_get_no_verdict_and_one_above_it_does():
    accuracy = replace(SCORE, chance=1 / 64)
    row = against([0.0171, 0.01711, 0.0171], [0.0139] * 3, accuracy, margins={"score": 0.002}, rounds=[3, 9])
    assert (row.verdict, row.wants_seeds) == ("no verdict: both are at chance", False)
    assert against(0.2 + NOISE, [0.0139] * 6, accuracy).verdict == "better"


@pytest.mark.parametrize(("seeds", "verdict"), [(2, "undecided"), (3, "better")])
def test_all_solved_against_none_decides_once_coin_flips_would_rarely_give_it(seeds, verdict):
    row = against([1.0] * seeds, [0.21] * seeds)
    assert (row.verdict, row.difference.half_width is None) == (verdict, 2 / 4**seeds > 0.05)


@pytest.mark.parametrize(("seeds", "verdict"), [(4, "undecided"), (5, "equivalent")])
def test_runs_that_all_agree_are_equivalent_once_coin_flips_would_rarely_give_it(seeds, verdict):
    assert against([1.0] * seeds, [1.0] * seeds).verdict == verdict


@pytest.mark.parametrize("score", [0.996, 0.992])
def test_a_clear_difference_within_the_margin_is_not_called_worse_while_equivalence_waits(score):
    row = against(score + NOISE[:4] / 100, [1.0] * 4, rounds=[4, 6])
    assert (row.verdict, row.wants_seeds) == ("undecided", True)
    assert against(score + NOISE / 100, [1.0] * 6).verdict == "equivalent"


@pytest.mark.parametrize(
    ("gain", "lost", "failed", "verdict"),
    [(0, 0, 1, "equivalent"), (0, 0, 2, None), (0.1, 0, 2, None), (0.1, 2, 0, None), (-0.1, 0, 2, "worse")],
)
def test_a_variant_that_lost_a_fifth_of_its_seeds_is_not_called_ahead_or_equivalent(gain, lost, failed, verdict):
    row = against([*(0.5 + gain + NOISE), *[np.nan] * lost], 0.5 + OTHER_NOISE, failed_seeds=failed)
    assert row.verdict == (verdict or "no verdict: too many seeds failed")


@pytest.mark.parametrize(
    ("gain", "rising", "verdict"),
    [
        (-0.3, "own", "no verdict: still improving"),
        (0.3, "theirs", "no verdict: still improving"),
        (0, "own", "no verdict: still improving"),
        (0.3, "own", "better"),
        (-0.3, "theirs", "worse"),
    ],
)
def test_a_score_that_is_still_rising_is_a_lower_bound(gain, rising, verdict):
    ends = {"endings": dict(enumerate(["cap", "cap", "plateau", "solved", "plateau", "plateau"]))}
    row = against(0.5 + gain + NOISE, 0.5 + OTHER_NOISE, **ends if rising == "own" else {"theirs": ends})
    assert (row.verdict, row.is_lower_bound) == (verdict, rising == "own")


def test_no_seeds_go_to_a_comparison_whose_loser_is_still_rising():
    row = against(0.3 + 90 * NOISE, 0.5 + 90 * OTHER_NOISE, endings=dict.fromkeys(range(6), "cap"), rounds=[6, 24])
    assert (row.verdict, row.wants_seeds, row.seeds_needed) == ("no verdict: still improving", False, None)


def test_a_difference_that_is_nearly_clear_asks_for_few_more_seeds():
    row = against(0.526 + 10 * NOISE, 0.5 + 10 * OTHER_NOISE, rounds=[2, 3, 4, 6], margins={"score": 0.001})
    assert (row.verdict, row.seeds_needed < 30) == ("undecided", True)


def test_a_rows_verdicts_depend_on_no_other_row_nor_on_the_seeds_that_those_gave_the_baseline():
    random = np.random.default_rng(0)
    first, own, *others = random.normal(size=(9, 12))
    alone = compare([record(first[:6], "first"), record(own[:6] + 2)])[1]
    among = compare([record(first, "first"), record(own[:6] + 2), *(record(x, str(x[0])) for x in others)])[1]
    assert (among.verdict, among.difference, among.seeds_needed) == (
        alone.verdict,
        alone.difference,
        alone.seeds_needed,
    )


def test_any_row_can_be_the_baseline_where_it_was_run():
    records = [record(gain + NOISE, name) for name, gain in zip("xyz", (0, 1, 2), strict=True)]
    rows = compare([*records, record(NOISE, "x", config="b")], "y")
    assert [(row.record.variant, row.verdict) for row in rows] == [("y", "baseline"), ("x", "worse"), ("z", "better")]


@pytest.mark.parametrize(("first", "most"), [(1, 1), (1, 2), (4, 10), (6, 24), (5, 1000)])
def test_rounds_go_from_the_first_to_the_budget_and_never_more_than_double(first, most):
    rounds = rounds_of(first, most)
    assert (rounds[0], rounds[-1]) == (first, most)
    assert all(1 < ratio <= 2 for ratio in np.divide(rounds[1:], rounds[:-1]))


@pytest.mark.parametrize(("gain", "spread", "wants"), [(0.06, 30, True), (0, 4, True), (0, 100, False), (1, 1, False)])
def test_seeds_go_to_open_comparisons_that_the_budget_may_settle(gain, spread, wants):
    assert against(gain + spread * NOISE, spread * OTHER_NOISE, rounds=[6, 10, 15, 24]).wants_seeds == wants


def at_most(share, studies, limit=0.05):
    return stats.binomtest(round(share * studies), studies, limit, alternative="greater").pvalue > 0.05


SIMULATED = [(simulated.Shape(2, 4, 10), 200), pytest.param(simulated.Shape(12, 6, 24), 500, marks=pytest.mark.slow)]


@pytest.mark.parametrize("noise", simulated.NOISES)
@pytest.mark.parametrize(("shape", "studies"), SIMULATED)
def test_false_verdicts_come_in_at_most_one_study_of_twenty(noise, shape, studies):
    draw = simulated.NOISES[noise]
    assert at_most(simulated.false_differences(draw, shape, studies), studies)
    assert at_most(simulated.false_equivalences(draw, shape, studies), studies)


@pytest.mark.parametrize(("verdict", "shift"), [("better", 3), ("equivalent", 0)])
def test_the_same_simulation_does_find_what_is_true(verdict, shift):
    assert simulated.share_with({verdict}, simulated.normal, simulated.Shape(1, 6, 24), shift, 2, 50) > 0.9


@pytest.mark.parametrize("shift", [0, 0.5, 1])
def test_the_seeds_that_are_asked_for_settle_four_comparisons_in_five(shift):
    assert simulated.settled(simulated.normal, simulated.Shape(2, 4, 10), shift, 1, 40) >= 0.8


def searched(best, diverges_at=None, **more):
    scores = {rate: None if rate == diverges_at else -abs(rate - best) for rate in (1, 2, 3, 4)}
    return Search("score", scores, best, **more)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("again", "verdict", "lead"),
    [
        ({2: 0.5, 3: 0}, None, 1),
        ({2: 1, 3: 0}, "equivalent", 0),
        ({2: 1 + 20 * NOISE, 3: 0}, "undecided", 0),
        ({2: 0, 3: 1}, "undecided", 0),
        ({2: 0, 3: 1 + 20 * NOISE}, "undecided", 0),
        ({2: 1, 3: 2}, "undecided", -1),
        ({2: 0}, "undecided", 1),
    ],
)
def test_a_difference_must_hold_at_the_winners_rate_and_at_those_between(sign, again, verdict, lead):
    winner, loser = record(1 + NOISE, "winner", search=searched(2)), record([0] * 6, "loser", search=searched(4))
    records = [loser, winner][::sign]
    assert compare(records)[1].rematches_due == [(loser, 2, 6), (loser, 3, 6)]
    loser.rematches.update({rate: record(score + np.zeros(6)).scores for rate, score in again.items()})
    row = compare(records)[1]
    assert [own.rate for own in row.rematches_due] == [rate for rate in (2, 3) if rate not in again]
    assert (row.verdict, bool(row.findings)) == (verdict or ("better" if sign > 0 else "worse"), bool(verdict))
    assert row.difference.mean == pytest.approx(sign * lead)
    assert row.depends_on_rate == (verdict == "undecided" and not row.seeds_needed) == np.any(again.get(3, 0))
    assert ("could explain" in reason(Column([row]), row)) == np.any(again.get(3, 1))
    assert Column([row, row]).brief(row).endswith("*") == bool(verdict and 3 in again)


@pytest.mark.parametrize(("again", "verdict"), [(0.5, "equivalent"), (0.1, "equivalent"), (0.6, "better")])
def test_a_tie_must_hold_with_each_side_at_the_others_rate(again, verdict):
    first, second = record(0.5 + NOISE, "first", search=searched(2)), record(0.5 + OTHER_NOISE, search=searched(3))
    row = compare([first, second])[1]
    assert (row.verdict, {own.rate: own.side for own in row.rematches_due}) == ("undecided", {2: second, 3: first})
    assert "different learning rates" in reason(Column([row]), row)
    first.rematches[3], second.rematches[2] = record(0.4 + NOISE).scores, record(again + OTHER_NOISE).scores
    assert compare([first, second])[1].verdict == verdict


@pytest.mark.parametrize("gain", [0, -0.1])
def test_a_rematch_that_is_still_rising_confirms_nothing(gain):
    first = record(0.5 + NOISE, "first", search=searched(2), rematches={3: record(0.4 + NOISE).scores})
    second = record(0.5 + gain + OTHER_NOISE, search=searched(3), rematches={2: record(0.3 + NOISE).scores})
    assert compare([first, second])[1].verdict == ("worse" if gain else "equivalent")
    second.rematch_endings[2] = dict.fromkeys(range(6), "cap")
    assert compare([first, second])[1].verdict == "no verdict: still improving"


def test_a_tie_of_nearly_perfect_accuracies_needs_no_rematch():
    accuracy = replace(SCORE, chance=0.5)
    row = against(0.995 + NOISE, 0.995 + OTHER_NOISE, accuracy, {"search": searched(2)}, search=searched(3))
    assert row.verdict == "equivalent"


def test_the_seeds_that_are_asked_for_settle_comparisons_whose_searches_disagreed():
    assert simulated.settled(simulated.tuned, simulated.Shape(2, 4, 10), 0, 1, 40) >= 0.8


@pytest.mark.parametrize(
    ("search", "gain", "is_due"),
    [
        (searched(2), 1, False),
        (searched(3, diverges_at=2), 1, False),
        (searched(3, peak=0.1), 1, False),
        (searched(3, peak=0.9), 1, True),
        (searched(3, peak=0.1), 0.006, True),
    ],
)
def test_no_rematch_is_due_where_the_search_cannot_have_caused_the_difference(search, gain, is_due):
    more = {"search": searched(2, low=0.9), "margins": {"score": 0.001}}
    row = against(gain + NOISE, OTHER_NOISE, theirs={"search": search}, **more)
    assert (bool(row.rematches_due), row.verdict) == (is_due, "undecided" if is_due else "better")


@pytest.mark.parametrize(("loss", "is_blind"), [(0.07, False), (0, True), (-0.5, True)])
def test_a_task_sees_attention_if_the_control_is_worse(loss, is_blind):
    row = against(NOISE - loss, OTHER_NOISE, is_control=True)
    assert bool(row.findings) == row.is_blind == is_blind
