import itertools
from functools import reduce

import numpy as np
import pytest
import torch
from scipy import stats

import triptych as api
from tests.support.commands import refusal, results, triptych
from tests.support.tasks import task_from
from triptych._support.places import PRESETS
from triptych.tasks.probes.problems import NO_ANSWER, PROBES, build_probe
from triptych.tasks.probes.scorer import ProbeScorer


def recalled(words):
    pairs = words[: 2 * sum(word[0] == "v" for word in words)]
    values, asked = dict(zip(pairs[::2], pairs[1::2], strict=True)), [w for w in words[len(pairs) :] if w != "."]
    assert sorted(asked) == sorted(pairs[::2])
    return [values[key] for key in asked]


def composed(words):
    def matrix(word):
        return np.eye(3, dtype=int)[["abc".index(letter) for letter in word]]

    products = (reduce(lambda a, b: b @ a, map(matrix, words[:end])) for end in range(1, len(words) + 1))
    return ["".join("abc"[i] for i in product.argmax(1)) for product in products]


ORACLES = {
    "probe:recall": recalled,
    "probe:selective-copy": lambda words: [word for word in words if word.isdigit()],
    "probe:parity": lambda words: [str(words[: end + 1].count("1") % 2) for end in range(len(words))],
    "probe:permutation": composed,
}


@pytest.mark.parametrize("path", PROBES)
def test_answers_are_those_of_a_plain_solver(path):
    probe, random = PROBES[path](12), np.random.default_rng(0)
    for length in [*probe.accuracies] * 5:
        tokens = probe.draw(random, length)
        assert probe.spell(probe.answers(tokens)).split() == ORACLES[path](probe.spell(tokens).split())
        assert (probe.length_of(tokens), list(probe.read(probe.spell(tokens)))) == (length, list(tokens))


@pytest.mark.parametrize("path", PROBES)
def test_every_answer_is_as_likely_as_any_other(path):
    probe, random = PROBES[path](12), np.random.default_rng(0)
    last = [probe.scored(probe.draw(random, 12))[-1] for _ in range(1000)]
    assert stats.chisquare(np.bincount(last, minlength=probe.symbols)).pvalue > 0.01


def test_swaps_move_at_most_two_letters_and_leave_every_order_as_likely():
    probe, random = build_probe("probe:permutation", 8, None, swaps=True), np.random.default_rng(0)
    drawn = [probe.draw(random, 8) for _ in range(1000)]
    assert set(probe.spell(np.concatenate(drawn)).split()) == {"abc", "bac", "acb", "cba"}
    assert probe.spell(probe.answers(drawn[0])).split() == composed(probe.spell(drawn[0]).split())
    assert stats.chisquare(np.bincount([probe.answers(tokens)[4] for tokens in drawn])).pvalue > 0.01


def test_a_model_of_swaps_is_scored_on_swaps_and_chance_is_one_order_in_six(configs, tmp_path):
    flags = "--data.path=probe:permutation", "--data.swaps=true", "--trainer.max_epochs=1"
    triptych("train", "-c", configs["probes"], *flags, "--run_dir", tmp_path)
    description = api.load(tmp_path).description
    assert "bca" not in description.probe.spell(description.probe.draw(np.random.default_rng(0), 100))
    assert api.evaluate(tmp_path)["metrics"]["test/loss"] == pytest.approx(results(tmp_path)["metrics"]["test/loss"])
    chances = {metric.name: metric.chance for metric in ProbeScorer.metrics_for(description)}
    assert chances == {"accuracy": 1 / 6, "accuracy_2x": 1 / 6, "accuracy_4x": 1 / 6, "loss": None}


def test_state_is_scored_only_past_the_trained_length_in_longer_examples():
    probe = PROBES["probe:parity"](8)
    assert np.flatnonzero(probe.scored(np.zeros(16, int)) != NO_ANSWER).tolist() == list(range(8, 16))


def test_batches_are_fresh_and_the_same_on_any_number_of_devices(configs):
    data = task_from(configs["probes"], "--data.length=16").data

    def batches(seed, epoch, **place):
        return [data.collate(shard.rows) | shard._asdict() for shard in data.plan.shards(seed, epoch, **place)]

    drawn = [batch for place in itertools.product((0, 1), repeat=2) for batch in batches(*place)]
    texts = [data.description.probe.spell(row) for batch in drawn for row in batch["inputs"]]
    texts += list(data.corpus.stream("input"))
    assert len(set(texts)) == len(texts)
    for whole, odd in zip(batches(0, 1), batches(0, 1, rank=1, ranks=2), strict=True):
        assert torch.equal(whole["inputs"][1::2], odd["inputs"])
        assert whole["units"] == (whole["targets"] != NO_ANSWER).sum()


@pytest.mark.parametrize("row", [0, 5, 2**32, 2**61 + 3])
def test_a_row_is_the_seed_of_its_example(configs, row):
    data = task_from(configs["probes"]).data
    expected = data.description.probe.draw(np.random.default_rng([0, row]), data.plan.length_at(row))
    assert data.collate(np.array([row]))["inputs"].tolist() == [expected.tolist()]


def test_scores_are_those_of_the_predictions_at_each_length(trained):
    run, right = trained("probes"), {}
    model, data = api.load(run), task_from(run / "config.yaml").data
    examples = list(data.examples(data.corpus.splits["test"]))
    for example, result in zip(examples, model([example.input for example in examples]), strict=True):
        answers = recalled(example.input.split())
        right.setdefault(len(answers), []).extend(np.array(result["answers"].split()) == answers)
    names = {4: "accuracy", 8: "accuracy_2x", 16: "accuracy_4x", 1: "accuracy_at_1", 2: "accuracy_at_2"}
    expected = {f"test/{names[pairs]}": np.mean(found) for pairs, found in right.items()}
    for metrics in (results(run)["metrics"], api.evaluate(run)["metrics"]):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_an_overflow_past_the_trained_length_costs_those_scores_alone(trained):
    model, data = api.load(trained("probes")), task_from(trained("probes") / "config.yaml").data
    examples, scorer = list(data.examples(data.corpus.splits["test"])), ProbeScorer(model)
    before = scorer.score(scorer.records(examples))
    longest = len(model.description.probe.draw(np.random.default_rng(0), model.description.length))
    model.network.decoder.register_forward_hook(lambda _, __, x: x * torch.nan if x.shape[1] > longest else x)
    with pytest.raises(api.InputError, match="gives NaN"):
        scorer.records(examples)
    model.allows_nan = True  # As within a run.
    expected = before | {"accuracy_2x": np.nan, "accuracy_4x": np.nan}
    assert scorer.score(scorer.records(examples)) == pytest.approx(expected, nan_ok=True)


def test_a_probes_model_shows_its_attention_and_refuses_other_symbols(trained, tmp_path):
    triptych("attend", trained("probes"), "k1 v2 . k1", "--output", tmp_path / "a.html")
    assert "k1" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "no symbol 'k1v2'" in refusal("predict", trained("probes"), stdin="k1v2")
    assert "only on probe:recall" in refusal("evaluate", trained("probes"), "--data.path=probe:parity")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.path=probe:recal", "must be one of 'probe:recall'"),
        ("--data.length=17", "set --data.symbols 68"),
        ("--data.path=probe:permutation --data.symbols=5", "6, 24 or 120"),
        ("--data.path=probe:selective-copy", "above 8"),
        ("--data.swaps=true", "is for probe:permutation"),
        ("--data.max_train=5", "data is generated"),
    ],
)
def test_what_cannot_be_generated_is_refused(configs, flags, message):
    assert message in refusal("data", "-c", configs["probes"], *flags.split())


@pytest.mark.parametrize("path", PROBES)
def test_each_probe_has_a_preset(path):
    assert task_from(PRESETS / f"{path.replace(':', '-')}.yaml").description.path == path


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "low", "high"), [(1, 0.4, 0.6), (2, 0.9, 1)])
def test_parity_carries_past_the_trained_length_only_with_reflections(tmp_path, beta, low, high):
    mixer = {"model.core.mixer": "delta", "model.core.mixer_args": {"max_beta": beta, "convolution": 0}}
    plain = {"wandb.mode": "disabled", "trainer.precision": "32-true", "panels.examples": 0}
    assert low < api.train("probe-parity.yaml", mixer | plain, tmp_path)["metrics"]["test/accuracy_4x"] <= high
