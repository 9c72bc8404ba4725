"""The deletion test: if a method finds what a prediction rests on, removing that should hurt more than chance does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych.errors import require
from triptych.inspection.attention import inspect_attention
from triptych.inspection.attribution import METHODS
from triptych.inspection.subjects import Subject, subject_of
from triptych.runs.classifier import Classifier
from triptych.scoring.bootstrap import FEWEST_EXAMPLES, mean_interval
from triptych.scoring.decisions import probabilities

SHARES = (0.1, 0.2, 0.3, 0.4, 0.5)
ORDERS = (*METHODS, "random")


@dataclass(frozen=True)
class Deletion:
    curves: dict[str, np.ndarray]
    """By order, (examples, 1 + shares): the predicted class's probability, at first and after removing each share."""

    def report(self) -> dict[str, dict[str, Any]]:
        """`fall` is the mean over the shares. Its difference from the random order's is paired by example."""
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


def deletion_test(model: Classifier, inputs: Iterable[Any], seed: int = 0) -> Deletion:
    """A token is taken out of its document, and a patch is filled with the colour that the model takes as zero."""
    require(isinstance(model, Classifier), "The deletion test is for document and image classifiers.")
    model.require_head()
    random = torch.Generator().manual_seed(seed)
    curves: dict[str, list[list[float]]] = {order: [] for order in ORDERS}
    for item in inputs:
        subject = subject_of(model, item)
        is_content = torch.tensor([not label.is_control for label in subject.axes["encoder"][1].items])
        shares = inspect_attention(model, item, layers=[]).attributions
        shares["random"] = torch.rand(len(is_content), generator=random)
        whole = _probabilities(model, subject, [torch.zeros(int(is_content.sum()), dtype=torch.bool)])[0]
        for order in ORDERS:
            ranks = shares[order][is_content].argsort(descending=True, stable=True).argsort()
            after = _probabilities(model, subject, [ranks < math.ceil(round(s * len(ranks), 6)) for s in SHARES])
            curves[order].append([float(whole.max()), *after[:, whole.argmax()].tolist()])
    require(curves["random"], "The deletion test needs at least one input.")
    return Deletion({order: np.array(rows) for order, rows in curves.items()})


@torch.no_grad()
def _probabilities(model: Classifier, subject: Subject, removals: list[Tensor]) -> Tensor:
    """(removals, classes). Each removal is True at the tokens or patches to go."""
    (given,), data = subject.inputs, model.description
    if subject.grid:
        patch = given.shape[-1] // subject.grid[1]
        gone = torch.stack(removals).view(-1, 1, *subject.grid).repeat_interleave(patch, 2).repeat_interleave(patch, 3)
        batch = given * ~gone.to(given.device)
    else:
        tokens = (given[0, 1:-1] if data.control.frame_documents else given[0]).cpu()
        batch = data.batch([tokens[~removal].tolist() for removal in removals]).to(given.device)
    return probabilities(model.network(batch).cpu() / model.temperature, data.classes.multilabel)
