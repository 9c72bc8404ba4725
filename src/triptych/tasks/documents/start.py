"""A document model's start from pretrained weights."""

from typing import Any

import torch
from torch import Tensor

from triptych.tasks.classification.start import ClassifierStart
from triptych.tasks.documents.model import SEGMENT


class DocumentStart(ClassifierStart):
    few_shot_preset = "finetune-documents.yaml"

    def adapt_weights(self, weights: dict[str, Tensor], origin: Any) -> str:
        fresh = self.module.network.state_dict()
        if SEGMENT in fresh:
            weights.setdefault(SEGMENT, torch.zeros(fresh[SEGMENT].shape))
        elif self.module.config.segments is None:
            weights.pop(SEGMENT, None)
        is_dropped = any(name.startswith("pool.") and name not in fresh for name in weights)
        return ", without its layers after the pooling" * is_dropped + super().adapt_weights(weights, origin)
