"""Scoring a model whose one output is a number."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor

from triptych.evaluation.scorer import LOSS, Evaluation, Metric, of_test, resampled_intervals
from triptych.runs.evaluation_data import EvaluationData
from triptych.tasks.classification.classes import ClassifierDescription
from triptych.tasks.classification.metrics import score_numbers
from triptych.tasks.classification.probe import fit_ridge
from triptych.tasks.classification.scorer import MISTAKES, HeadScorer, Model, Scored

_MOST_POINTS = 1000


class Estimate(NamedTuple):
    """An example's expected and predicted value, both in the target's own units."""

    expected: float
    predicted: float


def _score_resample(expected: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Gives the module's metrics quickly. A resample is full of ties, which torchmetrics ranks one by one."""
    errors = predicted - expected
    first, second = (ranks - ranks.mean() for ranks in map(rankdata, (expected, predicted)))
    spread = math.sqrt((first @ first) * (second @ second))
    return {
        "rmse": math.sqrt(np.square(errors).mean()),
        "mae": float(np.abs(errors).mean()),
        "spearman": float(first @ second / spread) if spread else 0.0,
    }


class RegressionScorer(HeadScorer[Model]):
    has_picture = True

    @classmethod
    def metrics_for(cls, description: ClassifierDescription) -> list[Metric]:
        _, deviation = description.classes.scale or (0, 1)
        decimals = max(0, 3 - math.floor(math.log10(deviation)))
        errors = (Metric(name, higher_is_better=False, decimals=decimals, scale=deviation) for name in ("rmse", "mae"))
        return [*errors, Metric("spearman", higher_is_better=True), LOSS]

    def _records(self, outputs: Tensor, targets: list[list[str]]) -> list[Estimate]:
        values = self.predictor.classes.values(outputs[:, 0].double()).tolist()
        return [Estimate(float(key), value) for (key,), value in zip(targets, values, strict=True)]

    def _answer(self, record: Estimate) -> str:
        return self.predictor.classes.shown(record.predicted)

    def resampler(self, records: Sequence[Scored]) -> Callable[[Any], dict[str, float]]:
        (expected, predicted), (_, deviation) = _columns(records), self._scale

        def measure(rows: Any) -> dict[str, float]:
            found = _score_resample(expected[rows], predicted[rows])
            return found | {"loss": (found["rmse"] / deviation) ** 2}

        return measure

    def score(self, records: Sequence[Scored]) -> dict[str, float]:
        scores, (_, deviation) = score_numbers(self.build_metrics(), *_columns(records)), self._scale
        return scores | {"loss": (scores["rmse"] / deviation) ** 2} | self.added_scores(records)

    @classmethod
    def trial_outputs(cls, description: ClassifierDescription) -> tuple[Tensor, Tensor]:
        return torch.tensor([1.0, 3.0, 2.0, 5.0]), torch.tensor([1.0, 2.0, 3.0, 4.0])

    def _predictions_and_targets(self, records: Sequence[Scored]) -> tuple[Tensor, Tensor]:
        expected, predicted = torch.from_numpy(_columns(records))
        return predicted, expected

    @property
    def _scale(self) -> tuple[float, float]:
        return self.predictor.classes.scale or (0, 1)

    def evaluation(self, records: Sequence[Scored]) -> Evaluation:
        expected, predicted = _columns(records)[:, :: math.ceil(len(records) / _MOST_POINTS)].tolist()
        points = {"name": self.predictor.classes.keys[0], "expected": expected, "predicted": predicted}
        return Evaluation(self.score(records), scatter=points)

    def baselines(self, data: EvaluationData, count: int) -> dict[str, np.ndarray]:
        mean, _ = self._scale
        return {"mean": np.full(count, mean)} | super().baselines(data, count)

    def _probe(self, data: EvaluationData, known: Tensor, targets: Tensor, unseen: Tensor) -> np.ndarray:
        outputs = F.linear(unseen, *fit_ridge(known, targets)[:2])
        return self.predictor.classes.values(outputs[:, 0].double()).numpy()

    def report(self, records: Sequence[Scored], data: EvaluationData) -> dict[str, Any]:
        (expected, predicted), classes = _columns(records), self.predictor.classes
        intervals = resampled_intervals(len(records), self.resampler(records), data.groups)
        # A published model comes without its training data.
        baselines = self.baselines(data, len(records)) if classes.examples else {}
        worst = np.argsort(-np.abs(predicted - expected), kind="stable")[:MISTAKES]
        return {
            "intervals": {name: interval for name, interval in intervals.items() if name != "loss"},
            "baselines": {
                name: of_test(score_numbers(self.build_metrics(), expected, guesses))
                for name, guesses in baselines.items()
            },
            "mistakes": [
                {
                    "place": records[row].place,
                    "text": records[row].text,
                    "expected": [expected[row].item()],
                    "predicted": [float(classes.shown(predicted[row]))],
                    "error": float(predicted[row] - expected[row]),
                }
                for row in worst
            ],
        }


def _columns(records: Sequence[Scored]) -> np.ndarray:
    return np.array([scored.record for scored in records]).T
