"""This mixer is the control: each token keeps its own value. Its score shows what a model can do without attention."""

from collections.abc import Collection
from typing import ClassVar

from torch import Tensor, nn

from triptych.core.cache import State
from triptych.core.config import CoreConfig, Kind
from triptych.core.mixer import Mixer
from triptych.core.multihead import MultiHeadAttention
from triptych.core.parts import Linear, OutputGate
from triptych.core.visibility import Visibility


class OwnValue(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
        return value


class NoMixing(Mixer):
    # The control must stand in for softmax under any settings. Most have no effect when a token sees only itself.
    honours: ClassVar[Collection[str]] = {*MultiHeadAttention.honours} - {"attention"}
    exports = True

    def __init__(self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__(core, kind, layer)
        self.heads, inner = core.heads, core.heads * core.head_width
        self.value = Linear(core.width, inner, core.bias or core.qkv_bias)
        self.output = Linear(inner, core.width, core.bias)
        self.step = OwnValue()
        self.gate = OutputGate(core) if core.gated_output else None

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        value = self.value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        output = self.step(value, value, value, visibility).transpose(1, 2).flatten(2)
        return self.output(self.gate(output, x) if self.gate else output)
