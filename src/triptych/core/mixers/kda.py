"""Kimi Delta Attention (Kimi Team, 2025) is the gated delta rule with a decay for each row of the memory:

S ← (I - β k kᵀ) diag(a) S + β k vᵀ
"""

from collections.abc import Collection
from typing import ClassVar

from torch import Tensor, nn

from triptych.core.cache import State
from triptych.core.config import CoreConfig, Kind
from triptych.core.mixers.delta import DeltaNet
from triptych.core.mixers.gates import SelectiveDecay, gate_projection
from triptych.core.mixers.recurrence import Recurrence
from triptych.core.parts import Linear
from triptych.core.visibility import Visibility


class KimiDeltaAttention(DeltaNet):
    honours: ClassVar[Collection[str]] = {"rotary", "key_value_heads"}

    def __init__(
        self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0, *, max_beta: float = 1.0, convolution: int = 4
    ) -> None:
        super().__init__(core, kind, layer, max_beta=max_beta, convolution=convolution)
        rank, inner = core.head_width, core.heads * core.head_width
        self.time_step = nn.Sequential(gate_projection(core.width, rank), gate_projection(rank, inner))
        self.decay = SelectiveDecay(core.heads, channels=core.head_width)
        self.output_gate = nn.Sequential(Linear(core.width, rank, bias=False), Linear(rank, inner))

    def build_step(self, config: CoreConfig) -> nn.Module:
        return Recurrence(config, fastest_decay=-4.0)

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        log_decay, _ = self.decay(self.time_step(x))
        heads = self.recall(x, visibility, log_decay, state)
        return self.merge(heads * self.split(self.output_gate(x)).sigmoid(), x)
