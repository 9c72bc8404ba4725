from typing import Any

from torch import Tensor, nn

from triptych.core.cache import KeyValueCache
from triptych.core.config import CoreConfig, Kind
from triptych.core.dropout import Dropout
from triptych.core.multihead import MultiHeadAttention
from triptych.core.parts import FeedForward, LayerScale, StochasticDepth, build_norm
from triptych.core.visibility import Visibility


class Residual(nn.Module):
    """A sublayer with its skip connection, its norm, and what is done to its output."""

    def __init__(self, config: CoreConfig, sublayer: nn.Module, layer: int) -> None:
        super().__init__()
        self.pre_norm = config.norm_placement == "pre"
        self.norm = build_norm(config)
        self.sublayer = sublayer
        self.after = nn.Sequential(
            Dropout(config.dropout),
            nn.Identity() if config.layer_scale is None else LayerScale(config.width, config.layer_scale),
            StochasticDepth(config.stochastic_depth * (layer + 1) / config.layers),
        )

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        if self.pre_norm:
            return x + self.after(self.sublayer(self.norm(x), *context))
        return self.norm(x + self.after(self.sublayer(x, *context)))


class Block(nn.Module):
    """Self-attention, cross-attention if asked for, and a feed-forward layer. `layer` is its number in its stack."""

    def __init__(self, config: CoreConfig, layer: int = 0, *, decoder: bool = False, cross: bool = False) -> None:
        super().__init__()
        kind: Kind = "decoder" if decoder or cross else "encoder"
        self.self_attention = Residual(config, MultiHeadAttention(config, kind, layer), layer)
        self.cross_attention = Residual(config, MultiHeadAttention(config, "cross", layer), layer) if cross else None
        self.feedforward = Residual(config, FeedForward(config), layer)

    def forward(
        self,
        x: Tensor,
        visibility: Visibility | None = None,
        memory: Tensor | None = None,
        memory_visibility: Visibility | None = None,
        cache: KeyValueCache | None = None,
        outputs: int | None = None,
    ) -> Tensor:
        x = self.self_attention(x, visibility, None, cache)
        if self.cross_attention is not None:
            x = self.cross_attention(x, memory_visibility, memory, cache)
        return self.feedforward(x if outputs is None else x[:, :outputs])
