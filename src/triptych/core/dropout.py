"""Dropout whose CPU masks are cut from bulk random bits. torch draws a number for each unit, which is far slower."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def drop(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    dropped = round(rate * _LEVELS)
    if not x.is_cpu or torch.compiler.is_compiling() or not 0 < dropped < _LEVELS:
        return F.dropout(x, rate)
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
    kept = (draws >= dropped - _LEVELS // 2).view(torch.uint8)  # Bytes turn into floats faster than booleans do.
    return (x * kept).mul_(_LEVELS / (_LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return drop(x, self.p) if self.training else x
