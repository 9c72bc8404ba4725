"""Scores of a classifier. Each batch is reduced to small records, so no array of examples by classes is ever held."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.optimize import minimize_scalar
from torch import Tensor
from torchmetrics import Metric

from triptych.evaluation.scorer import resampled_intervals
from triptych.tasks.classification.classes import Classes, decide, probabilities
from triptych.tasks.classification.metrics import score_classes

logger = logging.getLogger(__name__)

TOP_K = 5
_MOST_LOGITS_KEPT, _BINS = 1024, 256
_ROWS_AT_ONCE, _LOGITS_AT_ONCE = 128, 1 << 17
_MOST_GUESSES_RESAMPLED = 20_000_000
TOP_K_ACCURACY = f"top{TOP_K}_accuracy"


class Record(NamedTuple):
    """What scoring needs of one example."""

    expected: np.ndarray
    """This holds the numbers of the example's true classes."""
    guess: np.ndarray
    """This holds the numbers of the predicted classes or, where that is smaller, a bit for every class."""
    top: np.ndarray
    """This holds the numbers of the likeliest classes."""
    loss: float
    confidence: float
    """This is the calibrated probability of the surest wrong decision, or 0 if none is wrong."""
    expected_logit: float
    """This is the sum of the logits of the true classes."""
    logits: np.ndarray
    """The temperature is fitted on these: all logits or, with very many classes, the bin means of their histogram."""
    bin_sizes: np.ndarray | None

    @property
    def predicted(self) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self.guess).view(bool)) if self.guess.dtype == np.uint8 else self.guess


def has_top_k(classes: Classes) -> bool:
    """Among five classes or fewer, top-5 accuracy is always 1."""
    return not classes.multilabel and len(classes) > TOP_K


def record_batch(logits: Tensor, targets: Tensor, multilabel: bool, temperature: float = 1.0) -> list[Record]:
    """Reduces (examples, classes) logits and boolean targets to one record for each example."""
    # Large temporaries between the records would leave holes in the heap that are never filled.
    if len(logits) > (rows := max(1, _LOGITS_AT_ONCE // logits.shape[1])):
        parts = zip(logits.split(rows), targets.split(rows), strict=True)
        return [record for part in parts for record in record_batch(*part, multilabel, temperature)]
    predicted, wanted = decide(logits, multilabel), targets.float()
    losses = soft_loss(logits, wanted, multilabel, "none").view(len(logits), -1).mean(1)
    is_wrong = predicted != targets if multilabel else predicted & ~targets
    confidence = ((probabilities(logits / temperature, multilabel) - wanted).abs() * is_wrong).amax(1)
    top = logits.topk(min(TOP_K, logits.shape[1])).indices.int().numpy()
    numbers = (column.tolist() for column in (losses, confidence, (logits * wanted).sum(1)))
    kept = _histograms(logits) if logits.shape[1] > _MOST_LOGITS_KEPT else (logits.numpy(), [None] * len(logits))
    # An untrained model with several labels an example predicts half of all classes.
    forms = zip(class_numbers(predicted), predicted.numpy(), strict=True)
    guesses = (min(places, np.packbits(row), key=lambda form: form.nbytes) for places, row in forms)
    return list(map(Record, class_numbers(targets), guesses, top, *numbers, *kept))


def class_numbers(decisions: Tensor) -> list[np.ndarray]:
    """Lists the positions that are True in each row of (examples, classes) booleans."""
    return [np.flatnonzero(row).astype(np.int32) for row in decisions.numpy()]


def indicator(rows: Sequence[Sequence[int] | np.ndarray], classes: int) -> sparse.csr_array:
    """Builds a sparse (examples, classes) matrix with a 1 at each of a row's class numbers."""
    places, ends = np.concatenate(rows).astype(np.int32), np.cumsum([0, *map(len, rows)])
    return sparse.csr_array((np.ones(len(places), np.int8), places, ends), shape=(len(rows), classes))


class _Tally(NamedTuple):
    hits: Tensor
    """`hits`, `guessed` and `true` hold a count for each class."""
    guessed: Tensor
    true: Tensor
    is_right: np.ndarray
    """This says of each example whether its prediction is right."""


class Scores:
    """The metrics of a list of records and, on request, the details behind them."""

    def __init__(self, records: Sequence[Record], classes: Classes, metrics: Mapping[str, Metric]) -> None:
        self.records, self.classes, self._metrics = records, classes, metrics
        self._expected = [record.expected for record in records]
        self._truth = indicator(self._expected, len(classes))
        self._top = np.stack([record.top for record in records])

    @cached_property
    def metrics(self) -> dict[str, float]:
        predicted = (record.predicted for record in self.records)
        scores = score_classes(self._metrics, len(self.classes), self._expected, predicted, self._top)
        return scores | {"loss": float(np.mean([record.loss for record in self.records]))}

    def of_decisions(self, guesses: Iterable[np.ndarray]) -> dict[str, float]:
        """Scores other class numbers for the same examples, such as a baseline's."""
        return score_classes(self._metrics, len(self.classes), self._expected, guesses)

    def intervals(self, groups: np.ndarray | None = None) -> dict[str, list[float]]:
        if (guessed := int(self._tally.guessed.sum())) > _MOST_GUESSES_RESAMPLED:
            logger.warning(f"No intervals are given: the model predicts {guessed:,} labels, too many to resample.")
            return {}
        intervals = resampled_intervals(len(self.records), self.resampler(), groups)
        return {name: intervals[name] for name in self._metrics}

    def resampler(self) -> Callable[[np.ndarray], dict[str, float]]:
        # torchmetrics would take minutes for a thousand resamples.
        # A resample is a weight for each example, so it costs one sparse product, however many classes there are.
        guess = indicator([record.predicted for record in self.records], len(self.classes))
        twice_hits, both = 2 * guess.multiply(self._truth).T, (guess + self._truth).T
        is_right, count = self._tally.is_right, len(self.records)
        losses = np.array([record.loss for record in self.records])
        in_top_k = np.array([np.isin(record.top, record.expected).any() for record in self.records])

        def measure(rows: np.ndarray) -> dict[str, float]:
            weights = np.bincount(rows, minlength=count)
            hits, total = twice_hits @ weights, both @ weights
            return {
                "accuracy": is_right[rows].mean(),
                TOP_K_ACCURACY: in_top_k[rows].mean(),
                "macro_f1": (hits / total.clip(1)).sum() / max(1, np.count_nonzero(total)),
                "micro_f1": hits.sum() / max(1, total.sum()),
                "loss": losses[rows].mean(),
            }

        return measure

    def per_class(self) -> list[dict[str, Any]]:
        hits, guessed, true, _ = self._tally
        columns = {
            "label": self.classes.labels,
            "precision": _ratio(hits, guessed).tolist(),
            "recall": _ratio(hits, true).tolist(),
            "f1": _ratio(2 * hits, guessed + true).tolist(),
            "examples": true.tolist(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def confusion(self, limit: int = 40) -> tuple[np.ndarray, list[str]] | None:
        """Counts examples by true class (rows) and predicted class. Past `limit` classes, the rarest are merged."""
        if self.classes.multilabel:
            return None
        names, place = self.classes.keys, np.arange(len(self.classes))
        if len(names) > limit:
            kept = np.sort(np.argsort(-self._truth.sum(0), kind="stable")[: limit - 1])
            place[:], place[kept] = limit - 1, np.arange(limit - 1)
            names = [*(names[i] for i in kept), f"({len(names) - len(kept)} others)"]
        cells = place[self._truth.indices] * len(names) + place[[record.predicted[0] for record in self.records]]
        return np.bincount(cells, minlength=len(names) ** 2).reshape(len(names), -1), names

    def mistakes(self, count: int) -> dict[int, dict[str, Any]]:
        """Lists the most confident mistakes first, by their position among the records."""
        ranked = sorted(enumerate(self.records), key=lambda pair: -pair[1].confidence)[:count]
        return {
            row: {
                "expected": [self.classes.labels[i] for i in record.expected],
                "predicted": [self.classes.labels[i] for i in record.predicted],
                "probability": record.confidence,
            }
            for row, record in ranked
            if record.confidence > 0
        }

    def temperature(self) -> float:
        """Fits the divisor of the logits to held-out data (Guo et al., 2017). It changes no decision."""
        records, multilabel = self.records, self.classes.multilabel
        # As in Platt scaling, n examples never justify more certainty than about 1 - 1/n.
        doubt = 2 / (len(records) + 2)
        spread = doubt / (2 if multilabel else len(self.classes))
        logits = torch.from_numpy(np.stack([record.logits for record in records]))
        if bins := [record.bin_sizes for record in records if record.bin_sizes is not None]:
            sizes = torch.from_numpy(np.stack(bins))
            # Both losses are a normaliser, which the histogram gives, less a term that is linear in the logits.
            linear = (1 - doubt) * sum(r.expected_logit for r in records) + spread * float((logits * sizes).sum())

            def loss(divisor: float) -> float:
                scaled = logits / divisor
                normaliser = (F.softplus(scaled) * sizes).sum(1) if multilabel else (scaled + sizes.log()).logsumexp(1)
                return float(normaliser.double().sum()) - linear / divisor
        else:
            soft = torch.from_numpy(self._truth.astype(bool).toarray()) * (1 - doubt) + spread

            def loss(divisor: float) -> float:
                return float(soft_loss(logits / divisor, soft, multilabel, "mean"))

        return best_temperature(loss)

    @cached_property
    def _tally(self) -> _Tally:
        guesses = (record.predicted for record in self.records)
        (hits, guessed), is_right, remaining = np.zeros((2, len(self.classes)), np.int64), [], iter(guesses)
        for start in range(0, len(self.records), _ROWS_AT_ONCE):
            guess = indicator(list(itertools.islice(remaining, _ROWS_AT_ONCE)), len(self.classes))
            truth = self._truth[start : start + _ROWS_AT_ONCE]
            right = guess.multiply(truth)
            hits += right.sum(0)
            guessed += guess.sum(0)
            is_right.append(2 * np.diff(right.indptr) == np.diff(guess.indptr) + np.diff(truth.indptr))
        return _Tally(
            torch.tensor(hits), torch.tensor(guessed), torch.tensor(self._truth.sum(0)), np.concatenate(is_right)
        )


def best_temperature(loss: Callable[[float], float]) -> float:
    return math.exp(minimize_scalar(lambda log: loss(math.exp(log)), bounds=(-3, 3)).x)


def soft_loss(logits: Tensor, targets: Tensor, multilabel: bool, reduction: str) -> Tensor:
    loss: Any = F.binary_cross_entropy_with_logits if multilabel else F.cross_entropy
    return loss(logits, targets, reduction=reduction)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return part / whole.clamp(min=1)


def _histograms(logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Sorts each row's logits into bins of equal width, and returns the bins' means and sizes."""
    low, high = logits.amin(1, keepdim=True), logits.amax(1, keepdim=True)
    bins = (logits - low).mul_(_BINS / (high - low)).nan_to_num_(0).clamp_(0, _BINS - 1).long()
    empty = logits.new_zeros(len(logits), _BINS)
    sizes = empty.scatter_add(1, bins, logits.new_ones(()).expand_as(logits))
    return (empty.scatter_add(1, bins, logits) / sizes.clamp(min=1)).numpy(), sizes.numpy()
