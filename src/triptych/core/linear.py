"""A linear layer that stays parallel for a single token. A CPU's BLAS may give one vector only one thread."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WORTH_SHARING = 2**18
"""Weights. Fewer are read sooner than threads can agree."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling() or x.numel() != x.shape[-1] or not x.is_cpu or weight.numel() < _WORTH_SHARING:
        return F.linear(x, weight, bias)
    if (parts := math.gcd(torch.get_num_threads(), x.numel())) == 1:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.reshape(parts, 1, -1), weight.T.unflatten(0, (parts, -1))).sum(0).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
