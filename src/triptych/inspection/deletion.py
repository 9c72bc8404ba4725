"""Runs the deletion test: removing the tokens that a method ranks first should hurt more than removing random ones."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from triptych.errors import InputError, require
from triptych.evaluation.scorer import FEWEST_EXAMPLES, mean_interval
from triptych.inspection.attention import METHODS, inspect_attention
from triptych.models.predictor import Predictor

SHARES = (0.1, 0.2, 0.3, 0.4, 0.5)
ORDERS = (*METHODS, "random")


@dataclass(frozen=True)
class Deletion:
    curves: dict[str, np.ndarray]
    """Maps each order to the predicted class's probability, (examples, 1 + shares): intact, and after each removal."""

    def report(self) -> dict[str, dict[str, Any]]:
        """Compares each order with the random one, paired by example. `fall` is the mean drop in probability."""
        falls = {order: curve[:, 0] - curve[:, 1:].mean(1) for order, curve in self.curves.items()}
        report = {}
        for order, fall in falls.items():
            report[order] = {"probabilities": self.curves[order].mean(0).tolist(), "fall": float(fall.mean())}
            if order != "random":
                low, high = mean_interval(gain := fall - falls["random"])
                verdict = "beats random" if low > 0 else "worse than random" if high < 0 else "within noise"
                verdict = verdict if len(gain) >= FEWEST_EXAMPLES else "too few examples to tell"
                report[order] |= {"beyond_random": float(gain.mean()), "interval": [low, high], "verdict": verdict}
        return report


def deletion_test(model: Predictor, inputs: Iterable[Any], seed: int = 0) -> Deletion:
    """Removes each input's most relevant tokens. A patch is removed by filling it with the model's zero colour."""
    random = torch.Generator().manual_seed(seed)
    curves: dict[str, list[list[float]]] = {order: [] for order in ORDERS}
    for item in inputs:
        subject = model.subject(item)
        if subject.without is None:
            raise InputError("The deletion test is for classifiers, such as those of documents and images.")
        is_content = torch.tensor([not label.is_control for label in subject.axes["encoder"][1].items])
        intact = subject.without([torch.zeros(int(is_content.sum()), dtype=torch.bool)])[0]
        shares = inspect_attention(model, subject, layers=[]).attributions
        shares["random"] = torch.rand(len(is_content), generator=random)
        for order in ORDERS:
            ranks = shares[order][is_content].argsort(descending=True, stable=True).argsort()
            after = subject.without([ranks < math.ceil(round(s * len(ranks), 6)) for s in SHARES])
            curves[order].append([float(intact.max()), *after[:, intact.argmax()].tolist()])
    require(curves["random"], "The deletion test needs at least one input.")
    return Deletion({order: np.array(rows) for order, rows in curves.items()})
