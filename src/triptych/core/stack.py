"""A block, and blocks in sequence."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from triptych.core.cache import KeyValueCache
from triptych.core.config import CoreConfig, Kind, LayerPlugin
from triptych.core.convolution import ShortConvolution
from triptych.core.mixer import Mixer, run_mixer
from triptych.core.mixers import build_mixer
from triptych.core.multihead import MultiHeadAttention
from triptych.core.parts import Dropout, FeedForward, LayerScale, Linear, StochasticDepth, build_norm, own_random_stream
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
            return x + self.after(self.branch(self.norm(x), *context))
        return self.norm(x + self.after(self.branch(x, *context)))

    def branch(self, x: Tensor, *context: Any) -> Tensor:
        return self.sublayer(x, *context)


class MixingResidual(Residual):
    """Around a mixer, with the short convolution before it, if there is one."""

    convolution: ShortConvolution | None

    def __init__(self, config: CoreConfig, mixer: Mixer) -> None:
        super().__init__(config, mixer, mixer.layer)
        if mixer.layer == 0 and not config.first_norm:
            self.norm = nn.Identity()
        self.convolution = None
        if config.short_convolution:
            with own_random_stream(f"convolution {mixer.kind} {mixer.layer}"):
                self.convolution = ShortConvolution(config.width, config.short_convolution, mixer.kind)

    def branch(self, x: Tensor, *context: Any) -> Tensor:
        visibility, cache = context
        if self.convolution:
            x = x + self.convolution(x, visibility, cache.state(self.convolution) if cache else None)
        return run_mixer(self.sublayer, x, visibility, cache.state(self.sublayer) if cache else None)


class Block(nn.Module):
    """A mixer, cross-attention if asked for, and a feed-forward layer. `layer` is its number in its stack."""

    def __init__(self, config: CoreConfig, layer: int = 0, *, decoder: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.kind: Kind = "decoder" if decoder or cross else "encoder"
        self.self_attention = MixingResidual(config, MultiHeadAttention(config, self.kind, layer))
        self.cross_attention = Residual(config, MultiHeadAttention(config, "cross", layer), layer) if cross else None
        self.feedforward = Residual(config, FeedForward(config), layer)
        self.replace_layers(config, layer)

    def replace_layers(self, config: CoreConfig, layer: int) -> None:
        """With the config's own mixer and feed-forward layer. They leave the start of every other weight as it is."""
        if config.mixer != "softmax" or config.mixer_args:
            with own_random_stream(f"mixer {self.kind} {layer}"):
                mixer = build_mixer(config, self.kind, layer)
                _initialise(mixer, config.layers)
            _share_start(self.self_attention.sublayer, mixer)
            self.self_attention.sublayer = mixer
        if config.feedforward_layer.is_in(layer):
            with own_random_stream(f"feed-forward {self.kind} {layer}"):
                self.feedforward.sublayer = config.feedforward_layer.build(nn.Module, config)
                _initialise(self.feedforward, config.layers)

    def forward(
        self,
        x: Tensor,
        visibility: Visibility | None = None,
        memory: Tensor | None = None,
        memory_visibility: Visibility | None = None,
        cache: KeyValueCache | None = None,
        outputs: int | None = None,
    ) -> Tensor:
        x = self.self_attention(x, visibility or Visibility(), cache)
        if self.cross_attention is not None:
            x = self.cross_attention(x, memory_visibility, memory, cache)
        return self.feedforward(x if outputs is None else x[:, :outputs])


class Stack(nn.Module):
    """Blocks in sequence: an encoder, a `decoder`, or one with `cross`-attention. `Visibility` makes it causal."""

    def __init__(self, config: CoreConfig, *, decoder: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.width, self.dropout = config.width, Dropout(config.dropout)
        # Other mixers and feed-forward layers come last, so that all other weights start as they do without them.
        plain = replace(config, feedforward_layer=LayerPlugin(), mixer="softmax", mixer_args={}, mixer_sha256=None)
        blocks = [Block(plain, layer, decoder=decoder, cross=cross) for layer in range(config.layers)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = build_norm(config) if config.norm_placement == "pre" else nn.Identity()
        _initialise(self.blocks, config.layers)
        for layer, block in enumerate(blocks):
            block.replace_layers(config, layer)

    def forward(
        self,
        x: Tensor,
        visibility: Visibility | None = None,
        memory: Tensor | None = None,
        memory_visibility: Visibility | None = None,
        cache: KeyValueCache | None = None,
        *,
        outputs: int | None = None,
    ) -> Tensor:
        """(batch, tokens, width) → the same. With a cache, `x` holds only the tokens that are new.

        With `outputs`, only so many leading tokens are returned, and the last feed-forward layer skips the others.
        """
        x, new_tokens = self.dropout(x), x.shape[1]
        for number, block in enumerate(self.blocks, 1):
            x = block(x, visibility, memory, memory_visibility, cache, outputs if number == len(self.blocks) else None)
        if cache is not None:
            cache.length += new_tokens
        return self.norm(x)


def _initialise(part: nn.Module, layers: int) -> None:
    """Of the core's own linear layers. A user's class sets up those that it adds."""
    for name, module in part.named_modules():
        if isinstance(module, Linear) and "step" not in name.split("."):
            # Layers that write to the residual stream start small, so that its size does not grow with depth.
            nn.init.xavier_uniform_(module.weight, (2 * layers) ** -0.5 if name.endswith("output") else 1.0)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def _share_start(softmax: nn.Module, mixer: Mixer) -> None:
    """A mixer starts with softmax's projections where it has the same, so that a comparison of the two is paired."""
    parts = dict(mixer.named_modules())
    for name, theirs in softmax.named_modules():
        own = parts.get(name)
        if isinstance(own, Linear) and isinstance(theirs, Linear) and own.weight.shape == theirs.weight.shape:
            own.weight = theirs.weight
