"""The gates that decide what a mixer forgets, and how they start.

A gate that starts out forgetful hides the distant tokens from which it could learn to remember, and training then shuts
it for good. So the heads start with evenly spread decays, the first of them slow, and the input hardly moves them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.parts import Linear, at_least_fp32

_DEVIATION = 0.02
"""flash-linear-attention starts its projections with this deviation."""


def gate_projection(inputs: int, outputs: int, bias: bool | Tensor = False) -> Linear:
    """Builds a linear layer with small weights, which a stack does not draw again. A tensor is its starting bias."""
    layer = Linear(inputs, outputs, bias is not False)
    layer.keeps_its_start = True
    nn.init.normal_(layer.weight, std=_DEVIATION)
    if layer.bias is not None:
        layer.bias = nn.Parameter(bias if isinstance(bias, Tensor) else torch.zeros(outputs))
    return layer


def _rates_and_steps(count: int) -> tuple[Tensor, Tensor]:
    """Spreads rates from 1 towards 16 and time steps from 0.001 towards 0.1, the ranges that Mamba-2 draws from."""
    share = torch.arange(count) / count
    return 16**share, 1e-3 * 100**share


def forget_bias(heads: int, temperature: float = 1.0) -> Tensor:
    """Returns the bias b for each head at which the gate sigmoid(b)^(1/temperature) starts as `SelectiveDecay` does."""
    rates, steps = _rates_and_steps(heads)
    return -(temperature * rates * steps).expm1().log()


class SelectiveDecay(nn.Module):
    """In Mamba-2's gate, each head has a rate and each token a time step Δ, and the log decay is -rate · Δ."""

    def __init__(self, heads: int, step: float | None = None, channels: int = 1) -> None:
        """With `step`, every head starts with that Δ, and the rates alone spread the decays.

        With several `channels`, each has a Δ of its own, and those are spread within every head.
        """
        super().__init__()
        rates, steps = _rates_and_steps(heads)
        if step is not None:
            rates, steps = rates * steps / step, torch.full_like(steps, step)
        if channels > 1:
            steps = _rates_and_steps(channels)[1].repeat(heads)
        self.log_rate = nn.Parameter(rates.log())
        self.step_bias = nn.Parameter(steps.expm1().log())

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Maps (batch, tokens, heads · channels) logits to the log decay and Δ, as (batch, heads, tokens, channels)."""
        step = F.softplus(at_least_fp32(logits) + self.step_bias).unflatten(-1, (len(self.log_rate), -1))
        return (-at_least_fp32(self.log_rate).exp()[:, None] * step).transpose(1, 2), step.transpose(1, 2)
