"""A linear probe: logistic or ridge regression on a frozen model's features, with a cross-validated penalty."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.data.module import DataModule
from triptych.data.reader import Example
from triptych.data.splits import draw
from triptych.errors import require
from triptych.tasks.classification.classes import decide
from triptych.tasks.classification.predictor import Classifier

STRENGTHS = (1.0, 10.0, 100.0)
"""These are values of scikit-learn's C, for centred features of length 1."""
_FOLDS, _ITERATIONS = 5, 60
_MOST_EXAMPLES, _FEWEST_IN_A_CLASS = 5000, 10
_LOGITS_FOR_ALL_FOLDS, _MOST_LOGITS = 300_000, 20_000_000
_EXAMPLES_AT_ONCE = 512
_GAINS = [2 ** (step / 4) for step in range(-12, 17)]
_SOFT_LOSS = 0.3
"""A soft probe's loss on its training examples is at least this share of that of guessing."""
_HIDDEN_DEVIATION = 0.25


class Probe(NamedTuple):
    weight: Tensor
    bias: Tensor
    strength: float
    accuracy: float
    """It is measured on the held-out folds."""


def probe_rows(data: DataModule[Any, Any]) -> np.ndarray:
    """Draws the training rows that a probe is fitted on: all of them, or a sample if there are many."""
    rows, classes = data.corpus.splits["train"], len(data.description.classes)
    count = min(len(rows), max(_MOST_EXAMPLES, _FEWEST_IN_A_CLASS * classes))
    require(count * classes <= _MOST_LOGITS, f"a probe for {classes:,} classes would take too much time and memory.")
    return rows[draw(map(str, data.corpus.stream("target", rows)), count, seed=0)]


def features_of(predictor: Classifier[Any, Any], examples: Iterable[Example]) -> Tensor:
    """Computes the examples' (examples, width) features, and returns them on the CPU."""
    remaining, parts = iter(examples), []
    while chunk := [example.input for example in itertools.islice(remaining, _EXAMPLES_AT_ONCE)]:
        parts.append(predictor.features(predictor.encode(chunk)).cpu())
    return torch.cat(parts)


def fit_probe(
    features: Tensor, targets: Tensor, multilabel: bool, class_weights: Tensor | None = None, *, soft: bool = False
) -> Probe:
    """Fits logistic regression to (examples, width) features and (examples, classes) booleans.

    Its logits are calibrated on the held-out folds. `soft` ones are smaller, with the same decisions: a head that is
    sure of every training example would leave fine-tuning nothing to learn from.
    """
    centre = features.mean(0)
    length = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-12)
    x, y = (features - centre) / length, targets.float()

    def loss(logits: Tensor, wanted: Tensor) -> Tensor:
        if multilabel:
            return F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum", pos_weight=class_weights)
        return F.cross_entropy(logits, wanted, class_weights, reduction="sum")

    def solutions(rows: Tensor, strengths: Iterable[float]) -> Iterable[Tensor]:
        """Yields the weights at each strength, with the bias as last column. Each fit starts from the last."""
        inputs, wanted = F.pad(x[rows], (0, 1), value=1), y[rows]
        matrix = x.new_zeros(y.shape[1], inputs.shape[1], requires_grad=True)
        for strength in strengths:
            solver = torch.optim.LBFGS([matrix], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe")

            def objective(strength: float = strength) -> Tensor:
                matrix.grad = None
                value = (loss(inputs @ matrix.T, wanted) + matrix[:, :-1].square().sum() / (2 * strength)) / len(inputs)
                value.backward()
                return value

            solver.step(objective)
            yield matrix.detach().clone()

    # Dealing the examples out in the order of their classes gives every fold its share of each.
    fold = torch.empty(len(y), dtype=torch.long)
    fold[y.argmax(1).argsort(stable=True)] = torch.arange(len(y)) % _FOLDS
    held = fold < (_FOLDS if y.numel() <= _LOGITS_FOR_ALL_FOLDS else 1)
    logits, is_known = torch.zeros(len(STRENGTHS), *y.shape), held.clone()
    for own in (fold == number for number in fold[held].unique()):
        logits[:, own] = torch.stack([F.linear(x[own], m[:, :-1], m[:, -1]) for m in solutions(~own, STRENGTHS)])
        is_known[own] = ~targets[own][:, ~targets[~own].any(0)].any(1)  # The other folds may lack a class.
    # Each strength is judged at its best temperature, or the weakest penalty would win by confidence alone.
    doubt = 2 / (int(is_known.sum()) + 2)
    wanted = y[is_known] * (1 - doubt) + doubt / (2 if multilabel else y.shape[1])
    losses = torch.tensor([[loss(gain * own[is_known], wanted) for gain in _GAINS] for own in logits])
    best, gain = divmod(int(losses.argmin()), len(_GAINS))
    accuracy = float((decide(logits[best, held], multilabel) == targets[held]).all(1).double().mean())

    *_, matrix = solutions(fold >= 0, STRENGTHS[: best + 1])
    if soft:
        shares, fitted = y.mean(0).clamp(1e-6, 1 - 1e-6), F.linear(x, matrix[:, :-1], matrix[:, -1])
        least = _SOFT_LOSS * loss((shares.logit() if multilabel else shares.log()).expand_as(y), y)
        gain = max((place for place in range(gain + 1) if loss(_GAINS[place] * fitted, y) >= least), default=0)
    weight, bias = _GAINS[gain] * matrix[:, :-1] / length, _GAINS[gain] * matrix[:, -1]
    return Probe(weight, bias - weight @ centre, STRENGTHS[best], accuracy)


def fit_ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, float]:
    """Fits ridge regression to (examples, 1) numbers. Returns the weight, the bias and the leave-one-out RMSE."""
    from sklearn.linear_model import RidgeCV

    x = features.double()
    spread = float((x - x.mean(0)).square().sum(1).mean().clamp(min=1e-24))
    model = RidgeCV(alphas=spread * np.logspace(-3, 3, 13)).fit(x.numpy(), targets[:, 0].double().numpy())
    weight, bias = torch.tensor(model.coef_)[None].float(), torch.tensor([model.intercept_]).float()
    return weight, bias, float(-model.best_score_) ** 0.5


@torch.no_grad()
def pass_through(head: nn.Sequential, features: Tensor) -> Tensor:
    """Sets a head's hidden layer to hand on its input nearly unchanged, and gives what its last layer then reads."""
    names = [name for name, _ in head.named_children()]
    if "hidden" in names:
        hidden: Any = head.hidden
        x = head[: names.index("hidden")](features)
        gain = _HIDDEN_DEVIATION / (x - x.mean(0)).std().clamp(min=1e-6)
        # tanh is nearly linear around 0, and ReLU and GELU are so above 0.
        shift = 0 if isinstance(head.activation, nn.Tanh) else 2 * _HIDDEN_DEVIATION
        hidden.weight.copy_(gain * torch.eye(len(hidden.weight)))
        hidden.bias.copy_(shift - gain * x.mean(0))
    return head[:-1](features)
