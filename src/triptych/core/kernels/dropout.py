"""Applies dropout without a mask in memory: a hash of one seed and a unit's place decides it, in both passes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triptych._support.private_torch import has_storage
from triptych.core.kernels.compiler.arrays import Array
from triptych.core.kernels.compiler.control import blocks, loop
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.values import INT32, Value, lanes, minimum, where

_ROWS = 64


def draw_seed() -> int:
    """Draws from torch's generator, so that seeding and resuming cover the kernels."""
    return int(torch.randint(2**62, ()))


def row_hash(seed: Value, row: Value) -> Value:
    """Gives each row 64 random bits, by the SplitMix64 generator (Steele et al., 2014)."""
    bits = seed + row * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ (bits >> 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ (bits >> 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ (bits >> 31)


def factors(row: Value, columns: Value, rate: Value) -> Value:
    """Returns 0 for each dropped column of a row, and 1 / (1 - rate) for the others. It mixes as MurmurHash3 does."""
    bits = columns * (0x9E3779B9 - 2**32) + row.to(INT32)
    bits = ((bits ^ (bits >> 16)) * (0x85EBCA6B - 2**32)) ^ (row >> 32).to(INT32)
    bits = (bits ^ (bits >> 13)) * (0xC2B2AE35 - 2**32)
    return where((bits >> 8) < (rate * 2.0**24).to(INT32), 0.0, 1 / (1 - rate))


class Drop(torch.autograd.Function):
    """Dropout is linear, so its gradient is the same dropout of the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.draw = rate, seed
        width, output = x.shape[-1], x.new_empty(x.shape)
        count = x.numel() // width
        matrices = x.reshape(count, width), output.view(count, width)
        _drop(-(-count // _ROWS), 8 * _ROWS * width, count, rate, seed, *matrices, width=width)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not has_storage(gradient):
            return gradient * Drop.apply(torch.ones(gradient.shape, dtype=gradient.dtype), *ctx.draw), None, None
        return Drop.apply(gradient, *ctx.draw), None, None


@Kernel
def _drop(
    items: Iterator[Value], count: Value, rate: Value, seed: Value, x: Array, output: Array, *, width: int
) -> None:
    for item in items:
        for row in loop(item * _ROWS, minimum((item + 1) * _ROWS, count)):
            bits = row_hash(seed, row)
            for start, size in blocks(width, 32):
                columns = (lanes(size) + start).to(INT32)
                output[row, start].store(x[row, start].load(size) * factors(bits, columns, rate))
