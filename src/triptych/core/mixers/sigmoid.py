"""Sigmoid attention (Ramapuram et al., 2025). Keys do not compete:

    weight = sigmoid(q·k / √d - log n)

n is the number of keys that the query sees, so neither padding nor later tokens change a result.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from triptych.core.config import CoreConfig
from triptych.core.multihead import MultiHeadAttention
from triptych.core.steps import ExplicitAttention, hide
from triptych.core.tiled import Weighting


class SigmoidStep(ExplicitAttention):
    def weighting(self, scale: float, dropout: float) -> Weighting:
        return replace(super().weighting(scale, dropout), is_sigmoid=True)

    def weigh(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        scores = hide(scores, mask)
        seen = (scores != -torch.inf).sum(-1, keepdim=True).clamp(min=1)
        return (scores - seen.to(scores.dtype).log()).sigmoid()


class SigmoidAttention(MultiHeadAttention):
    honours: ClassVar[Collection[str]] = {*MultiHeadAttention.honours} - {"attention", "attention_sinks"}

    def build_step(self, config: CoreConfig) -> nn.Module:
        return SigmoidStep(config)
