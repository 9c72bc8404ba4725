import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import optimize, stats
from sklearn import metrics

from tests.support import tiny
from triptych import InputError
from triptych.data.files.text import fitting_bleu_tokenizer
from triptych.evaluation.scorer import interval_text
from triptych.tasks.classification.classes import Classes
from triptych.tasks.classification.scores import Scores, record_batch
from triptych.tasks.documents import scorer as baselines
from triptych.tasks.images import ImageModule
from triptych.tasks.translation.scorer import score_translations


def uneven(count=400, classes=8):
    """Logits of a calibrated model, and labels drawn from it. The last class never occurs."""
    logits = 2 * torch.randn(count, classes) - torch.arange(classes)
    logits[:, -1] = -30
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    return logits, labels, torch.eye(classes, dtype=torch.bool)[labels]


def classes_of(count, multilabel=False):
    return Classes([chr(ord("a") + number) for number in range(count)], [1] * count, count, multilabel)


def scored(logits, targets, multilabel=False):
    description = replace(tiny.IMAGES, classes=classes_of(logits.shape[1], multilabel))
    return Scores(
        record_batch(logits, targets, multilabel), description.classes, ImageModule.build_metrics(description)
    )


def test_single_label_scores_match_scikit_learn():
    logits, labels, targets = uneven()
    guess = logits.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(labels, guess),
        "macro_f1": metrics.f1_score(labels, guess, average="macro"),
        "top5_accuracy": metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(8)),
        "loss": metrics.log_loss(labels, logits.double().softmax(1), labels=range(8)),
    }
    scores = scored(logits, targets)
    assert scores.metrics == pytest.approx(expected, abs=1e-5)
    counts, _ = scores.confusion()
    assert np.array_equal(counts, metrics.confusion_matrix(labels, guess, labels=range(8)))
    recall = [row["recall"] for row in scores.per_class()]
    assert recall == pytest.approx(metrics.recall_score(labels, guess, labels=range(8), average=None, zero_division=0))


def test_multilabel_scores_match_scikit_learn():
    logits = torch.randn(200, 4)
    targets = torch.rand(200, 4) < logits.sigmoid()
    scores = scored(logits, targets, multilabel=True).metrics
    assert scores["accuracy"] == metrics.accuracy_score(targets, logits > 0)
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(metrics.f1_score(targets, logits > 0, average=average))


def test_a_large_confusion_matrix_merges_the_rarest_classes():
    _, labels, targets = uneven()
    counts, names = scored(targets.float(), targets).confusion(limit=3)
    assert names == ["a", "b", "(6 others)"]
    assert counts.diagonal().tolist() == labels.clamp(max=2).bincount().tolist()


def test_the_temperature_undoes_overconfidence():
    logits, _, targets = uneven(5000)
    assert scored(3 * logits, targets).temperature() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("multilabel", [False, True])
def test_records_of_very_many_classes_are_small_and_give_the_temperature_of_all_logits(multilabel):
    true = 3 * torch.randn(60, 20_000) - 12 * multilabel
    one_each = F.one_hot(torch.multinomial(true.softmax(1), 1)[:, 0], 20_000).bool()
    logits, targets = 2 * true, torch.rand_like(true) < true.sigmoid() if multilabel else one_each
    soft = targets * (60 / 62) + (2 / 62) / (2 if multilabel else 20_000)
    loss = F.binary_cross_entropy_with_logits if multilabel else F.cross_entropy
    fit = optimize.minimize_scalar(lambda t: float(loss(logits.double() / t, soft.double())), bounds=(0.1, 15))
    scores = scored(logits, targets, multilabel)
    assert scores.temperature() == pytest.approx(fit.x, rel=2e-3)
    assert scores.metrics["loss"] == pytest.approx(float(loss(logits, targets.float())), rel=1e-5)
    assert len(pickle.dumps(scores.records)) < logits.nbytes / 20


def test_a_model_that_predicts_half_of_many_labels_has_small_records_too():
    logits, targets = torch.randn(20, 20_000), torch.rand(20, 20_000) < 0.001
    scores = scored(logits, targets, multilabel=True)
    assert scores.metrics["micro_f1"] == pytest.approx(metrics.f1_score(targets.flatten(), logits.flatten() > 0))
    assert len(pickle.dumps(scores.records)) < logits.nbytes / 10


@pytest.mark.parametrize("classes", [2, 5, 6])
def test_top_5_accuracy_needs_six_classes(classes):
    scores = scored(torch.randn(classes, classes), torch.eye(classes, dtype=torch.bool))
    assert ("top5_accuracy" in scores.metrics) == ("top5_accuracy" in scores.intervals()) == (classes == 6)


def test_a_linear_baseline_that_cannot_be_afforded_is_not_fitted():
    classes = classes_of(6000)
    texts = [f"word{number} word{number}" for number in range(6000)] * 2
    with pytest.raises(InputError, match="6,000 classes"):
        baselines.tfidf_linear(texts, [[key] for key in classes.keys] * 2, texts, classes)


def test_the_ends_of_a_narrow_interval_are_written_apart():
    assert interval_text([1.0012, 1.0034], "{:.2f}".format) == "1.0012 to 1.0034"
    assert interval_text([1.012, 1.034], "{:.2f}".format) == "1.01 to 1.03"


def test_intervals_match_the_binomial_and_a_plain_bootstrap():
    logits, labels, targets = uneven()
    intervals, guess = scored(logits, targets).intervals(), logits.argmax(1)
    exact = stats.binomtest(int((guess == labels).sum()), len(labels)).proportion_ci()
    assert intervals["accuracy"] == pytest.approx(exact, abs=0.01)
    draws = torch.randint(400, (300, 400))
    plain = [metrics.f1_score(labels[rows], guess[rows], average="macro") for rows in draws]
    assert intervals["macro_f1"] == pytest.approx(np.percentile(plain, [2.5, 97.5]), abs=0.03)


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [("Ein Hund läuft.", "13a"), ("개가 달린다", "13a"), ("一只狗在海滩上跑。", "zh"), ("犬が浜辺を走る。", "char")],
)
def test_bleu_uses_a_tokenizer_that_fits_the_script(text, tokenizer):
    assert fitting_bleu_tokenizer([text]) == tokenizer
    scores = score_translations([f"{text} {text}"], [f"{text} {text}"], tokenizer)
    assert scores.metrics["bleu"] == pytest.approx(100)
    assert f"tok:{tokenizer}" in scores.signatures["bleu"]
