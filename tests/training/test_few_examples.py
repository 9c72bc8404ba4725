import shlex
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from tests.support import mishaps, tiny
from tests.support.commands import logged, refusal, results, triptych
from triptych import load
from triptych.core import Stack
from triptych.tasks.classification.probe import fit_probe


def clusters(multilabel, count=120):
    random = torch.Generator().manual_seed(0)
    targets = torch.rand(count, 4, generator=random) < 0.3 if multilabel else F.one_hot(torch.arange(count) % 4).bool()
    return 50 + 7 * (
        targets.float() @ torch.randn(4, 10, generator=random) + torch.randn(count, 10, generator=random)
    ), targets


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_probe_is_scikit_learns_logistic_regression_up_to_a_temperature(multilabel):
    features, targets = clusters(multilabel)
    probe, centred = fit_probe(features, targets, multilabel), features - features.mean(0)
    scaled, model = centred / centred.square().sum(1).mean().sqrt(), LogisticRegression(C=probe.strength, tol=1e-7)
    model = (
        OneVsRestClassifier(model).fit(scaled, targets) if multilabel else model.fit(scaled, targets.int().argmax(1))
    )
    ours, theirs = F.linear(features, probe.weight, probe.bias), torch.tensor(model.decision_function(scaled)).float()
    torch.testing.assert_close(ours / ours.std(), theirs / theirs.std(), atol=0.01, rtol=0)
    soft = F.linear(features, *fit_probe(features, targets, multilabel, soft=True)[:2])
    assert soft.std() <= ours.std() - 0.1 * (not multilabel)  # With several labels, it is that unsure already.
    assert torch.equal(soft > 0, ours > 0)


def test_cross_validation_is_not_fooled_by_features_that_fit_any_labels():
    noise = torch.randn(60, 200, generator=torch.Generator().manual_seed(0))
    assert (
        fit_probe(noise, clusters(False, 60)[1], False).accuracy
        < 0.4
        < 0.7
        < fit_probe(*clusters(False), False).accuracy
    )


def test_a_class_of_one_example_is_learnt():
    features, targets = 10 * torch.eye(5), F.one_hot(torch.tensor([0, 0, 1, 1, 2])).bool()
    probe = fit_probe(features, targets, False)
    assert probe.weight.isfinite().all()
    assert probe.weight[2].argmax() == 4


@pytest.fixture
def tune(configs, published):
    return (
        "-c",
        configs["documents"],
        "--model.pretrained",
        published("bert-mlm"),
        "--model.pooling=mean",
        "--data.token_dropout=0",
    )


def test_the_probe_is_kept_if_training_spoils_it(tune, tmp_path):
    ruinous = (*tune, "--model.optimizer.lr=3", "--model.optimizer.pretrained_lr=3", "--trainer.max_epochs=1")
    triptych("train", *ruinous, "--run_dir", tmp_path / "probe")
    triptych("train", *ruinous, "--model.probe_first=false", "--run_dir", tmp_path / "plain")
    kept, spoilt = results(tmp_path / "probe"), results(tmp_path / "plain")
    assert (kept["training"]["best_step"], "probe" in kept, "probe" in spoilt) == (0, True, False)
    assert kept["metrics"]["validation/accuracy"] > spoilt["metrics"]["validation/accuracy"]


@pytest.mark.slow
def test_few_examples_all_train_and_their_features_are_computed_once(tune, tmp_path, monkeypatch):
    command, seen, forward = (
        (*tune, "--model.frozen_layers=all", "--data.min_validation=50", *mishaps.FLAGS),
        [],
        Stack.forward,
    )
    with mock.patch.object(Stack, "forward", lambda own, x, *a, **k: seen.append(len(x)) or forward(own, x, *a, **k)):
        triptych("train", *command, "--run_dir", tmp_path / "whole")
    found = results(tmp_path / "whole")
    assert found["data"]["splits"] == {"train": 81, "validation": 0, "test": 9}
    assert not any(name.startswith("validation") for name in found["metrics"])
    assert (seen[:3], sum(seen[3:])) == ([1, 1, 1], 90)  # Operations are first counted on three examples.
    mishaps.stop_here(monkeypatch, 3, *command, "--run_dir", tmp_path / "parts")
    triptych("train", *command, "--run_dir", tmp_path / "parts")
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    assert "--data.min_validation 0" in triptych("data", *command, "--checkpoint.patience=2").err
    assert "9 validation" not in triptych("data", *command).err
    assert "needs a validation split" in refusal(
        "ablate",
        *command[: -len(mishaps.FLAGS)],
        "--vary",
        "model.label_smoothing=0,0.1",
        "--run_dir",
        tmp_path / "study",
    )


def test_kept_features_train_and_validate_as_fresh_ones_do(tune, tmp_path):
    command = ("train", *tune, "--model.frozen_layers=all", "--model.core.dropout=0", "--run_dir")
    assert "features of 72 examples, once" in triptych(*command, tmp_path / "kept").err
    # A crop that is longer than any text changes nothing, but counts as augmentation.
    assert "once" not in triptych(*command, tmp_path / "fresh", "--data.train_crop=30").err
    for kept, fresh in zip(logged(tmp_path / "kept"), logged(tmp_path / "fresh"), strict=True):
        assert kept == pytest.approx(fresh, abs=2e-3)


@pytest.mark.slow
def test_evaluate_shows_a_probe_on_the_original_features(tune, published, tmp_path):
    rows = tiny.documents(240)
    tiny.write_table(tmp_path / "data/train.csv", rows[:90]), tiny.write_table(tmp_path / "data/test.csv", rows[90:])
    flags = ("--data.path", tmp_path / "data", "--data.min_validation=50", "--model.optimizer.pretrained_lr=0.01")
    triptych("train", *tune, *flags, "--run_dir", tmp_path / "run")
    (report,) = triptych("evaluate", tmp_path / "run", "--json").objects
    features = F.normalize(load(published("bert-mlm")).embed([text for text, _ in rows]))
    labels = F.one_hot(torch.arange(240) % 3).bool()
    guesses = F.linear(features[90:], *fit_probe(features[:90], labels[:90], False)[:2]).argmax(1)
    expected = (guesses == labels[90:].int().argmax(1)).float().mean().item()
    assert report["baselines"]["linear_probe"]["test/accuracy"] == pytest.approx(expected, abs=0.01)
    assert "linear probe" in triptych("evaluate", tmp_path / "run").out
    assert "linear probe" not in triptych("evaluate", tmp_path / "run", "--no_baseline").out


def test_a_run_from_scratch_on_few_examples_names_a_better_command(configs, tmp_path):
    table = tiny.write_table(tmp_path / "my texts.csv", tiny.documents(), ("words", "kind of"))
    flags = [f"--data.path={table}", "--data.label_column=kind of", "--data.text_column=words"]
    out = triptych(
        "train", "-c", configs["documents"], *flags, "--trainer.max_steps=1", "--run_dir", tmp_path / "run"
    ).out
    words = shlex.split(out.splitlines()[-4].partition("do better: ")[2])
    assert words[words.index("train") :] == ["train", "--config", "finetune-documents.yaml", *flags]
