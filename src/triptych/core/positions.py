"""Tells tokens their positions, through vectors added to the input or schemes that act inside self-attention."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from triptych.core.config import CoreConfig
from triptych.core.kernels.rotation import rotate
from triptych.core.visibility import Visibility

_LONGEST_DECODING_TABLE = 1024


def position_dtype() -> torch.dtype:
    """Returns fp32 or wider. Under bf16-true the default dtype is bf16, which cannot tell position 256 from 257."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Returns (tokens, width) interleaved sines and cosines, with wavelengths from 2π to 10000 · 2π."""
    frequencies = 10_000 ** (
        -torch.arange(0, width, 2, device=positions.device, dtype=position_dtype()) / max(width, 1)
    )
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


def absolute_positions(config: CoreConfig, shape: tuple[int, ...]) -> nn.Module:
    return AbsolutePositions(config, shape) if config.positions in ("sinusoidal", "learned") else NoPositions()


class NoPositions(nn.Module):
    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        return x


class AbsolutePositions(nn.Module):
    """Adds a fixed or learned vector to each token of a sequence, `shape=(length,)`, or grid, `(rows, columns)`."""

    table: Tensor

    def __init__(self, config: CoreConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.goes_on = config.positions == "sinusoidal" and len(shape) == 1
        """Whether there are vectors past the table's end."""
        if config.positions == "learned":
            self.table = nn.Parameter(torch.randn(math.prod(shape), config.width) * 0.02)
        else:
            # Each axis of a grid takes an equal share of the width.
            axes = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
            share = math.ceil(config.width / len(shape))
            table = torch.cat([sinusoids(axis.flatten(), share) for axis in axes], dim=1)[:, : config.width]
            self.register_buffer("table", table.to(torch.get_default_dtype()), persistent=False)

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        """`x` is (batch, tokens, width), and its first token is at position `start`."""
        end = start + x.shape[1]
        if self.goes_on and not torch.compiler.is_compiling() and end > len(self.table):
            return x + sinusoids(torch.arange(start, end, device=x.device), x.shape[2]).to(self.table.dtype)
        return x + self.table.narrow(0, start, x.shape[1])


class RelativePositions(nn.Module):
    """This base class does nothing, which suits absolute positions and cross-attention.

    A scheme overrides one method.
    """

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()

    def rotate(self, x: Tensor, visibility: Visibility, start: int) -> Tensor:
        """Rotates (batch, heads, tokens, head width) queries or keys, whose first token is at position `start`."""
        return x

    def describe(self, visibility: Visibility) -> Visibility:
        return visibility


class Rotary(RelativePositions):
    """Rotates queries and keys by position (Su et al., 2021). On an image, each axis rotates half of the channels."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__(config)
        self.base = cast("float | None", config.rotary_base)
        self.yarn = config.yarn_factor, config.yarn_length, config.rotary_scaling

    def rotate(self, x: Tensor, visibility: Visibility, start: int) -> Tensor:
        end, layout = start + x.shape[-2], Visibility(grid=visibility.grid, global_tokens=visibility.global_tokens)
        settings = _RotarySettings(x.shape[-1], self.base, *self.yarn)
        # A graph must not hold a table of one length, and decoding must not hold one that grows for ever.
        if torch.compiler.is_compiling() or start > _LONGEST_DECODING_TABLE:
            cos, sin = _rotations(torch.arange(start, end, device=x.device), layout, settings, position_dtype())
        else:
            cos, sin = _rotation_table(1 << (end - 1).bit_length(), layout, settings, position_dtype(), x.device)
            cos, sin = cos[start:end], sin[start:end]
        return rotate(x, cos, sin)


class _RotarySettings(NamedTuple):
    width: int
    base: float | None
    yarn_factor: float | None
    yarn_length: int | None
    scaling: str


def _rotations(
    tokens: Tensor, layout: Visibility, settings: _RotarySettings, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the (tokens, width) cosines that multiply a vector, and the signed sines for its swapped halves."""
    coordinates = layout.coordinates(tokens)
    pairs = settings.width // 2 // coordinates.shape[1]
    pair = torch.arange(pairs, device=tokens.device, dtype=dtype)
    # An image is only tens of patches wide, so its wavelengths are shorter (Heo et al., 2024).
    base, gain = settings.base or (10_000 if layout.grid is None else 100), 1.0
    # A published model names its base, and gets the rounding of transformers: far positions magnify the last bit.
    frequencies = 1 / base ** (pair / pairs) if settings.base else base ** (-pair / pairs)
    if settings.yarn_factor and settings.yarn_length and settings.scaling == "llama3":
        # Pairs that turn four times within the trained length keep their speed, and the ramp is linear in the turns.
        kept = ((settings.yarn_length * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
        frequencies = (frequencies / settings.yarn_factor).lerp(frequencies, kept)
    elif settings.yarn_factor and settings.yarn_length:
        # Peng et al., 2024. Pairs that turn 32 times within the trained length keep their speed, and those that turn
        # less than once slow down by the whole factor.
        fast, slow = (pairs * math.log(settings.yarn_length / (2 * math.pi * turns), base) for turns in (32, 1))
        fast, slow = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
        slowed = ((pair - fast) / ((slow - fast) or 1e-3)).clamp(0, 1)
        frequencies = frequencies.lerp(frequencies / settings.yarn_factor, slowed)
        gain += 0.1 * math.log(settings.yarn_factor)
    angles = (coordinates[:, :, None] * frequencies).flatten(1)
    cos, sin = gain * angles.cos(), gain * angles.sin()
    return torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1)


@lru_cache(maxsize=32)
def _rotation_table(
    length: int, layout: Visibility, settings: _RotarySettings, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Caches the rotations for all layers. They are not a buffer, since casting a module to bf16 would round them."""
    with torch.inference_mode(False):  # A table that validation builds must serve training too.
        return _rotations(torch.arange(length, device=device), layout, settings, dtype)


class ScoreBias(RelativePositions):
    """Adds a bias to the scores. A subclass's `forward` serves as the `Visibility.position_bias`."""

    def describe(self, visibility: Visibility) -> Visibility:
        return replace(visibility, position_bias=self)


class Alibi(ScoreBias):
    """Lowers each head's scores with distance, at a slope of its own (Press et al., 2022)."""

    exponents: Tensor

    def __init__(self, config: CoreConfig) -> None:
        super().__init__(config)
        # Heads past a power of two take every other slope of the next power.
        power = 2 ** int(math.log2(config.heads))
        exponents = [*range(2, 2 * power + 1, 2), *range(1, 2 * (config.heads - power), 2)]
        # The buffer holds integers, since casting the module to bf16 would round the slopes themselves.
        self.register_buffer("exponents", torch.tensor(exponents), persistent=False)
        self.power = power

    @property
    def slopes(self) -> Tensor:
        return 2 ** (self.exponents.to(position_dtype()) * (-4 / self.power))

    def forward(self, offsets: Tensor, causal: bool) -> Tensor:
        return -self.slopes[:, None, None] * offsets.float().square().sum(-1).sqrt()


class LearnedBias(ScoreBias):
    """Learns a bias for each head and bucket of offsets (Raffel et al., 2020). On an image, the axes' biases add up."""

    BUCKETS, FURTHEST = 32, 128

    def __init__(self, config: CoreConfig) -> None:
        super().__init__(config)
        self.table = nn.Parameter(torch.zeros(2, self.BUCKETS, config.heads))
        # Adam moves a weight by about the learning rate a step, which is too slow for terms that must reach units.
        self.gain = config.head_width**0.5

    def forward(self, offsets: Tensor, causal: bool) -> Tensor:
        axes = torch.arange(offsets.shape[-1], device=offsets.device)
        terms = nn.functional.embedding(axes * self.BUCKETS + self.bucket(offsets, causal), self.table.flatten(0, 1))
        return self.gain * terms.sum(2).permute(2, 0, 1)

    def bucket(self, offsets: Tensor, causal: bool) -> Tensor:
        """Near offsets have a bucket each, and far ones share buckets that grow geometrically."""
        count = self.BUCKETS if causal else self.BUCKETS // 2
        distance, exact = (-offsets).clamp(min=0) if causal else offsets.abs(), count // 2
        steps = (distance.clamp(min=exact).to(position_dtype()) / exact).log()
        steps = steps / math.log(self.FURTHEST / exact) * (count - exact)
        buckets = torch.where(distance < exact, distance, (exact + steps.long()).clamp(max=count - 1))
        return buckets if causal else buckets + count * (offsets > 0)


RELATIVE_SCHEMES: dict[str, type[RelativePositions]] = {"rotary": Rotary, "alibi": Alibi, "relative": LearnedBias}


def relative_positions(config: CoreConfig) -> RelativePositions:
    return RELATIVE_SCHEMES.get(config.positions, RelativePositions)(config)
