"""Scoring a document model beside a linear model on TF-IDF."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from triptych.data.files.text import fitting_bleu_tokenizer
from triptych.errors import InputError
from triptych.runs.evaluation_data import EvaluationData
from triptych.tasks.classification.classes import Classes, decide
from triptych.tasks.classification.regression import RegressionScorer
from triptych.tasks.classification.scorer import ClassificationScorer, HeadScorer
from triptych.tasks.classification.scores import class_numbers, indicator
from triptych.tasks.documents.model import DocumentDescription
from triptych.tasks.documents.predictor import DocumentPredictor

logger = logging.getLogger(__name__)

_FEW_CLASSES, _MOST_NUMBERS, _ROWS_AT_ONCE = 100, 50_000_000, 4096


class _DocumentBaselines(HeadScorer[DocumentPredictor]):
    options = ("long_documents", "no_baseline")

    def baselines(self, data: EvaluationData, count: int) -> dict[str, Any]:
        baselines = super().baselines(data, count)
        if self.chosen.get("no_baseline"):
            return baselines
        try:
            corpus = data.own.corpus
            rows = corpus.splits["train"]
            logger.info("Fitting the TF-IDF baseline; --no_baseline skips it.")
            baselines["tfidf_linear"] = tfidf_linear(
                corpus.stream("input", rows),
                list(corpus.stream("target", rows)),
                (example.input for example in data.examples(quietly=True)),
                self.predictor.classes,
                spaced=fitting_bleu_tokenizer(corpus.stream("input", rows[:200])) == "13a",
            )
        except ValueError as error:  # The training data is gone, holds no words, or has too many classes.
            logger.warning(f"The TF-IDF baseline is left out: {error}")
        return baselines


class DocumentRegressionScorer(_DocumentBaselines, RegressionScorer[DocumentPredictor]):
    pass


class DocumentScorer(_DocumentBaselines, ClassificationScorer[DocumentPredictor]):
    @classmethod
    def suited_to(cls, description: DocumentDescription) -> type[HeadScorer[DocumentPredictor]]:
        return DocumentRegressionScorer if description.classes.scale else cls


def tfidf_linear(
    train_texts: Iterable[str],
    train_labels: list[list[str]],
    texts: Iterable[str],
    classes: Classes,
    *,
    spaced: bool = True,
) -> Any:
    """Fits a linear SVM or ridge regression on TF-IDF 1- and 2-grams: of words if `spaced`, else of characters."""
    # Importing scikit-learn takes a second, and training never needs it.
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import LinearSVC

    vectorizer = TfidfVectorizer(
        analyzer="word" if spaced else "char",
        ngram_range=(1, 2),
        sublinear_tf=True,
        min_df=2 if len(train_labels) >= 1000 else 1,
    )
    features = vectorizer.fit_transform(train_texts)
    if classes.scale:
        return Ridge().fit(features, [float(key) for (key,) in train_labels]).predict(vectorizer.transform(texts))
    # Each class takes a weight for every feature, and a pass over every example.
    if len(classes) > _FEW_CLASSES and len(classes) * sum(features.shape) > _MOST_NUMBERS:
        raise InputError(f"an SVM for each of {len(classes):,} classes would take too much time and memory.")
    targets = indicator([[classes.index[key] for key in keys] for keys in train_labels], len(classes))
    model, unseen = OneVsRestClassifier(LinearSVC(random_state=0)).fit(features, targets), vectorizer.transform(texts)
    chosen = []
    for start in range(0, unseen.shape[0], _ROWS_AT_ONCE):
        margins = torch.from_numpy(model.decision_function(unseen[start : start + _ROWS_AT_ONCE]))
        chosen += class_numbers(decide(margins, classes.multilabel))
    return chosen
