"""The small parts that a config plugs into a block."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.config import CoreConfig
from triptych.core.linear import Linear


class RMSNorm(nn.RMSNorm):
    """Zhang and Sennrich, 2019. Computed in the weight's precision, and given back in the input's."""

    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        super().__init__(width, eps=epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


def build_norm(config: CoreConfig) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_epsilon or 1e-6)
    return nn.LayerNorm(config.width, config.norm_epsilon or 1e-5)


class Gated(nn.Module):
    """Shazeer, 2020: half of the channels gate the other half."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return self.activation(gate) * value


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "swiglu": lambda: Gated(nn.SiLU()),
    "geglu": lambda: Gated(nn.GELU("tanh")),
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
    """Qiu et al., 2025: each token chooses how much of each channel of attention's output to let through."""

    def __init__(self, config: CoreConfig) -> None:
        super().__init__()
        self.projection = Linear(config.width, config.heads * config.head_width, config.bias)

    def forward(self, attended: Tensor, x: Tensor) -> Tensor:
        return attended * self.projection(x).sigmoid()


class LayerScale(nn.Module):
    """Touvron et al., 2021."""

    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((width,), float(start)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


class StochasticDepth(nn.Module):
    """Huang et al., 2016: dropout of an example's whole branch."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return x * F.dropout(x.new_ones(x.shape[0], 1, 1), self.rate) if self.training and self.rate else x
