"""Defines a transformer block, and a stack of blocks."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from triptych.core.cache import KeyValueCache
from triptych.core.config import CoreConfig, Kind
from triptych.core.convolution import ShortConvolution
from triptych.core.mixer import checked_mixer_output
from triptych.core.mixers import build_mixer
from triptych.core.multihead import MultiHeadAttention
from triptych.core.parts import Dropout, FeedForward, LayerScale, Linear, StochasticDepth, build_norm, own_random_stream
from triptych.core.visibility import Visibility


class Branch(nn.Module):
    """Computes what a sublayer adds to the residual stream.

    Its one norm acts either on the sublayer's input or on the residual sum, as `norm_placement` says.
    """

    def __init__(self, config: CoreConfig, sublayer: nn.Module, layer: int) -> None:
        super().__init__()
        self.is_pre_norm = config.norm_placement == "pre"
        self.norm = build_norm(config)
        self.sublayer = sublayer
        self.after = nn.Sequential(
            Dropout(config.dropout),
            nn.Identity() if config.layer_scale is None else LayerScale(config.width, config.layer_scale),
            StochasticDepth(config.stochastic_depth * (layer + 1) / config.layers),
        )

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        return self.after(self.sublayer(self.pre_norm(x), *context))

    def pre_norm(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.is_pre_norm else x

    def post_norm(self, x: Tensor) -> Tensor:
        return x if self.is_pre_norm else self.norm(x)


class MixerBranch(Branch):
    """Runs the block's mixer, after the short convolution if the config asks for one."""

    convolution: ShortConvolution | None

    def __init__(self, config: CoreConfig, kind: Kind, layer: int) -> None:
        super().__init__(config, build_mixer(config, kind, layer), layer)
        if layer == 0 and not config.first_norm:
            self.norm = nn.Identity()
        self.convolution = None
        if config.short_convolution:
            with own_random_stream(f"convolution {kind} {layer}"):
                self.convolution = ShortConvolution(config.width, config.short_convolution, kind)

    def forward(self, x: Tensor, visibility: Visibility, cache: KeyValueCache | None) -> Tensor:  # type: ignore[override]
        x = self.pre_norm(x)
        if visibility.documents is None:
            return self.after(self.mix(x, visibility, cache))
        alone = partial(self.mix, visibility=replace(visibility, documents=None), cache=None)
        return self.after(visibility.documents.apply(alone, x))

    def mix(self, x: Tensor, visibility: Visibility, cache: KeyValueCache | None) -> Tensor:
        if self.convolution:
            x = x + self.convolution(x, visibility, cache.state(self.convolution) if cache else None)
        mixed = self.sublayer(x, visibility, state=cache.state(self.sublayer) if cache else None)
        return checked_mixer_output(self.sublayer, mixed, x)


class Block(nn.Module):
    """Applies a mixer, cross-attention if asked for, and a feed-forward layer. `layer` is its index in the stack."""

    def __init__(self, config: CoreConfig, layer: int = 0, *, decoder: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.kind: Kind = "decoder" if decoder or cross else "encoder"
        self.self_attention = MixerBranch(config, self.kind, layer)
        self.cross_attention = Branch(config, MultiHeadAttention(config, "cross", layer), layer) if cross else None
        self.feedforward = Branch(config, build_feedforward(config, layer), layer)
        self.residual_mid = nn.Identity()
        """A hook on this module reads or replaces the residual stream between attention and the feed-forward layer."""

    def forward(
        self,
        x: Tensor,
        visibility: Visibility | None = None,
        memory: Tensor | None = None,
        memory_visibility: Visibility | None = None,
        cache: KeyValueCache | None = None,
        keep_first_tokens: int | None = None,
    ) -> Tensor:
        attention, cross_attention, feedforward = self.self_attention, self.cross_attention, self.feedforward
        x = attention.post_norm(x + attention(x, visibility or Visibility(), cache))
        if cross_attention is not None:
            x = cross_attention.post_norm(x + cross_attention(x, memory_visibility, memory, cache))
        x = self.residual_mid(x if keep_first_tokens is None else x[:, :keep_first_tokens])
        return feedforward.post_norm(x + feedforward(x))


class Stack(nn.Module):
    """Runs blocks in sequence, as an encoder, a `decoder` or a decoder with `cross`-attention.

    Attention is causal only if the `Visibility` of a call says so.
    """

    def __init__(self, config: CoreConfig, *, decoder: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.config, self.width = config, config.width
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, n, decoder=decoder, cross=cross) for n in range(config.layers))
        self.norm = build_norm(config) if config.norm_placement == "pre" else nn.Identity()
        initialise_linear_layers(self.blocks, config.layers)

    def forward(
        self,
        x: Tensor,
        visibility: Visibility | None = None,
        memory: Tensor | None = None,
        memory_visibility: Visibility | None = None,
        cache: KeyValueCache | None = None,
        *,
        keep_first_tokens: int | None = None,
    ) -> Tensor:
        """Maps (batch, tokens, width) to the same shape. With a cache, `x` holds only the new tokens.

        With `keep_first_tokens`, only that many tokens are returned, and the last feed-forward layer skips the rest.
        """
        x, new_tokens = self.dropout(x), x.shape[1]
        for number, block in enumerate(self.blocks, 1):
            is_last = number == len(self.blocks)
            x = block(x, visibility, memory, memory_visibility, cache, keep_first_tokens if is_last else None)
        if cache is not None:
            cache.length += new_tokens
        return self.norm(x)


def build_feedforward(config: CoreConfig, layer: int) -> nn.Module:
    if config.feedforward_layer.is_in(layer):
        return config.feedforward_layer.build(nn.Module, config)
    return FeedForward(config)


def initialise_linear_layers(part: nn.Module, layers: int) -> None:
    """Gives the built-in linear layers their starting weights. A user's class initialises the layers that it adds."""
    for name, module in part.named_modules():
        if isinstance(module, Linear) and not module.keeps_its_start and "step" not in name.split("."):
            # Layers that write to the residual stream start small, so that its size does not grow with depth.
            nn.init.xavier_uniform_(module.weight, (2 * layers) ** -0.5 if name.endswith("output") else 1.0)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
