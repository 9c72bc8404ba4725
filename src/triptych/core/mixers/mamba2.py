"""Mamba-2 (Dao and Gu, 2024): a state-space layer that is linear attention with one decay for each head.

    S ← exp(-rate · Δ) S + Δ B xᵀ,  output = Cᵀ S + D x

C is the query and B the key, and all heads share them.
"""

from collections.abc import Collection
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.cache import State, start_of
from triptych.core.config import CoreConfig, Kind
from triptych.core.convolution import ShortConvolution
from triptych.core.kernels.decoding import TokenDecoder
from triptych.core.mixer import Mixer, require_size
from triptych.core.mixers.gates import SelectiveDecay, gate_projection
from triptych.core.mixers.recurrence import Recurrence
from triptych.core.parts import Linear, RMSNorm, at_least_fp32
from triptych.core.positions import relative_positions
from triptych.core.visibility import Visibility


class RecurrenceWithSkip(Recurrence):
    """Adds Mamba-2's skip term D x inside the step, so that silencing a head removes its skip term too."""

    def __init__(self, core: CoreConfig) -> None:
        super().__init__(core)
        self.skip = nn.Parameter(torch.ones(core.heads))

    def skip_weights(self) -> Tensor:
        return self.skip


class Mamba2(Mixer):
    honours: ClassVar[Collection[str]] = {"rotary"}

    def __init__(
        self,
        core: CoreConfig,
        kind: Kind = "encoder",
        layer: int = 0,
        *,
        expand: int = 2,
        state_size: int | None = None,
        convolution: int = 4,
    ) -> None:
        super().__init__(core, kind, layer)
        state_size = core.head_width if state_size is None else state_size
        require_size("expand", expand)
        require_size("state_size", state_size, multiple=4 if core.positions == "rotary" else 1)
        self.heads, inner = core.heads, expand * core.heads * core.head_width
        self.widths = [inner, state_size, state_size]
        self.input = Linear(core.width, sum(self.widths), core.bias)
        self.convolution = ShortConvolution(sum(self.widths), convolution, kind, bias=True) if convolution else None
        self.time_step = gate_projection(core.width, core.heads)
        # Δ also scales what a token writes, so a head that was slow through a small Δ would hold next to nothing.
        self.decay = SelectiveDecay(core.heads, step=0.1)
        self.positions = relative_positions(core)
        self.step = RecurrenceWithSkip(core)
        self.swish = Linear(core.width, inner, core.bias)
        self.norm = RMSNorm(inner, 1e-5, gated="before")
        self.output = Linear(inner, core.width, core.bias)
        self._one_token = TokenDecoder(
            self, core, "mamba2", [sum(self.widths)], widths=(state_size, inner // core.heads)
        )

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        if self._one_token.takes(self, x, visibility, state):
            return self.output(self._one_token([self.input(x)], self.time_step(x), None, self.swish(x), state))
        projected = self.input(x)
        projected = self.convolution(projected, visibility, state, silu=True) if self.convolution else F.silu(projected)
        value, key, query = projected.split(self.widths, dim=-1)
        value = value.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        query, key = (self.positions.rotate(part[:, None], visibility, start_of(state)) for part in (query, key))
        log_decay, step = self.decay(self.time_step(x))
        # The values stay in fp32 up to the norm, since most of the skip term's gradient cancels there.
        value = at_least_fp32(value)
        output = self.step(query.expand(-1, self.heads, -1, -1), key * step, value, visibility, log_decay, None, state)
        return self.output(self.norm(output.transpose(1, 2).flatten(2), self.swish(x)).to(x.dtype))
