"""Defines the small parts of a block: dropout, linear layers, norms and the feed-forward layer."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.config import CoreConfig
from triptych.core.kernels.dropout import Drop, draw_seed
from triptych.core.kernels.fused import suits_kernel
from triptych.core.kernels.linear import compiled_linear, is_faster
from triptych.core.kernels.norm import Form, normalise
from triptych.core.kernels.pointwise import Pointwise

_WORTH_SPLITTING = 2**18
"""Below this many weights, one thread is faster than splitting the product."""


def drop(x: Tensor, rate: float) -> Tensor:
    """Applies dropout. On a CPU a kernel does, since torch draws its mask one unit at a time."""
    if rate == 0:
        return x
    return Drop.apply(x, float(rate), draw_seed()) if 0 < rate < 1 and suits_kernel(x) else F.dropout(x, rate)


def at_least_fp32(x: Tensor) -> Tensor:
    """Casts a 16-bit tensor to fp32, since sums and decays over many tokens need the precision."""
    return x if x.dtype is torch.float32 else x.to(torch.promote_types(x.dtype, torch.float32))


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return drop(x, self.p) if self.training else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` in the way that is fastest on this device."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return F.linear(x, weight, bias)
    if x.numel() != x.shape[-1]:
        return compiled_linear.run(x, weight, bias) if is_faster(x, weight, bias) else F.linear(x, weight, bias)
    # A CPU's BLAS may give a single token only one thread.
    if weight.numel() < _WORTH_SPLITTING or (parts := math.gcd(torch.get_num_threads(), x.numel())) == 1:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.reshape(parts, 1, -1), weight.T.unflatten(0, (parts, -1))).sum(0).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


class Linear(nn.Linear):
    keeps_its_start = False
    """This is True if the layer's owner has given it starting weights, which a stack must not draw again."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    """Applies RMSNorm (Zhang and Sennrich, 2019) in the weight's precision, and returns the input's dtype.

    If it is given a `gate`, SiLU of that multiplies its output, or with `gated="before"` its input.
    """

    def __init__(self, width: int, epsilon: float = 1e-6, gated: Literal["before", "after"] = "after") -> None:
        super().__init__(width, eps=epsilon)
        self.gated = gated

    @property
    def form(self) -> Form:
        return Form(torch.finfo(torch.float32).eps if self.eps is None else self.eps, False, self.gated)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return normalise(x, self.weight, None, gate, self.form)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not suits_kernel(x) or x.shape[-1:] != self.normalized_shape:
            return super().forward(x)
        return normalise(x, self.weight, self.bias, None, Form(self.eps, centred=True))


def build_norm(config: CoreConfig) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_epsilon or 1e-6)
    return LayerNorm(config.width, config.norm_epsilon or 1e-5, bias=config.norm_bias)


_ACTIVATIONS = {
    "relu": Pointwise(F.relu),
    "gelu": Pointwise(F.gelu),
    "gelu_tanh": Pointwise(lambda x: F.gelu(x, approximate="tanh")),
    "silu": Pointwise(F.silu),
    "relu_squared": Pointwise(lambda x: x.relu().square()),  # So et al., 2021
    # Half of the channels gate the other half (Shazeer, 2020).
    "swiglu": Pointwise(lambda gate, value: F.silu(gate) * value, parts=2),
    "geglu": Pointwise(lambda gate, value: F.gelu(gate, approximate="tanh") * value, parts=2),
    "geglu_exact": Pointwise(lambda gate, value: F.gelu(gate) * value, parts=2),
}


class Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self.name](x)

    def extra_repr(self) -> str:
        return self.name


class FeedForward(nn.Module):
    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        hidden = config.feedforward or 4 * config.width
        self.input = Linear(config.width, _ACTIVATIONS[config.activation].parts * hidden, config.bias)
        self.activation = Activation(config.activation)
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
