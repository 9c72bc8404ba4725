"""Defines the small parts of a block: dropout, linear layers, norms and the feed-forward layer."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.config import CoreConfig

_LEVELS = 2**16

_WORTH_SPLITTING = 2**18
"""Below this many weights, one thread is faster than splitting the product."""


def drop(x: Tensor, rate: float) -> Tensor:
    """Applies dropout.

    On a CPU the mask is cut from bulk random bits, which is far faster than a draw for each unit.
    """
    if rate == 0:
        return x
    dropped = round(rate * _LEVELS)
    if not x.is_cpu or torch.compiler.is_compiling() or not 0 < dropped < _LEVELS:
        return F.dropout(x, rate)
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
    kept = (draws >= dropped - _LEVELS // 2).view(torch.uint8)  # Bytes turn into floats faster than booleans do.
    return (x * kept).mul_(_LEVELS / (_LEVELS - dropped))


def at_least_fp32(x: Tensor) -> Tensor:
    """Casts a 16-bit tensor to fp32, since sums and decays over many tokens need the precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return drop(x, self.p) if self.training else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear`, but on several threads even for a single token, which a CPU's BLAS may not do."""
    if torch.compiler.is_compiling() or x.numel() != x.shape[-1] or not x.is_cpu or weight.numel() < _WORTH_SPLITTING:
        return F.linear(x, weight, bias)
    if (parts := math.gcd(torch.get_num_threads(), x.numel())) == 1:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.reshape(parts, 1, -1), weight.T.unflatten(0, (parts, -1))).sum(0).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    """Applies RMSNorm (Zhang and Sennrich, 2019) in the weight's precision, and returns the input's dtype."""

    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        super().__init__(width, eps=epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


def build_norm(config: CoreConfig) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_epsilon or 1e-6)
    return nn.LayerNorm(config.width, config.norm_epsilon or 1e-5, bias=config.norm_bias)


class Gated(nn.Module):
    """Lets half of the channels gate the other half (Shazeer, 2020)."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return self.activation(gate) * value


class SquaredReLU(nn.Module):
    """Squares the output of a ReLU (So et al., 2021)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "relu_squared": SquaredReLU,
    "swiglu": lambda: Gated(nn.SiLU()),
    "geglu": lambda: Gated(nn.GELU("tanh")),
    "geglu_exact": lambda: Gated(nn.GELU()),
}


class FeedForward(nn.Module):
    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        hidden = config.feedforward or 4 * config.width
        activation = _ACTIVATIONS[config.activation]()
        self.input = Linear(config.width, 2 * hidden if isinstance(activation, Gated) else hidden, config.bias)
        self.activation = activation
        self.output = Linear(hidden, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.input(x)))


class OutputGate(nn.Module):
    """Lets each token choose how much of each channel of attention's output to pass on (Qiu et al., 2025)."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        self.projection = Linear(config.width, config.heads * config.head_width, config.bias)

    def forward(self, attended: Tensor, x: Tensor) -> Tensor:
        return attended * self.projection(x).sigmoid()


class LayerScale(nn.Module):
    """Multiplies each channel by a learned gain (Touvron et al., 2021)."""

    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((width,), float(start)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


class StochasticDepth(nn.Module):
    """Drops a residual branch for whole examples at random (Huang et al., 2016)."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return x * F.dropout(x.new_ones(x.shape[0], 1, 1), self.rate) if self.training and self.rate else x


@contextmanager
def own_random_stream(place: str) -> Iterator[None]:
    """Draws from a separate random stream named `place`, so that an optional part shifts no other starting weight."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{torch.initial_seed()} {place}".encode()))
        yield
