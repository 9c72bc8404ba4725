"""Scores of a classifier. Logits, predictions and targets are all (examples, classes); the last two are boolean."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor
from torchmetrics.functional import classification as metrics

from triptych.scoring.decisions import decide

TOP_K = 5


def mean_loss(logits: Tensor, targets: Tensor, multilabel: bool) -> float:
    loss = F.binary_cross_entropy_with_logits if multilabel else F.cross_entropy
    return float(loss(logits, targets.float()))


def score_decisions(predicted: Tensor, targets: Tensor, multilabel: bool) -> dict[str, float]:
    """Accuracy (all of an example's labels right) and F1. Macro F1 averages the classes that occur or are predicted."""
    # The multi-label form serves one label too, and does not build a matrix of classes by classes.
    f1 = metrics.multilabel_f1_score(predicted, targets, targets.shape[1], average=None, validate_args=False)
    present = (predicted | targets).any(0)
    scores = {
        "accuracy": int((predicted == targets).all(1).sum()) / len(targets),
        "macro_f1": float(f1[present].sum() / present.sum().clamp(min=1)),
    }
    if multilabel:
        scores["micro_f1"] = float(metrics.binary_f1_score(predicted, targets, validate_args=False))
    return scores


def score_logits(logits: Tensor, targets: Tensor, multilabel: bool, *, top_k: bool = False) -> dict[str, float]:
    scores = score_decisions(decide(logits, multilabel), targets, multilabel)
    if top_k and not multilabel:
        best = logits.topk(min(TOP_K, logits.shape[1])).indices
        scores[f"top{TOP_K}_accuracy"] = int(targets.gather(1, best).sum()) / len(targets)
    return {**scores, "loss": mean_loss(logits, targets, multilabel)}


def fit_temperature(logits: Tensor, targets: Tensor, multilabel: bool) -> float:
    """The divisor of the logits that fits held-out data best (Guo et al., 2017). It changes no decision."""
    # As in Platt scaling, n examples never justify more certainty than about 1 - 1/n.
    doubt = 2 / (len(targets) + 2)
    soft = targets * (1 - doubt) + doubt / (2 if multilabel else targets.shape[1])
    fit = minimize_scalar(lambda log: mean_loss(logits / math.exp(log), soft, multilabel), bounds=(-3, 3))
    return math.exp(fit.x)


def confusion_matrix(
    predicted: Tensor, targets: Tensor, names: list[str], limit: int = 40
) -> tuple[np.ndarray, list[str]]:
    """Counts by true class (rows) and predicted class, with their names. Past `limit`, the rarest classes merge."""
    place = torch.arange(len(names))
    if len(names) > limit:
        kept = targets.sum(0).argsort(descending=True, stable=True)[: limit - 1].sort().values
        place = torch.full_like(place, limit - 1).index_put((kept,), torch.arange(limit - 1))
        names = [*(names[i] for i in kept), f"({len(names) - len(kept)} others)"]
    guess, truth = place[predicted.byte().argmax(1)], place[targets.byte().argmax(1)]
    return metrics.multiclass_confusion_matrix(guess, truth, len(names)).numpy(), names


def per_class(predicted: Tensor, targets: Tensor) -> list[dict[str, float]]:
    measures = {
        "precision": metrics.multilabel_precision,
        "recall": metrics.multilabel_recall,
        "f1": metrics.multilabel_f1_score,
    }
    columns = {name: f(predicted, targets, targets.shape[1], average=None).tolist() for name, f in measures.items()}
    columns["examples"] = targets.sum(0).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
