"""Forgetting attention (Lin et al., 2025). Each token has a forget gate f, and a weight shrinks by each gate that
lies between its key and its query:

    score(i, j) = qᵢ·kⱼ / √d + log fⱼ₊₁ + … + log fᵢ
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from triptych.core.cache import State
from triptych.core.config import CoreConfig, Kind
from triptych.core.multihead import MultiHeadAttention
from triptych.core.parts import Linear, at_least_fp32
from triptych.core.visibility import Visibility


class ForgettingAttention(MultiHeadAttention):
    adds_score_bias = True

    def __init__(self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__(core, kind, layer)
        self.forget = Linear(core.width, core.heads)

    def describe(self, x: Tensor, visibility: Visibility, state: State | None) -> Visibility:
        log_gates = visibility.without_padding(F.logsigmoid(at_least_fp32(self.forget(x))))
        log_gates = (log_gates if state is None else state.extend("log_gates", log_gates)).mT
        # After thousands of tokens, a running sum is too coarse for the gap between two neighbours.
        # So a second sum holds what the first has rounded away.
        coarse = log_gates.detach().cumsum(-1)
        fine = (log_gates - (coarse - F.pad(coarse, (1, 0))[..., :-1])).cumsum(-1)

        def bias(queries: Tensor, keys: Tensor) -> Tensor:
            between = coarse[..., queries, None] - coarse[..., None, keys]
            between = between + (fine[..., queries, None] - fine[..., None, keys])
            return between if visibility.causal else between * (queries[:, None] - keys).sign()

        return replace(super().describe(x, visibility, state), score_bias=bias)
