"""The scorer of both classifiers, with the baselines that they share."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor

from triptych.data.reader import Example
from triptych.errors import InputError, require
from triptych.evaluation.scorer import LOSS, Evaluation, Metric, Sample, Scorer, of_test
from triptych.models.loading import open_model
from triptych.models.subjects import Subject
from triptych.runs.evaluation_data import EvaluationData
from triptych.tasks.classification.classes import Classes, ClassifierDescription, decide, probabilities
from triptych.tasks.classification.predictor import Classifier
from triptych.tasks.classification.probe import features_of, fit_probe, probe_rows
from triptych.tasks.classification.scores import (
    TOP_K_ACCURACY,
    Record,
    Scores,
    class_numbers,
    has_top_k,
    indicator,
    record_batch,
)
from triptych.training.module import module_from_stored_model

logger = logging.getLogger(__name__)


def majority(classes: Classes, examples: int) -> list[np.ndarray]:
    """Predicts the commonest training class or, with several labels, those that most training examples have."""
    margin = torch.tensor([classes.counts]) - classes.examples / 2
    return class_numbers(decide(margin, classes.multilabel)) * examples


Model = TypeVar("Model", bound=Classifier[Any, Any])
MISTAKES, _EXCERPT, _LOGITS_AT_ONCE = 10, 200, 1 << 21


class Scored(NamedTuple):
    record: Any
    place: str
    text: str | None
    """The start of the example's text is kept to show among the mistakes."""
    outputs: Tensor | None
    """The example's logits are kept only for the metrics that a config adds."""


class HeadScorer(Scorer[Model, Scored]):
    """The base class of the scorers for classes and for a number."""

    takes_added_metrics = True

    @abstractmethod
    def _records(self, outputs: Tensor, targets: list[list[str]]) -> Sequence[Any]: ...

    @abstractmethod
    def _answer(self, record: Any) -> str: ...

    @abstractmethod
    def _predictions_and_targets(self, records: Sequence[Scored]) -> tuple[Tensor, Tensor]:
        """Gives the whole split in the form that torchmetrics takes."""

    def added_scores(self, records: Sequence[Scored]) -> dict[str, float]:
        if not self.added_metrics:
            return {}
        predictions, targets = self._predictions_and_targets(records)
        if predictions.isnan().any():
            return dict.fromkeys(self.added_metrics, math.nan)
        return {name: self.compute_metric(metric, predictions, targets) for name, metric in self.added_metrics.items()}

    def records(self, examples: list[Example], features: Tensor | None = None) -> list[Scored]:
        """Scores each example. If their `features` are known already, only the head is run."""
        predictor, labels = self.predictor, [example.target for example in examples]
        predictor.require_head()
        options = {name: value for name, value in self.chosen.items() if name in predictor.options}
        encoded, records = predictor.encode([example.input for example in examples if features is None]), list[Any]()
        outputs = list[Tensor | None]()
        for start in range(0, len(labels), size := max(1, _LOGITS_AT_ONCE // len(predictor.classes))):
            if features is None:
                logits = predictor.logits(encoded[start : start + size], self.batch_size, **options)
            else:
                logits = predictor.network.head(features[start : start + size].to(predictor.device)).cpu()
            records += self._records(logits, labels[start : start + size])
            outputs += logits.unbind() if self.added_metrics else [None] * len(logits)
        texts = (example.input[:_EXCERPT] if isinstance(example.input, str) else None for example in examples)
        return list(map(Scored, records, (example.place for example in examples), texts, outputs))

    def baselines(self, data: EvaluationData, count: int) -> dict[str, Any]:
        """Returns what each baseline predicts for the `count` examples, by the baseline's name."""
        if data.pretrained and not self.chosen.get("no_baseline"):
            try:
                return {"linear_probe": self._probe(data, *self._probe_inputs(data, data.pretrained))}
            except (InputError, OSError) as error:
                logger.warning(f"The linear probe is left out: {error}")
        return {}

    @abstractmethod
    def _probe(self, data: EvaluationData, known: Tensor, targets: Tensor, unseen: Tensor) -> Any: ...

    def _probe_inputs(self, data: EvaluationData, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """Gives training features, their targets and test features, from the model that the run started from."""
        own, origin = data.own, open_model(name, self.predictor.task)
        rows, description = probe_rows(own), self.predictor.description
        logger.info(f"Fitting a linear probe on {name}; --no_baseline skips it.")
        module = module_from_stored_model(origin, name, description).to(self.predictor.device)
        frozen: Any = module.as_predictor(module.evaluated_network())
        frozen.warns = False
        known, unseen = (
            F.normalize(features_of(frozen, part)) for part in (own.examples(rows), data.examples(quietly=True))
        )
        return known, self.predictor.classes.targets(own.corpus.take("target", rows)), unseen

    def samples(self, examples: list[Example], records: list[Scored]) -> list[Sample]:
        return [
            {"input": self.shown(own.input), "expected": ", ".join(own.target), "predicted": self._answer(found.record)}
            for own, found in zip(examples, records, strict=True)
        ]

    def shown(self, item: Any) -> Any:
        return item[:1000]

    def panel(self, sample: Sample) -> tuple[Subject, str]:
        subject, is_right = self.predictor.subject(sample["input"]), sample["predicted"] == sample["expected"]
        return subject, subject.predict() + (", right" if is_right else f", but it is {sample['expected']}")


class ClassificationScorer(HeadScorer[Model]):
    reports_top_k: ClassVar[bool] = False
    """Whether its metrics include top-5 accuracy, given enough classes."""

    @classmethod
    def metrics_for(cls, description: ClassifierDescription) -> list[Metric]:
        names = ["macro_f1", "accuracy"] + ["micro_f1"] * description.classes.multilabel
        names += [TOP_K_ACCURACY] * (cls.reports_top_k and has_top_k(description.classes))
        return [*(Metric(name, higher_is_better=True) for name in names), LOSS]

    @classmethod
    def metric_arguments(cls, description: ClassifierDescription) -> dict[str, Any]:
        classes = description.classes
        if classes.multilabel:
            return {"task": "multilabel", "num_labels": len(classes), "average": "macro"}
        # torchmetrics would take the micro average, under which precision, recall and F1 all equal the accuracy.
        return {"task": "multiclass", "num_classes": len(classes), "average": "macro"}

    @classmethod
    def trial_outputs(cls, description: ClassifierDescription) -> tuple[Tensor, Tensor]:
        classes, numbers = description.classes, torch.arange(4) % len(description.classes)
        decisions = F.one_hot(numbers, len(classes))
        return probabilities(decisions.float(), classes.multilabel), decisions if classes.multilabel else numbers

    @classmethod
    def compute_metric(cls, metric: torchmetrics.Metric, predictions: Tensor, targets: Tensor) -> float:
        if type(metric).__name__.startswith("Binary"):  # The second class is the positive one.
            require(predictions.shape[1] == 2 and targets.ndim == 1, "it is for one label of two classes")
            predictions = predictions[:, 1]
        return super().compute_metric(metric, predictions, targets)

    def _predictions_and_targets(self, records: Sequence[Scored]) -> tuple[Tensor, Tensor]:
        classes, logits = self.predictor.classes, torch.stack([cast(Tensor, scored.outputs) for scored in records])
        truth = indicator([scored.record.expected for scored in records], len(classes))
        targets = torch.from_numpy(truth.toarray() if classes.multilabel else truth.indices).long()
        return probabilities(logits / self.predictor.temperature, classes.multilabel), targets

    @property
    def headline(self) -> list[Metric]:
        return [Metric("accuracy", higher_is_better=True), LOSS]

    @property
    def has_picture(self) -> bool:
        return not self.predictor.classes.multilabel

    def _records(self, outputs: Tensor, targets: list[list[str]]) -> list[Record]:
        classes = self.predictor.classes
        if not classes.multilabel and not all(len(keys) == 1 for keys in targets):
            raise InputError("This model gives one label an example, and the data has several.")
        return record_batch(outputs, classes.targets(targets), classes.multilabel, self.predictor.temperature)

    def _answer(self, record: Record) -> str:
        return ", ".join(self.predictor.classes.keys[number] for number in record.predicted)

    def score(self, records: Sequence[Scored]) -> dict[str, float]:
        return self._scores(records).metrics | self.added_scores(records)

    def evaluation(self, records: Sequence[Scored]) -> Evaluation:
        scores = self._scores(records)
        return Evaluation(scores.metrics | self.added_scores(records), confusion=scores.confusion())

    def temperature(self, records: Sequence[Scored]) -> float:
        return self._scores(records).temperature()

    def baselines(self, data: EvaluationData, count: int) -> dict[str, list[np.ndarray]]:
        return {"majority": majority(self.predictor.classes, count)} | super().baselines(data, count)

    def _probe(self, data: EvaluationData, known: Tensor, targets: Tensor, unseen: Tensor) -> list[np.ndarray]:
        classes = self.predictor.classes
        weights = classes.balanced_weights if data.model_settings.get("class_weights") == "balanced" else None
        probe = fit_probe(known, targets, classes.multilabel, weights)
        parts = unseen.split(max(1, _LOGITS_AT_ONCE // len(classes)))
        return [row for part in parts for row in class_numbers(decide(F.linear(part, *probe[:2]), classes.multilabel))]

    def resampler(self, records: Sequence[Scored]) -> Callable[[np.ndarray], dict[str, float]]:
        return self._scores(records).resampler()

    def report(self, records: Sequence[Scored], data: EvaluationData) -> dict[str, Any]:
        scores = self._scores(records)
        # A published model comes without its training data.
        baselines = self.baselines(data, len(records)) if self.predictor.classes.examples else {}
        return {
            "intervals": scores.intervals(data.groups),
            "baselines": {name: of_test(scores.of_decisions(guesses)) for name, guesses in baselines.items()},
            "per_class": scores.per_class(),
            "mistakes": [
                {"place": records[row].place, "text": records[row].text, **mistake}
                for row, mistake in scores.mistakes(MISTAKES).items()
            ],
        }

    def _scores(self, records: Sequence[Scored]) -> Scores:
        return Scores([scored.record for scored in records], self.predictor.classes, self.build_metrics())
