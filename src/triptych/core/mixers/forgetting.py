"""Forgetting attention (Lin et al., 2025). Each token has a forget gate f, and a weight shrinks by each gate that
lies between its key and its query:

    score(i, j) = qᵢ·kⱼ / √d + log fⱼ₊₁ + … + log fᵢ
"""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from triptych.core.cache import State
from triptych.core.config import CoreConfig, Kind
from triptych.core.mixers.gates import forget_bias, gate_projection
from triptych.core.multihead import MultiHeadAttention
from triptych.core.parts import at_least_fp32
from triptych.core.visibility import Visibility


class ForgettingAttention(MultiHeadAttention):
    adds_score_bias = True

    def __init__(self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__(core, kind, layer)
        self.forget = gate_projection(core.width, core.heads, forget_bias(core.heads))

    def describe(self, x: Tensor, visibility: Visibility, state: State | None) -> Visibility:
        log_gates = visibility.without_padding(F.logsigmoid(at_least_fp32(self.forget(x))))
        log_gates = (log_gates if state is None else state.extend("log_gates", log_gates)).mT
        return replace(super().describe(x, visibility, state), score_bias=GatesBetween(log_gates, visibility.causal))


class GatesBetween:
    """Sums the (batch, heads, tokens) log gates that lie between a key and a query."""

    def __init__(self, log_gates: Tensor, causal: bool) -> None:
        # After thousands of tokens, a running sum is too coarse for the gap between two neighbours.
        # So a second sum holds what the first has rounded away.
        self.coarse, self.causal = log_gates.detach().cumsum(-1), causal
        fine = (log_gates - (self.coarse - F.pad(self.coarse, (1, 0))[..., :-1])).cumsum(-1)
        # FlexAttention cannot differentiate a tensor that is indexed twice.
        self.fine_of_queries, self.fine_of_keys = fine.clone(), fine.clone()

    def __call__(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.at(slice(None), slice(None), queries[:, None], keys[None])

    def at(self, batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        between = self.coarse[batch, head, query] - self.coarse[batch, head, key]
        between = between + (self.fine_of_queries[batch, head, query] - self.fine_of_keys[batch, head, key])
        return between if self.causal else between * (query - key).sign()
