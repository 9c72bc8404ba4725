"""Gated linear attention (Yang et al., 2024). Each token decides how fast each row of the memory fades:

S ← diag(a) S + k vᵀ,  a = sigmoid(x W₁ W₂ + b)^(1/16)
"""

from collections.abc import Collection
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.cache import State, start_of
from triptych.core.config import CoreConfig, Kind
from triptych.core.kernels.decoding import TokenDecoder
from triptych.core.kernels.pointwise import Pointwise
from triptych.core.mixers.gates import forget_bias, gate_projection
from triptych.core.mixers.recurrence import Recurrence
from triptych.core.multihead import MultiHeadMixer
from triptych.core.parts import Linear, RMSNorm, at_least_fp32
from triptych.core.visibility import Visibility

_GATE_RANK = 16
_TEMPERATURE = 16
"""The log gates are divided by this, which keeps the gates near 1."""
_log_gate = Pointwise(lambda logits: F.logsigmoid(logits) / _TEMPERATURE)


class GatedLinearAttention(MultiHeadMixer):
    honours: ClassVar[Collection[str]] = {"rotary", "key_value_heads", "qk_norm"}

    def __init__(self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__(core, kind, layer)
        inner = core.heads * core.head_width
        bias = forget_bias(core.heads, _TEMPERATURE).repeat_interleave(core.head_width)
        self.forget = nn.Sequential(gate_projection(core.width, _GATE_RANK), gate_projection(_GATE_RANK, inner, bias))
        self.norm = RMSNorm(core.head_width)
        self.swish = Linear(core.width, inner, core.bias)
        self._one_token = TokenDecoder(self, core, "gla", [inner] * 3)

    def build_step(self, config: CoreConfig) -> nn.Module:
        return Recurrence(config, fastest_decay=-4.0)

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        if self._one_token.takes(self, x, visibility, state):
            projections = [self.query(x), self.key(x), self.value(x)]
            return self.output(
                self._one_token(projections, self.forget(x), None, self.swish(x), state, 1 / _TEMPERATURE)
            )
        query = self.query_norm(self.split(self.query(x))) * self.head_width**-0.5
        key, value = self.repeat(self.key_norm(self.split(self.key(x)))), self.repeat(self.split(self.value(x)))
        query, key = (self.positions.rotate(part, visibility, start_of(state)) for part in (query, key))
        log_decay = _log_gate(at_least_fp32(self.forget(x)))
        output = self.step(query, key, value, visibility, self.split(log_decay), None, state)
        return self.merge(self.norm(output, self.split(self.swish(x))), x)
