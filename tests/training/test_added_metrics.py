import pytest
import sacrebleu
import yaml
from sklearn import metrics
from torchmetrics.functional.text import word_error_rate

import triptych as api
from tests.support import tiny
from tests.support.commands import logged, on_devices, refusal, results, train, triptych
from tests.support.reading import content
from tests.support.tasks import task_from
from triptych.tasks.translation.scorer import Translated

SHORT = {"trainer.max_epochs": 3, "model.optimizer.lr": 1e-4, "data.test_fraction": 0.3}


def held_out(config, settings):
    return zip(*content(api.build(config, settings)[1], "test"), strict=True)


def test_an_added_metric_matches_scikit_learn_and_picks_the_checkpoint(configs, tmp_path):
    settings = SHORT | {
        "model.metrics": ["AUROC", "MatthewsCorrCoef", "Precision", "Specificity"],
        "checkpoint.monitor": "auroc",
    }
    found = api.train(configs["documents"], settings, tmp_path)
    texts, labels = held_out(configs["documents"], {"data.test_fraction": 0.3})
    answers = api.load(tmp_path)(texts, top_k=3)
    chances = [[own["probability"] for own in sorted(a["top_k"], key=lambda own: own["label"])] for a in answers]
    guesses = [answer["label"] for answer in answers]
    expected = {
        "test/precision": metrics.precision_score(labels, guesses, average="macro", zero_division=0),
        "test/auroc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
        "test/matthews_corr_coef": metrics.matthews_corrcoef(labels, guesses),
    }
    assert expected["test/precision"] != pytest.approx(found["metrics"]["test/accuracy"])
    assert 0 < expected["test/auroc"] < 1
    for scores in (found["metrics"], api.evaluate(tmp_path, no_baseline=True)["metrics"]):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert found["metrics"]["validation/auroc"] == pytest.approx(
        max(r.get("validation/auroc", 0) for r in logged(tmp_path))
    )
    assert "test/auroc" in triptych("evaluate", tmp_path, "--no_baseline").out


def test_a_config_gives_a_metric_its_arguments(configs, tmp_path):
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"model": {"metrics": {"CohenKappa": {"weights": "quadratic"}}}}))
    found = api.train([configs["documents"], tmp_path / "own.yaml"], SHORT, run := tmp_path / "run")
    texts, labels = held_out(configs["documents"], {"data.test_fraction": 0.3})
    expected = metrics.cohen_kappa_score(labels, [own["label"] for own in api.load(run)(texts)], weights="quadratic")
    assert found["metrics"]["test/cohen_kappa"] == pytest.approx(expected, abs=1e-5)
    assert "already finished" in triptych("train", "--resume", run).err


def test_regression_and_translation_take_their_own_kinds(configs, tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", [(text, len(text) / 7) for text, _ in tiny.documents()])
    data = {"data.path": str(path), "data.regression": True}
    found = api.train(
        configs["documents"], data | {"trainer.max_steps": 2, "model.metrics": ["R2Score"]}, tmp_path / "a"
    )
    texts, values = held_out(configs["documents"], data)
    expected = metrics.r2_score(list(map(float, values)), [own["value"] for own in api.load(tmp_path / "a")(texts)])
    assert found["metrics"]["test/r2_score"] == pytest.approx(expected, abs=1e-4)

    found = api.train(
        configs["translation"], {"trainer.max_steps": 2, "model.metrics": ["WordErrorRate"]}, tmp_path / "b"
    )
    sources, references = held_out(configs["translation"], {})
    written = [own["translation"] for own in api.load(tmp_path / "b")(sources)]
    assert found["metrics"]["test/word_error_rate"] == pytest.approx(float(word_error_rate(written, references)))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Auroc", "no class 'Auroc'"),
        ("ConfusionMatrix", "no single number"),
        ("{CohenKappa: quadratic}", "by name"),
        ("BinaryAUROC", "two classes"),
        ("Accuracy", "reports accuracy already"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused_before_training(configs, tmp_path, name, cause):
    command = "train", "--config", configs["documents"], "--run_dir", tmp_path / "run"
    assert cause in refusal(*command, "--model.metrics", f"[{name}]")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_three_processes_give_the_scores_of_one(configs, tmp_path):
    flags = (
        "--config",
        configs["documents"],
        "--model.metrics=[AUROC]",
        "--model.optimizer.lr=0",
        "--trainer.max_steps=1",
    )
    triptych("train", *flags, "--run_dir", tmp_path / "one")
    train(*flags, *on_devices(3), "--run_dir", tmp_path / "three")
    assert results(tmp_path / "three")["metrics"] == pytest.approx(results(tmp_path / "one")["metrics"], abs=1e-6)


def test_a_text_metric_gets_every_reference_that_it_can_take(configs):
    task = task_from(configs["translation"], "--model.metrics=[SacreBLEUScore, WordErrorRate]")
    texts = ["a small dog runs on the beach today", "it is raining in the old town"]
    first, second = ["a little dog runs on the beach", "rain falls in the old town"], ["a small dog runs", texts[1]]
    task.scoring.begin(quick=True)
    records = [Translated(text, own, 1.0, 1) for text, *own in zip(texts, first, second, strict=True)]
    scores = task.scoring.scorer.score(records)
    assert scores["sacre_bleu_score"] == pytest.approx(sacrebleu.corpus_bleu(texts, [first, second]).score / 100)
    assert scores["word_error_rate"] == pytest.approx(float(word_error_rate(texts, first)))


def test_a_direction_is_corrected_stated_or_asked_for(configs, tmp_path):
    chosen = "--model.metrics=[WordInfoPreserved, WordErrorRate, {WordInfoLost: {higher_is_better: true}}]"
    assert [own.higher_is_better for own in task_from(configs["translation"], chosen).metrics[-3:]] == [
        True,
        False,
        True,
    ]
    flags = "--model.metrics", "Specificity", "--checkpoint.monitor", "specificity", "--run_dir", tmp_path / "run"
    assert "higher_is_better" in refusal("train", "-c", configs["documents"], *flags)


KAPPA = {"CohenKappa": {"weights": "quadratic"}, "AUROC": None}


@pytest.mark.parametrize(
    "settings",
    [
        {"model.metrics": KAPPA},
        {"model": {"metrics": ["AUROC", {"CohenKappa": {"weights": "quadratic"}}]}},
        {"model.metrics": "AUROC", "model.metrics.CohenKappa.weights": "quadratic"},
    ],
)
def test_every_form_of_the_setting_builds_the_same_metrics(configs, settings):
    for module, _ in (api.build(configs["documents"], settings), api.build([configs["documents"], settings])):
        module.scoring.begin(quick=True)
        built = module.scoring.scorer.added_metrics
        assert (set(built), built["cohen_kappa"].weights) == ({"auroc", "cohen_kappa"}, "quadratic")
