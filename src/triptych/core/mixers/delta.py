"""DeltaNet (Yang et al., 2024) and Gated DeltaNet (Yang et al., 2025). A token replaces what its key now recalls:

    S ← a (I - β k kᵀ) S + β k vᵀ,  with |k| = 1, and a = 1 unless gated

With β up to 2, a token can also reflect the memory, as tracking parity needs (Grazzi et al., 2025).
"""

from collections.abc import Collection
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.cache import State, start_of
from triptych.core.config import CoreConfig, Kind
from triptych.core.convolution import ShortConvolution
from triptych.core.kernels.decoding import TokenDecoder
from triptych.core.kernels.norm import Form, normalise
from triptych.core.mixers.gates import SelectiveDecay, gate_projection
from triptych.core.mixers.recurrence import Recurrence
from triptych.core.multihead import MultiHeadMixer
from triptych.core.parts import Linear, RMSNorm, at_least_fp32
from triptych.core.visibility import Visibility
from triptych.errors import require


class DeltaNet(MultiHeadMixer):
    honours: ClassVar[Collection[str]] = {"rotary", "key_value_heads", "gated_output"}

    def __init__(
        self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0, *, max_beta: float = 1.0, convolution: int = 4
    ) -> None:
        super().__init__(core, kind, layer)
        is_stable = isinstance(max_beta, int | float) and 0 < max_beta <= 2
        require(is_stable, f"model.core.mixer_args.max_beta must be above 0 and at most 2, not {max_beta}.")
        self.max_beta = max_beta
        self.widths = [part.out_features for part in (self.query, self.key, self.value)]
        self.convolution = ShortConvolution(sum(self.widths), convolution, kind) if convolution else None
        self.beta = gate_projection(core.width, core.heads, core.bias)
        self.norm = RMSNorm(core.head_width)

    def build_step(self, config: CoreConfig) -> nn.Module:
        return Recurrence(config)

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        return self.merge(self.recall(x, visibility, None, state), x)

    def recall(
        self,
        x: Tensor,
        visibility: Visibility,
        log_decay: Tensor | None,
        state: State | None,
        gate: Tensor | None = None,
    ) -> Tensor:
        query, key, value = self.projected_heads([self.query, self.key, self.value], x, visibility, state)
        query = self.rotated_to_length(query, self.head_width**-0.5, visibility, state)
        key = self.rotated_to_length(key, 1.0, visibility, state)
        beta = self.max_beta * at_least_fp32(self.beta(x)).sigmoid().mT[..., None]
        return self.norm(
            self.step(query, self.repeat(key), self.repeat(value), visibility, log_decay, beta, state), gate
        )

    def projected_heads(
        self, layers: list[nn.Module], x: Tensor, visibility: Visibility, state: State | None
    ) -> list[Tensor]:
        """Applies each layer, then the convolution and SiLU, and splits the results into heads."""
        parts = [layer(x) for layer in layers]
        parts = self.convolution(parts, visibility, state, silu=True) if self.convolution else list(map(F.silu, parts))
        return list(map(self.split, parts))

    def rotated_to_length(self, x: Tensor, length: float, visibility: Visibility, state: State | None) -> Tensor:
        """Rotates queries or keys, and gives them `length` in fp32, since a key above length 1 makes S grow."""
        x, width = self.positions.rotate(x, visibility, start_of(state)), x.shape[-1]
        return normalise(at_least_fp32(x), None, None, None, Form(1e-6 / width, scale=length * width**-0.5))


class GatedDeltaNet(DeltaNet):
    honours: ClassVar[Collection[str]] = {"rotary", "key_value_heads"}

    def __init__(
        self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0, *, max_beta: float = 1.0, convolution: int = 4
    ) -> None:
        super().__init__(core, kind, layer, max_beta=max_beta, convolution=convolution)
        self.time_step = gate_projection(core.width, core.heads)
        self.decay = SelectiveDecay(core.heads)
        self.swish = Linear(core.width, core.heads * core.head_width, core.bias)
        self._one_token = TokenDecoder(self, core, "delta", self.widths)

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        if self._one_token.takes(self, x, visibility, state):
            projections = [self.query(x), self.key(x), self.value(x)]
            return self.output(
                self._one_token(projections, self.time_step(x), self.beta(x), self.swish(x), state, self.max_beta)
            )
        log_decay, _ = self.decay(self.time_step(x))
        return self.merge(self.recall(x, visibility, log_decay, state, self.split(self.swish(x))), x)
