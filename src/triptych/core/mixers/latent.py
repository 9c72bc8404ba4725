"""Multi-head latent attention (DeepSeek-AI, 2024). Keys and values come from one small vector, and only it is cached.

A rotated key could not be rebuilt from that vector, so rotary positions get a few channels of their own, which all
heads share.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.cache import State, start_of
from triptych.core.config import CoreConfig, Kind
from triptych.core.mixer import Mixer, require_size
from triptych.core.parts import Linear, OutputGate, RMSNorm
from triptych.core.positions import relative_positions
from triptych.core.steps import run_step, softmax_step
from triptych.core.visibility import Visibility


class LatentAttention(Mixer):
    honours: ClassVar[Collection[str]] = {
        *("attention_dropout", "attention_sinks", "score_cap", "window", "rotary", "position_bias", "gated_output")
    }
    exports = True

    def __init__(
        self, core: CoreConfig, kind: Kind = "encoder", layer: int = 0, *, latent_width: int | None = None
    ) -> None:
        super().__init__(core, kind, layer)
        self.heads, self.head_width, self.window = core.heads, core.head_width, core.at_layer(layer).window
        inner = core.heads * core.head_width
        self.latent_width = min(4 * core.head_width, -(-inner // 2)) if latent_width is None else latent_width
        require_size("latent_width", self.latent_width)
        self.rotary_width = 4 * max(1, core.head_width // 8) if core.positions == "rotary" else 0
        self.query = Linear(core.width, core.heads * (core.head_width + self.rotary_width), core.bias)
        self.compress = Linear(core.width, self.latent_width + self.rotary_width, core.bias)
        self.norm = RMSNorm(self.latent_width)
        self.expand = Linear(self.latent_width, 2 * inner, bias=False)
        self.output = Linear(inner, core.width, core.bias)
        self.positions = relative_positions(core)
        self.step = softmax_step(core)
        self.gate = OutputGate(core) if core.gated_output else None

    def forward(self, x: Tensor, visibility: Visibility, *, state: State | None = None) -> Tensor:
        visibility = self.positions.describe(replace(visibility, window=self.window or visibility.window))  # type: ignore[arg-type]
        query = self.query(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        query, rotary_query = query[..., : self.head_width], query[..., self.head_width :]
        latent, rotary_key = self.compress(x)[:, None].tensor_split([self.latent_width], dim=-1)
        rotary_query, rotary_key = (
            self.positions.rotate(part, visibility, start_of(state)) for part in (rotary_query, rotary_key)
        )
        latent = self.norm(latent)
        cached = None if state is None else state.extend("latent", torch.cat([latent, rotary_key], dim=-1))
        if cached is not None and start_of(state):
            output = self._within_latent(query, rotary_query, cached, visibility)
        else:
            key, value = self.expand(latent[:, 0]).unflatten(-1, (self.heads, -1)).transpose(1, 2).chunk(2, dim=-1)
            key = torch.cat([key, rotary_key.expand(-1, self.heads, -1, -1)], dim=-1)
            value = F.pad(value, (0, self.rotary_width))  # Fused kernels want values as wide as the keys.
            output = run_step(self.step, torch.cat([query, rotary_query], dim=-1), key, value, visibility)
            output = output[..., : self.head_width]
        output = output.transpose(1, 2).flatten(2)
        return self.output(self.gate(output, x) if self.gate else output)

    def _within_latent(self, query: Tensor, rotary_query: Tensor, cached: Tensor, visibility: Visibility) -> Tensor:
        """Decoding moves each query into the latent space, and its result out of it, so no key is ever rebuilt."""
        to_key, to_value = self.expand.weight.unflatten(0, (self.heads, -1)).chunk(2, dim=1)
        query = torch.cat([query @ to_key, rotary_query], dim=-1)
        # The step divides by the root of its own width.
        query = query * (query.shape[-1] / (self.head_width + self.rotary_width)) ** 0.5
        cached = cached.expand(-1, self.heads, -1, -1)
        return run_step(self.step, query, cached, cached, visibility)[..., : self.latent_width] @ to_value.mT
