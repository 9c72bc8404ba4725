"""Feeding torchmetrics without a table of classes by classes, which its multiclass F1 would build."""

import math
import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy, MultilabelF1Score

from triptych.evaluation.scorer import unsynchronised

_CELLS_AT_ONCE = 1 << 20


class MacroF1(MultilabelF1Score):
    """Averages over the classes that occur or are predicted, as scikit-learn does."""

    def __init__(self, num_labels: int) -> None:
        super().__init__(num_labels, average="none")

    def compute(self) -> Tensor:
        is_present = self.tp + self.fp + self.fn > 0  # type: ignore[operator]
        return super().compute()[is_present].sum() / is_present.sum().clamp(min=1)


def score_classes(
    metrics: Mapping[str, Metric],
    classes: int,
    expected: list[np.ndarray],
    predicted: Iterable[np.ndarray],
    top: np.ndarray | None = None,
) -> dict[str, float]:
    """Computes the metrics from class numbers. Top-k needs `top`, which holds each example's likeliest classes."""
    metrics = {
        name: _for_whole_split(metric)
        for name, metric in metrics.items()
        if top is not None or getattr(metric, "top_k", 1) == 1
    }
    remaining, size = iter(predicted), max(1, _CELLS_AT_ONCE // classes)
    for start in range(0, len(expected), size):
        truth = _dense(expected[start : start + size], classes)
        guess = _dense([next(remaining) for _ in truth], classes)
        for metric in metrics.values():
            if not isinstance(metric, MulticlassAccuracy):
                metric.update(guess, truth)
            elif top is not None and metric.top_k != 1:
                metric.update(_dense(list(top[start : start + size]), classes).float(), truth.argmax(1))
            else:
                metric.update(guess.argmax(1), truth.argmax(1))
    return {name: float(metric.compute()) for name, metric in metrics.items()}


def score_numbers(metrics: Mapping[str, Metric], expected: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    scores = {}
    for name, metric in metrics.items():
        _for_whole_split(metric).update(torch.from_numpy(predicted), torch.from_numpy(expected))
        scores[name] = float(metric.compute())
    # A rank correlation is undefined if either side is constant, and counts as 0.
    if "spearman" in scores and not math.isnan(scores["rmse"]) and not (np.ptp(expected) and np.ptp(predicted)):
        scores["spearman"] = 0.0
    return scores


def quietly(build: type[Metric]) -> Metric:
    """Builds a metric that warns of keeping all its inputs, which a split's records do anyway."""
    with warnings.catch_warnings(action="ignore"):
        return build()


def _for_whole_split(metric: Metric) -> Metric:
    """Resets a metric to score a whole split in fp64."""
    metric.validate_args = False  # type: ignore[assignment]
    metric.set_dtype(torch.float64).reset()
    return unsynchronised(metric)


def _dense(rows: list[np.ndarray], classes: int) -> Tensor:
    table = np.zeros((len(rows), classes), np.uint8)
    table[np.repeat(np.arange(len(rows)), list(map(len, rows))), np.concatenate(rows).astype(np.int64)] = 1
    return torch.from_numpy(table)
