"""Training a document classifier, and scoring it beside a linear model on TF-IDF."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.auxiliary import collect_auxiliary
from triptych.data.loader import Batch
from triptych.data.text import fitting_bleu_tokenizer
from triptych.errors import InputError, require_range
from triptych.tasks.classification.classes import Classes, decide
from triptych.tasks.classification.module import ClassificationConfig, ClassificationModule
from triptych.tasks.classification.regression import RegressionScorer
from triptych.tasks.classification.scorer import ClassificationScorer, HeadScorer
from triptych.tasks.classification.scores import class_numbers, indicator
from triptych.tasks.documents.model import SEGMENT, DocumentClassifier, DocumentClassifierConfig, DocumentDescription
from triptych.tasks.documents.predictor import DocumentPredictor
from triptych.training.evaluation_data import EvaluationData
from triptych.training.unused import Rule, needs, replaced_by_own_loss

logger = logging.getLogger(__name__)

_FEW_CLASSES, _MOST_NUMBERS, _ROWS_AT_ONCE = 100, 50_000_000, 4096


@dataclass(frozen=True, kw_only=True)
class DocumentTaskConfig(ClassificationConfig, DocumentClassifierConfig):
    """A document classifier and its training."""

    adversarial_noise: float = 0.0
    """Train on embeddings that are moved by this share of their norm, such as 0.04, to where the loss rises fastest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.", "adversarial_noise", low=0, high=1)


class DocumentModule(ClassificationModule[DocumentTaskConfig, DocumentDescription]):
    config_type = DocumentTaskConfig
    network: DocumentClassifier
    few_shot_preset = "finetune-documents.yaml"
    unused_rules = (
        *ClassificationModule.unused_rules,
        replaced_by_own_loss(r"model\.adversarial_noise"),
        needs(r"model\.global_cls", "model.pooling", "cls"),
        Rule(r"model\.segments", lambda f: not f.data.description.pair_column, "the data has no pairs of texts"),
        Rule(r"data\.train_crop", lambda f: f.data.description.pair_column, "a pair is read from its starts"),
    )

    @property
    def why_not_sharded(self) -> str | None:
        return "model.adversarial_noise, which takes two backward passes" if self.config.adversarial_noise else None

    def adapt_weights(self, weights: dict[str, Tensor], origin: DocumentDescription) -> str:
        fresh = self.network.state_dict()
        if SEGMENT in fresh:
            weights.setdefault(SEGMENT, torch.zeros(fresh[SEGMENT].shape))
        elif self.config.segments is None:
            weights.pop(SEGMENT, None)
        is_dropped = any(name.startswith("pool.") and name not in fresh for name in weights)
        return ", without its layers after the pooling" * is_dropped + super().adapt_weights(weights, origin)

    def summed_loss(self, batch: Batch) -> Tensor:
        if not self.config.adversarial_noise or not torch.is_grad_enabled():
            return super().summed_loss(batch)
        return self.loss_of(self(batch["inputs"], self.worst_noise(batch)), batch["targets"])

    def worst_noise(self, batch: Batch) -> Tensor:
        """Miyato et al., 2017. It takes a pass of its own, which leaves the weights' gradients as they are."""
        tokens, table = batch["inputs"], self.network.embedding.tokens.weight
        shape = len(tokens), tokens.shape[1] + self.network.adds_cls, table.shape[1]
        noise = table.new_zeros(shape, requires_grad=True)
        with collect_auxiliary():  # What modules report in this pass is dropped.
            loss = self.loss_of(self(tokens, noise), batch["targets"])
            with torch.autocast(tokens.device.type, enabled=False):
                (slope,) = torch.autograd.grad(loss, noise)
        return self.config.adversarial_noise * F.normalize(slope.flatten(1), eps=1e-20).view(shape)


class _OnDocuments(HeadScorer[DocumentPredictor]):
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


class DocumentRegressionScorer(_OnDocuments, RegressionScorer[DocumentPredictor]):
    pass


class DocumentScorer(_OnDocuments, ClassificationScorer[DocumentPredictor]):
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
    """A linear SVM, or ridge regression, on TF-IDF of 1- and 2-grams of words or, if not `spaced`, of characters."""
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
