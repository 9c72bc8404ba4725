"""The scorer of both classifiers, with the baselines that they share."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.data.reader import Example
from triptych.errors import InputError
from triptych.inference.loading import open_model
from triptych.inference.scoring import LOSS, Evaluation, Metric, Sample, Scorer, of_test
from triptych.inspection.subjects import Subject
from triptych.tasks.classification.classes import Classes, ClassifierDescription, decide
from triptych.tasks.classification.predictor import Classifier
from triptych.tasks.classification.probe import features_of, fit_probe, probe_rows
from triptych.tasks.classification.scores import TOP_K_ACCURACY, Record, Scores, class_numbers, has_top_k, record_batch
from triptych.training.evaluation_data import EvaluationData
from triptych.training.module import module_over

logger = logging.getLogger(__name__)


def majority(classes: Classes, examples: int) -> list[np.ndarray]:
    """Always the commonest training class or, with several labels, those that most training examples have."""
    margin = torch.tensor([classes.counts]) - classes.examples / 2
    return class_numbers(decide(margin, classes.multilabel)) * examples


Model = TypeVar("Model", bound=Classifier[Any, Any])
_MISTAKES, _EXCERPT, _LOGITS_AT_ONCE = 10, 200, 1 << 21


class Scored(NamedTuple):
    record: Record
    place: str
    text: str | None
    """Its start, to show among the mistakes."""


class ClassificationScorer(Scorer[Model, Scored]):
    reports_top_k: ClassVar[bool] = False
    """Whether its metrics include top-5 accuracy, given enough classes."""

    @classmethod
    def metrics_for(cls, description: ClassifierDescription) -> list[Metric]:
        names = ["macro_f1", "accuracy"] + ["micro_f1"] * description.classes.multilabel
        names += [TOP_K_ACCURACY] * (cls.reports_top_k and has_top_k(description.classes))
        return [*(Metric(name, higher_is_better=True) for name in names), LOSS]

    @property
    def headline(self) -> list[Metric]:
        return [Metric("accuracy", higher_is_better=True), LOSS]

    @property
    def has_confusion(self) -> bool:
        return not self.predictor.classes.multilabel

    def records(self, examples: list[Example], features: Tensor | None = None) -> list[Scored]:
        """`features` are the examples', if those are known already."""
        predictor, labels = self.predictor, [example.target for example in examples]
        predictor.require_head()
        classes, options = predictor.classes, {k: v for k, v in self.chosen.items() if k in predictor.options}
        if not classes.multilabel and not all(len(keys) == 1 for keys in labels):
            raise InputError("This model gives one label an example, and the data has several.")
        encoded, records = predictor.encode([example.input for example in examples if features is None]), []
        for start in range(0, len(labels), size := max(1, _LOGITS_AT_ONCE // len(classes))):
            if features is None:
                logits = predictor.logits(encoded[start : start + size], self.batch_size, **options)
            else:
                logits = predictor.network.head(features[start : start + size].to(predictor.device)).cpu()
            targets = classes.targets(labels[start : start + size])
            records += record_batch(logits, targets, classes.multilabel, predictor.temperature)
        texts = (example.input[:_EXCERPT] if isinstance(example.input, str) else None for example in examples)
        return list(map(Scored, records, (example.place for example in examples), texts))

    def score(self, records: Sequence[Scored]) -> dict[str, float]:
        return self._scores(records).metrics

    def evaluation(self, records: Sequence[Scored]) -> Evaluation:
        scores = self._scores(records)
        return Evaluation(scores.metrics, confusion=scores.confusion())

    def temperature(self, records: Sequence[Scored]) -> float:
        return self._scores(records).temperature()

    def baselines(self, data: EvaluationData, count: int) -> dict[str, list[np.ndarray]]:
        """By name, the classes that each predicts for the `count` examples."""
        baselines = {"majority": majority(self.predictor.classes, count)}
        if data.pretrained and not self.chosen.get("no_baseline"):
            try:
                baselines["linear_probe"] = self._probe_baseline(data, data.pretrained)
            except (InputError, OSError) as error:
                logger.warning(f"The linear probe is left out: {error}")
        return baselines

    def _probe_baseline(self, data: EvaluationData, name: str) -> list[np.ndarray]:
        """On the features of the model that the run started from, scaled to length 1."""
        classes, own, origin = self.predictor.classes, data.own, open_model(name, self.predictor.task)
        rows, description = probe_rows(own), self.predictor.description
        logger.info(f"Fitting a linear probe on {name}; --no_baseline skips it.")
        frozen: Any = module_over(origin, name, description).to(self.predictor.device).predictors()[""]
        frozen.warns = False
        known, unseen = (
            F.normalize(features_of(frozen, part)) for part in (own.examples(rows), data.examples(quietly=True))
        )
        weights = classes.balanced_weights() if data.model_settings.get("class_weights") == "balanced" else None
        probe = fit_probe(known, classes.targets(own.corpus.take("target", rows)), classes.multilabel, weights)
        parts = unseen.split(max(1, _LOGITS_AT_ONCE // len(classes)))
        return [row for part in parts for row in class_numbers(decide(F.linear(part, *probe[:2]), classes.multilabel))]

    def resampler(self, records: Sequence[Scored]) -> Callable[[np.ndarray], dict[str, float]]:
        return self._scores(records).resampler()

    def report(self, records: Sequence[Scored], data: EvaluationData) -> dict[str, Any]:
        scores = self._scores(records)
        # A published model comes without its training data.
        baselines = self.baselines(data, len(records)) if self.predictor.classes.examples else {}
        return {
            "intervals": scores.intervals(),
            "baselines": {name: of_test(scores.of_decisions(guesses)) for name, guesses in baselines.items()},
            "per_class": scores.per_class(),
            "mistakes": [
                {"place": records[row].place, "text": records[row].text, **mistake}
                for row, mistake in scores.mistakes(_MISTAKES).items()
            ],
        }

    def samples(self, examples: list[Example], records: list[Scored]) -> list[Sample]:
        names = self.predictor.classes.keys
        return [
            {
                "input": self.shown(example.input),
                "expected": ", ".join(example.target),
                "predicted": ", ".join(names[number] for number in scored.record.predicted),
            }
            for example, scored in zip(examples, records, strict=True)
        ]

    def shown(self, item: Any) -> Any:
        return item[:1000]

    def panel(self, sample: Sample) -> tuple[Subject, str]:
        subject, is_right = self.predictor.subject(sample["input"]), sample["predicted"] == sample["expected"]
        return subject, subject.predict() + (", right" if is_right else f", but it is {sample['expected']}")

    def _scores(self, records: Sequence[Scored]) -> Scores:
        return Scores([scored.record for scored in records], self.predictor.classes, top_k=self.reports_top_k)
