"""The classes of a model, and from its logits to its answers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from triptych.data.description import Description
from triptych.errors import require
from triptych.pretrained.published import Draft, Published

Label = str | bool | int | float
LAST_LAYER = ("head.output.weight", "head.output.bias")


def label_key(label: Label) -> str:
    """Gives the text that identifies a label, so that 7 in a spreadsheet and "7" in a CSV file are one class."""
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


@dataclass(frozen=True)
class Classes:
    labels: list[Label]
    """They are spelled as in the data, and ordered as the model's outputs. A model without a head has none."""
    counts: list[int]
    """This counts the training examples of each class."""
    examples: int
    """This counts all training examples."""
    multilabel: bool
    scale: tuple[float, float] | None = None
    """In regression, the target's mean and deviation standardise the output. The one label names the target."""
    decimal: str | None = None
    unit: str | None = None
    """In regression, the decimal mark and the unit that training's numbers had, so that new data is read alike."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def keys(self) -> list[str]:
        return list(map(label_key, self.labels))

    @cached_property
    def index(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def values(self, outputs: Tensor) -> Tensor:
        """Converts a regressor's outputs to the target's own units."""
        mean, deviation = self.scale or (0, 1)
        return outputs * deviation + mean

    def shown(self, value: float) -> str:
        """Formats a regressor's value with enough decimals to show a ten-thousandth of the deviation."""
        return f"{value:.{max(0, 4 - math.floor(math.log10((self.scale or (0, 1))[1])))}f}"

    @cached_property
    def balanced_weights(self) -> Tensor:
        """Gives weights whose mean over training is 1 or, with several labels, each class's negatives per positive."""
        counts, examples = torch.tensor(self.counts).clamp(min=1), self.examples
        return (examples - counts).clamp(min=1) / counts if self.multilabel else examples / (len(counts) * counts)

    def targets(self, keys: list[list[str]]) -> Tensor:
        """Gives (examples, classes) booleans that mark each example's labels, or a regressor's standardised targets."""
        if self.scale:
            return torch.tensor([[(float(key) - self.scale[0]) / self.scale[1]] for (key,) in keys])
        targets = torch.zeros(len(keys), len(self), dtype=torch.bool)
        rows = [row for row, labels in enumerate(keys) for _ in labels]
        targets[rows, [self.index[key] for labels in keys for key in labels]] = True
        return targets


def probabilities(logits: Tensor, multilabel: bool) -> Tensor:
    return logits.sigmoid() if multilabel else logits.softmax(-1)


def decide(logits: Tensor, multilabel: bool) -> Tensor:
    """Picks the likeliest class or, with several labels, every class that is likelier than not."""
    if multilabel:
        return logits > 0
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.argmax(1, keepdim=True), True)


def head_rows(old: Classes, new: Classes) -> list[int]:
    """Finds each new class's row in the old head. It finds none if the names differ by more than order and case."""
    for spelling in (str, str.casefold):
        rows = {spelling(key): row for row, key in enumerate(old.keys)}
        is_alike = (old.multilabel, len(old), not old.scale) == (new.multilabel, len(new), not new.scale)
        if is_alike and sorted(rows) == sorted(map(spelling, new.keys)):
            return [rows[spelling(key)] for key in new.keys]
    return []


def published_classes(model: Published) -> Classes:
    if not model.is_classifier:
        return Classes([], [], 0, multilabel=False)
    names = model.config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(model.config.get("num_labels", 2))}
    problem = model.config.get("problem_type") or ("regression" if len(names) == 1 else "")
    labels = [names[str(i)] for i in range(len(names))]
    if problem == "regression":
        require(len(names) == 1, f"{model.name} is a regression of {len(names)} numbers, and Triptych predicts one.")
        return Classes(labels, [0], 0, multilabel=False, scale=(0.0, 1.0))
    return Classes(labels, [0] * len(labels), 0, multilabel=problem == "multi_label_classification")


def publish_classes(draft: Draft) -> dict[str, Any]:
    """Gives the classes' options for config.json, and folds the calibrating temperature into the last layer."""
    classes = draft.description.classes
    require(classes, "This model has no classification head to export: train one, with --model.pretrained.")
    draft.weights |= {name: draft.weights[name] / draft.temperature for name in LAST_LAYER}
    kind = f"{'multi' if classes.multilabel else 'single'}_label_classification"
    if classes.scale:
        rescale(draft.weights, classes.scale, (0, 1))
    return {
        "id2label": dict(enumerate(classes.keys)),
        "label2id": classes.index,
        "problem_type": "regression" if classes.scale else kind,
    }


def rescale(weights: dict[str, Tensor], old: tuple[float, float], new: tuple[float, float]) -> None:
    """Changes a regressor's last layer so that it gives the same values under another mean and deviation."""
    matrix, bias = LAST_LAYER
    weights[matrix] = weights[matrix] * (old[1] / new[1])
    weights[bias] = ((weights[bias].double() * old[1] + old[0] - new[0]) / new[1]).float()


@dataclass(frozen=True, kw_only=True)
class ClassifierDescription(Description):
    classes: Classes
