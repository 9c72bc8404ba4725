"""Adds trainable projections to attention, first for one head and then for several."""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from triptych.core.attention import attend
from triptych.core.cache import KeyValueCache, State, start_of
from triptych.core.config import CoreConfig, Kind
from triptych.core.mixer import Mixer
from triptych.core.parts import Linear, OutputGate, RMSNorm, own_random_stream
from triptych.core.positions import RelativePositions, relative_positions
from triptych.core.steps import checked_step_output, is_flex, own_step, softmax_step
from triptych.core.visibility import Visibility
from triptych.errors import require


class SelfAttention(nn.Module):
    """Computes one head of self-attention, with trainable query, key and value projections."""

    def __init__(self, input_width: int, output_width: int, *, bias: bool = False) -> None:
        super().__init__()
        self.query = nn.Linear(input_width, output_width, bias)
        self.key = nn.Linear(input_width, output_width, bias)
        self.value = nn.Linear(input_width, output_width, bias)

    def forward(self, x: Tensor, visibility: Visibility | None = None) -> Tensor:
        """Maps (batch, tokens, input width) to (batch, tokens, output width)."""
        x = x[:, None]
        output, _ = attend(self.query(x), self.key(x), self.value(x), visibility)
        return output[:, 0]


class MultiHeadMixer(Mixer):
    """Gives a mixer query, key and value projections for several heads, a `step` on those, and an output layer."""

    def __init__(self, config: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__(config, kind, layer)
        config = config.at_layer(layer)
        self.head_width, self.group = config.head_width, config.heads // (config.key_value_heads or config.heads)
        inner, bias = config.heads * config.head_width, config.bias or config.qkv_bias
        self.query = Linear(config.width, inner, bias)
        self.key = Linear(config.width, inner // self.group, bias)
        self.value = Linear(config.width, inner // self.group, bias)
        self.output = Linear(inner, config.width, config.bias)
        self.query_norm, self.key_norm = (
            RMSNorm(self.head_width) if config.qk_norm else nn.Identity() for _ in range(2)
        )
        # Two different sequences have no distance between them.
        self.positions = RelativePositions(config) if kind == "cross" else relative_positions(config)
        self.step = self.build_step(config)
        self.gate = OutputGate(config) if config.gated_output else None

    def build_step(self, config: CoreConfig) -> nn.Module:
        return softmax_step(config)

    def split(self, x: Tensor) -> Tensor:
        """Reshapes (batch, tokens, width) to (batch, heads, tokens, head width)."""
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def repeat(self, x: Tensor) -> Tensor:
        """Gives each key or value head to its group of query heads (Ainslie et al., 2023)."""
        return x if self.group == 1 else x.repeat_interleave(self.group, dim=1)

    def merge(self, heads: Tensor, x: Tensor) -> Tensor:
        """Joins the heads' outputs and applies the output layer. `x` is the mixer's input, which the gate reads."""
        output = heads.transpose(1, 2).flatten(2)
        return self.output(self.gate(output, x) if self.gate else output)


class MultiHeadAttention(MultiHeadMixer):
    """Computes self-attention, or cross-attention when given a memory. `Visibility` makes it causal."""

    honours: ClassVar[Collection[str]] = {
        *("attention", "attention_dropout", "attention_sinks", "score_cap", "window"),
        *("rotary", "position_bias", "key_value_heads", "qk_norm", "gated_output"),
    }
    exports = True

    def __init__(self, config: CoreConfig, kind: Kind = "encoder", layer: int = 0) -> None:
        super().__init__(config, kind, layer)
        self.window = None if kind == "cross" else cast("int | None", config.at_layer(layer).window)

    def build_step(self, config: CoreConfig) -> nn.Module:
        attention = config.attention
        self.has_own_step = attention.applies_to(self.kind, self.layer)
        if self.has_own_step and self.kind == "cross" and is_flex(attention.find()):
            require(attention.kinds is None, f"{attention.symbol} is for self-attention: leave cross out of its kinds.")
            self.has_own_step = False
        if not self.has_own_step:
            return softmax_step(config)
        with own_random_stream(f"{self.kind} {self.layer}"):
            return own_step(attention.find(), config, attention.args)

    def forward(
        self,
        x: Tensor,
        visibility: Visibility | None = None,
        memory: Tensor | None = None,
        cache: KeyValueCache | None = None,
        *,
        state: State | None = None,
    ) -> Tensor:
        """Maps (batch, tokens, width) to the same shape. Keys and values come from `memory`, or else from `x`."""
        state = cache.state(self) if cache and memory is None else state
        visibility = self.describe(x, visibility or Visibility(), state)
        shape, start = x.shape, cache.length if cache else start_of(state)
        asking = _as_autocast_would(x)
        if cache is None or memory is None:
            key, value = self._keys_and_values(asking if memory is None else memory, visibility, start)
            if state is not None:
                key, value = state.extend("key", key), state.extend("value", value)
        else:
            if self not in cache.memories:
                cache.memories[self] = self._keys_and_values(memory, visibility, start)
            key, value = cache.memories[self]
            # Rows that share a memory ask it together.
            x, asking = (part.reshape(len(key), -1, shape[-1]) for part in (x, asking))
        query = self.positions.rotate(self.query_norm(self.split(self.query(asking))), visibility, start)
        result = self.step(query, self.repeat(key), self.repeat(value), visibility)
        return self.merge(checked_step_output(self.step, result, query, key), x).view(shape)

    def describe(self, x: Tensor, visibility: Visibility, state: State | None) -> Visibility:
        """Adds this layer's window and biases to the visibility."""
        return self.positions.describe(replace(visibility, window=self.window or visibility.window))

    def _keys_and_values(self, source: Tensor, visibility: Visibility, start: int) -> tuple[Tensor, Tensor]:
        key = self.positions.rotate(self.key_norm(self.split(self.key(source))), visibility, start)
        return key, self.split(self.value(source))


def _as_autocast_would(x: Tensor) -> Tensor:
    """Makes once the copy in 16 bits that each projection would make for itself on a CPU."""
    is_cast = x.is_cpu and x.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    return x.to(torch.get_autocast_dtype("cpu")) if is_cast else x
