from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from triptych._support.plugins import Plugin, entries
from triptych._support.sections import Section
from triptych.errors import require, require_range

MAX_LAYERS = 1000
MAX_CONVOLUTION = 256

Backend = Literal["auto", "fused", "explicit"]
Kind = Literal["encoder", "decoder", "cross"]


@dataclass(frozen=True, kw_only=True)
class LayerPlugin(Plugin):
    """A class of your own that takes the place of a layer in the blocks."""

    layers: list[int] | None = None
    """The blocks that use it, counted from 0. Default: all."""

    def is_in(self, layer: int) -> bool:
        return self.source is not None and (self.layers is None or layer in self.layers)


@dataclass(frozen=True, kw_only=True)
class CustomAttention(LayerPlugin):
    """A class of your own, or a FlexAttention score_mod or mask_mod, that takes the place of the attention step."""

    kinds: list[Kind] | None = None
    """Where it is used. Default: everywhere."""
    allow_leak: bool = False
    """Train a decoder even though it sees later tokens. Its scores then measure no prediction."""

    def applies_to(self, kind: Kind, layer: int) -> bool:
        return self.is_in(layer) and (self.kinds is None or kind in self.kinds)


@dataclass(frozen=True, kw_only=True)
class CoreConfig(Section):
    """A transformer. It means the same under `model.core` in every task."""

    width: int = 128
    """Size of each token's vector."""
    heads: int = 4
    """Attention heads. They must divide the width."""
    layers: int = 4
    """Blocks in a stack."""
    mixer: str | list[str] = "softmax"
    """What self-attention is: softmax, none, linear, gla, mamba2, delta, gated_delta, kda, delta_product, latent,
    differential, forgetting, sigmoid, or FILE.py:Class. A list repeats over the layers."""
    mixer_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments, each for the mixers that take it."""
    mixer_sha256: list[str | None] | None = None
    """The hash of the file of each mixer of your own. A run fills it in."""
    mixer_declines: bool = False
    """A mixer goes without the settings that it cannot honour, such as rotary positions, in place of refusing them."""
    attention_width: int | None = None
    """Size of all heads together. Default: the width."""
    feedforward: int | None = None
    """Hidden size of the feed-forward layer. Default: four times the width."""
    positions: Literal["sinusoidal", "learned", "rotary", "alibi", "relative", "none"] = "sinusoidal"
    """How tokens know where they are."""
    rotary_base: float | list[float] | None = None
    """The base of rotary's wavelengths. A list repeats over the layers. Default: 10000 for text, 100 for images."""
    rotary_scaling: Literal["yarn", "llama3"] = "yarn"
    """Whose rule yarn_factor follows: YaRN's, or that of Llama 3.1."""
    yarn_factor: float | None = None
    """Stretch rotary positions by YaRN, to read this many times yarn_length."""
    yarn_length: int | None = None
    """The length that the model was first trained at."""
    key_value_heads: int | None = None
    """Heads for keys and values. Fewer than `heads` is grouped-query attention, and 1 multi-query. Default: `heads`."""
    qk_norm: bool = False
    """RMS-normalise each head's queries and keys."""
    window: int | list[int | None] | None = None
    """Self-attention sees this many positions to each side. A list repeats over the layers. Default: all."""
    attention_sinks: bool = False
    """Each head has a learned score that takes a share of the softmax, and adds nothing."""
    score_cap: float | None = None
    """Squash attention's scores to within this bound, by a tanh."""
    short_convolution: int | None = None
    """Before each mixer, add to a token's vector a convolution over this many tokens, such as 4, that end with it."""
    gated_output: bool = False
    """Multiply attention's output by a sigmoid of the layer's input."""
    attention: CustomAttention = field(default_factory=CustomAttention)
    feedforward_layer: LayerPlugin = field(default_factory=LayerPlugin)
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_epsilon: float | None = None
    """Added to the variance. Default: 1e-5 for LayerNorm, 1e-6 for RMSNorm."""
    norm_bias: bool = True
    """Whether LayerNorm has a bias."""
    first_norm: bool = True
    """Whether the first block has a norm around its mixer. ModernBERT leaves that to its embedding norm."""
    norm_placement: Literal["pre", "post"] = "pre"
    """Normalise before each sublayer and once at the end, or after each residual sum."""
    activation: Literal["relu", "gelu", "gelu_tanh", "silu", "relu_squared", "swiglu", "geglu", "geglu_exact"] = "gelu"
    """The feed-forward layer's activation. gelu_tanh and geglu use GPT-2's approximation. GLUs add a third matrix."""
    layer_scale: float | None = None
    """Scale each sublayer's output by a learned vector that starts at this value."""
    bias: bool = True
    """Whether linear layers have a bias."""
    qkv_bias: bool = False
    """Give queries, keys and values a bias even if the other layers have none, as Qwen2 does."""
    dropout: float = 0.1
    """Dropout on the embeddings and on each sublayer's output."""
    attention_dropout: float = 0.0
    """Dropout on attention weights."""
    stochastic_depth: float = 0.0
    """Chance that an example skips a sublayer of the last block. It rises to that evenly from block to block."""
    backend: Backend = "auto"
    """How attention is computed. The result is the same. fused is torch's kernel, and auto takes the fastest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "model.core.", "width", "heads", "feedforward", "key_value_heads", low=1)
        require_range(self, "model.core.", "attention_width", "yarn_factor", "yarn_length", low=1)
        require_range(self, "model.core.", "short_convolution", low=2, high=MAX_CONVOLUTION)
        require_range(self, "model.core.", "score_cap", low=1e-3, high=1e6)
        require_range(self, "model.core.", "layers", low=1, high=MAX_LAYERS)
        require_range(self, "model.core.", "dropout", "attention_dropout", "stochastic_depth", low=0, high=0.99)
        require_range(self, "model.core.", "layer_scale", low=0)
        require_range(self, "model.core.", "norm_epsilon", low=1e-30, high=1)
        divided = "attention_width" if self.attention_width else "width"
        require(
            getattr(self, divided) % self.heads == 0,
            f"model.core.heads ({self.heads}) must divide model.core.{divided} ({getattr(self, divided)}).",
        )
        require(
            self.heads % (self.key_value_heads or 1) == 0,
            f"model.core.key_value_heads ({self.key_value_heads}) must divide model.core.heads ({self.heads}).",
        )
        self.require_rotatable(axes=1)
        for name in ("mixer", "window", "rotary_base"):
            count = len(entries(getattr(self, name)))
            require(0 < count <= self.layers, f"model.core.{name} lists {count} entries for {self.layers} layers.")
        for window in entries(self.window):
            require(window is None or window >= 1, f"model.core.window must be at least 1, not {window}.")
        for base in entries(self.rotary_base):
            require(base is None or 2 <= base <= 1e12, f"model.core.rotary_base must be from 2 to 1e12, not {base}.")
        require(
            (self.yarn_factor is None) == (self.yarn_length is None),
            "model.core.yarn_factor and model.core.yarn_length need each other.",
        )

    @property
    def mixers(self) -> list[Plugin]:
        """Lists the mixers that repeat over the layers. A built-in mixer's source is its name."""
        names = entries(self.mixer)
        hashes = self.mixer_sha256 or [None] * len(names)
        return [Plugin(source=name, sha256=sha256) for name, sha256 in zip(names, hashes, strict=True)]

    def at_layer(self, layer: int) -> Self:
        """Returns a copy in which the window and the rotary base are those of one layer."""
        patterns = {name: value for name in ("window", "rotary_base") if isinstance(value := getattr(self, name), list)}
        return replace(self, **{name: own[layer % len(own)] for name, own in patterns.items()}) if patterns else self

    @property
    def head_width(self) -> int:
        return (self.attention_width or self.width) // self.heads

    def require_rotatable(self, axes: int) -> None:
        require(
            self.positions != "rotary" or self.head_width % (2 * axes) == 0,
            f"model.core.positions rotary rotates pairs of channels along {axes} {'axis' if axes == 1 else 'axes'}, so "
            f"model.core.width / model.core.heads must be a multiple of {2 * axes}, not {self.head_width}.",
        )
