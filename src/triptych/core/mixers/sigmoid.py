"""Sigmoid attention (Ramapuram et al., 2025). Keys do not compete:

    weight = sigmoid(q·k / √d - log n)

n is the number of keys that the query sees, so neither padding nor later tokens change a result.
"""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor, nn

from triptych.core.config import CoreConfig
from triptych.core.multihead import MultiHeadAttention
from triptych.core.steps import ExplicitAttention, hide


class SigmoidStep(ExplicitAttention):
    def weigh(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        scores = hide(scores, mask)
        seen = (scores != -torch.inf).sum(-1, keepdim=True).clamp(min=1)
        return (scores - seen.to(scores.dtype).log()).sigmoid()


class SigmoidAttention(MultiHeadAttention):
    honours: ClassVar[Collection[str]] = {*MultiHeadAttention.honours} - {"attention", "attention_sinks"}

    def build_step(self, config: CoreConfig) -> nn.Module:
        return SigmoidStep(config)
