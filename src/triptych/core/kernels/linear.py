"""Computes a linear layer in fp32 with AVX-512. torch leaves that to MKL, which uses half of an AMD CPU's width."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.kernels.compiler import machine
from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, either, loop, when
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import copy, fill, multiply, transpose
from triptych.core.kernels.compiler.values import Value, minimum
from triptych.core.kernels.fused import Fused, suits_kernel

_PANEL, _ROWS, _DEPTH = 64, 384, 64
_RUN = 192
"""So many products are summed before they join the rest. MKL does the same on these CPUs, so both round alike."""
_FEWEST_ROWS, _FEWEST_PRODUCTS = 24, 2**20
"""Smaller layers do not repay the packing of the weights, or the call."""


@cache
def _beats_torch() -> bool:
    return torch.backends.mkl.is_available() and machine.processor()[0].startswith("znver") and machine.has("avx512f")


def is_faster(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        x.numel() >= _FEWEST_ROWS * weight.shape[1]
        and x.numel() * weight.shape[0] >= _FEWEST_PRODUCTS
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and suits_kernel(x, weight, bias)
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and _beats_torch()
    )


class _Shape(NamedTuple):
    depth: int
    columns: int


class _Linear(Fused):
    plain = staticmethod(F.linear)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, tuple[()]]:
        return _times(x, weight, bias, is_transposed=True), ()

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
        d_x = _times(gradient, weight, None, is_transposed=False) if x.requires_grad else None
        outputs, inputs = weight.shape
        gradient = gradient.reshape(-1, outputs)
        if not weight.requires_grad:
            return d_x, None, None if bias is None else gradient.sum(0)
        count, tiles = gradient.shape[0], -(-outputs // _PANEL) * -(-inputs // _PANEL)
        # A small weight has too few tiles for the threads, so slabs of rows are summed apart.
        slabs = max(1, min(16 // tiles, count // 2048))
        d_weight = gradient.new_empty((slabs, outputs, inputs) if slabs > 1 else (outputs, inputs))
        d_bias = None if bias is None else gradient.new_empty((slabs, outputs) if slabs > 1 else outputs)
        tensors = gradient, x.reshape(count, inputs), d_weight, d_bias
        cost = count // slabs * _PANEL * _PANEL // 8
        _weight_gradient(slabs * tiles, cost, count, slabs, *tensors, shape=_Shape(outputs, inputs))
        return (
            (d_x, d_weight, d_bias) if slabs == 1 else (d_x, d_weight.sum(0), None if d_bias is None else d_bias.sum(0))
        )


compiled_linear = _Linear()


def _times(x: Tensor, matrix: Tensor, bias: Tensor | None, *, is_transposed: bool) -> Tensor:
    shape = _Shape(*(matrix.shape[::-1] if is_transposed else matrix.shape))
    count, output = x.numel() // shape.depth, x.new_empty(*x.shape[:-1], shape.columns)
    items, cost = -(-count // _ROWS) * -(-shape.columns // _PANEL), min(count, _ROWS) * shape.depth * _PANEL // 8
    rows = x.reshape(count, shape.depth)
    _product(items, cost, count, rows, matrix, bias, output, shape=shape, is_transposed=is_transposed)
    return output


def _panel_widths(start: Value, total: int) -> Iterator[int]:
    """Branches on whether the panel at `start` is whole or the last and narrower one, and yields its width."""
    if total < _PANEL or total % _PANEL == 0:
        yield min(total, _PANEL)
    else:
        for is_whole in either(start + _PANEL <= total):
            yield _PANEL if is_whole else total % _PANEL


@Kernel
def _product(
    items: Iterator[Value],
    count: Value,
    x: Array,
    matrix: Array,
    bias: Array | None,
    output: Array,
    *,
    shape: _Shape,
    is_transposed: bool,
) -> None:
    packed, panels = scratch(shape.depth, min(shape.columns, _PANEL)), -(-shape.columns // _PANEL)
    output, sums = Array(output.address, output.dtype, [shape.columns, 1]), scratch(12, _PANEL)
    for item in items:
        first, column = item // panels * _ROWS, item % panels * _PANEL
        stop = minimum(first + _ROWS, count)
        for width in _panel_widths(column, shape.columns):
            if is_transposed:
                transpose(packed, matrix.at(column), width, shape.depth)
            else:
                copy(packed, matrix.at(0, column), shape.depth, width)
            height = 6 if width > 32 else 12
            for next_top in loop(first, stop, height):
                # The last strip moves up to stay within the rows, and writes some of them again with the same values.
                top = minimum(next_top, count - height)
                start = 0.0 if bias is None else bias[column].load(width)
                for row, total in enumerate(_strip(x.at(top), packed, start, sums, height, width, shape.depth)):
                    output[top + row, column].store(total)


def _strip(x: Array, packed: Array, start: Any, sums: Array, height: int, width: int, depth: int) -> list[Value]:
    """Adds the products of `height` rows to `start`. One long running sum would round three times as much as torch."""

    def summed(start: Any, indices: Iterator[Value]) -> list[Value]:
        totals = [Variable(start, width) for _ in range(height)]
        for index in indices:
            vector = packed[index].load(width)
            for row, running in enumerate(totals):
                running.value += x[row, index].load() * vector
        return [running.value for running in totals]

    totals = summed(start, loop(min(depth, _RUN)))
    if depth <= _RUN:
        return totals
    for row, total in enumerate(totals):
        sums[row].store(total)
    for first in loop(_RUN, depth, _RUN):
        for row, total in enumerate(summed(0.0, loop(first, minimum(first + _RUN, depth)))):
            sums[row].store(sums[row].load(width) + total)
    return [sums[row].load(width) for row in range(height)]


@Kernel
def _weight_gradient(
    items: Iterator[Value],
    count: Value,
    slabs: Value,
    gradient: Array,
    x: Array,
    d_weight: Array,
    d_bias: Array | None,
    *,
    shape: _Shape,
) -> None:
    outputs, inputs = shape
    left, right, tile = scratch(_DEPTH, _PANEL), scratch(_DEPTH, _PANEL), scratch(_PANEL + 1, _PANEL)
    down, across = -(-outputs // _PANEL), -(-inputs // _PANEL)
    for item in items:
        slab, top, column = item // (down * across), item // across % down * _PANEL, item % across * _PANEL
        start, stop = count * slab // slabs, count * (slab + 1) // slabs
        for height in _panel_widths(top, outputs):
            for width in _panel_widths(column, inputs):
                fill(tile, 0, _PANEL + 1, _PANEL)
                for first in loop(start, stop, _DEPTH):
                    depth = minimum(stop - first, _DEPTH)
                    totals = Variable(tile[_PANEL].load(height))
                    for row in loop(depth):
                        gradient[first + row + _DEPTH, top].prefetch(height)
                        x[first + row + _DEPTH, column].prefetch(width)
                        left[row].store(values := gradient[first + row, top].load(height))
                        right[row].store(x[first + row, column].load(width))
                        totals.value += values
                    tile[_PANEL].store(totals.value)
                    multiply(tile, left.T, right, height, depth, width, add=True)
                copy((d_weight[slab] if len(d_weight.strides) == 3 else d_weight).at(top, column), tile, height, width)
                if d_bias is not None:
                    with when(column == 0):
                        (d_bias[slab] if len(d_bias.strides) == 2 else d_bias)[top].store(tile[_PANEL].load(height))
