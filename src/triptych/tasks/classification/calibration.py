"""Calibrates a classifier whose labels are another model's answers."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from triptych.tasks.classification.labeller import Labeller
from triptych.tasks.classification.scores import best_temperature, soft_loss
from triptych.training.scoring import Scoring

_MOST_EXAMPLES, _MOST_LOGITS = 500, 1 << 23


class ClassifierScoring(Scoring):
    """A labeller's answers look certain, so the temperature is fitted to its calibrated probabilities instead."""

    _wanted: tuple[list[int], Tensor] | None = None
    """This holds some validation rows, and the labeller's probabilities for them."""

    def fit_temperature(self, records: list[Any], rows: list[int], data: Any) -> float:
        name, classes = getattr(getattr(data, "options", None), "labelled_by", None), self.module.description.classes
        if not name or classes.scale:
            return super().fit_temperature(records, rows, data)
        rows = rows[:: math.ceil(len(rows) / max(1, min(_MOST_EXAMPLES, _MOST_LOGITS // len(classes))))]
        inputs = [example.input for example in data.evaluation_examples(np.array(rows))]
        if self._wanted is None or self._wanted[0] != rows:
            self._wanted = rows, Labeller(name, self.module.spec.name).probabilities(inputs, classes)
        predictor, wanted = self.scorer.predictor, self._wanted[1]
        logits = predictor.logits(predictor.encode(inputs)).float()
        return best_temperature(lambda divisor: float(soft_loss(logits / divisor, wanted, classes.multilabel, "mean")))
