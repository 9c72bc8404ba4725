import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from triptych.scoring import classification as scoring
from triptych.scoring.bootstrap import classification_intervals
from triptych.scoring.decisions import decide
from triptych.scoring.scripts import fitting_bleu_tokenizer
from triptych.scoring.translation import score_translations


def uneven(count=400, classes=8):
    """Logits of a calibrated model, and labels drawn from it. The last class never occurs."""
    logits = 2 * torch.randn(count, classes) - torch.arange(classes)
    logits[:, -1] = -30
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    return logits, labels, torch.eye(classes, dtype=torch.bool)[labels]


def test_single_label_scores_match_scikit_learn():
    logits, labels, targets = uneven()
    guess = logits.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(labels, guess),
        "macro_f1": metrics.f1_score(labels, guess, average="macro"),
        "top5_accuracy": metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(8)),
        "loss": metrics.log_loss(labels, logits.double().softmax(1), labels=range(8)),
    }
    assert scoring.score_logits(logits, targets, multilabel=False, top_k=True) == pytest.approx(expected, abs=1e-5)
    counts, _ = scoring.confusion_matrix(decide(logits, False), targets, list("abcdefgh"))
    assert np.array_equal(counts, metrics.confusion_matrix(labels, guess, labels=range(8)))
    recall = [row["recall"] for row in scoring.per_class(decide(logits, False), targets)]
    assert recall == pytest.approx(metrics.recall_score(labels, guess, labels=range(8), average=None, zero_division=0))


def test_multilabel_scores_match_scikit_learn():
    logits = torch.randn(200, 4)
    targets = torch.rand(200, 4) < logits.sigmoid()
    scores = scoring.score_logits(logits, targets, multilabel=True)
    assert scores["accuracy"] == metrics.accuracy_score(targets, logits > 0)
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(metrics.f1_score(targets, logits > 0, average=average))


def test_a_large_confusion_matrix_merges_the_rarest_classes():
    _, labels, targets = uneven()
    counts, names = scoring.confusion_matrix(targets, targets, list("abcdefgh"), limit=3)
    assert names == ["a", "b", "(6 others)"]
    assert counts.diagonal().tolist() == labels.clamp(max=2).bincount().tolist()


def test_the_temperature_undoes_overconfidence():
    logits, _, targets = uneven(5000)
    assert scoring.fit_temperature(3 * logits, targets, multilabel=False) == pytest.approx(3, rel=0.05)


def test_intervals_match_the_binomial_and_a_plain_bootstrap():
    logits, labels, targets = uneven()
    intervals, guess = classification_intervals(logits, decide(logits, False), targets), logits.argmax(1)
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
