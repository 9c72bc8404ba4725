"""Convolves each channel over a few neighbouring tokens, and applies SiLU if asked, in one pass each way."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, blocks, loop
from triptych.core.kernels.compiler.functions import sigmoid
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import total, transpose
from triptych.core.kernels.compiler.values import Value, minimum
from triptych.core.kernels.fused import Fused, suits_kernel

_TOKENS, _STRIP = 128, 16
"""An item has so many tokens. It goes through them in strips that fit the L1 cache."""
_MOST_TAPS = 16


class _Shape(NamedTuple):
    channels: int
    taps: int
    before: int
    silu: bool


class _Convolve(Fused):
    """Takes (batch, tokens, channels), a (channels, taps) weight, and how many zeros stand before and after."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, before: int, after: int, silu: bool) -> Tensor:
        if suits_kernel(x, weight, bias) and x.shape[2:] == weight.shape[:1] and weight.shape[1] <= _MOST_TAPS:
            return self.run(x, weight, bias, before, after, silu)
        return self.plain(x, weight, bias, before, after, silu)

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor | None, before: int, after: int, silu: bool) -> Tensor:
        # Treating the sequence as a channels-last image of one row saves a copy.
        row = F.pad(x, (0, 0, before, after)).transpose(1, 2)[:, :, None]
        output = F.conv2d(row, weight[:, None, None], bias, groups=len(weight))[:, :, 0].transpose(1, 2)
        return F.silu(output) if silu else output

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, before: int, after: int, silu: bool
    ) -> tuple[Tensor, tuple[()]]:
        (batch, inputs, channels), taps = x.shape, weight.shape[1]
        outputs = inputs + before + after - taps + 1
        output, pieces = x.new_empty(batch, outputs, channels), -(-outputs // _TOKENS)
        cost, shape = 16 * channels * min(outputs, _TOKENS), _Shape(channels, taps, before, silu)
        _forward(batch * pieces, cost, pieces, inputs, outputs, x, weight, bias, output, shape=shape)
        return output, ()

    def backward(
        self, gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, before: int, after: int, silu: bool
    ) -> tuple[Tensor | None, ...]:
        (batch, inputs, channels), taps, outputs = x.shape, weight.shape[1], gradient.shape[1]
        d_x, pieces = x.new_empty(x.shape), -(-inputs // _TOKENS)
        shares = torch.zeros(batch * pieces, taps + 1, channels, dtype=torch.float32)
        cost, shape = 32 * channels * min(inputs, _TOKENS), _Shape(channels, taps, before, silu)
        _backward(batch * pieces, cost, pieces, inputs, outputs, x, weight, bias, gradient, d_x, shares, shape=shape)
        found = shares.sum(0)
        return d_x, found[:taps].T, None if bias is None else found[taps]


convolve = _Convolve()


class _Filter:
    """Holds the weights by tap, and a row of zeros that stands for every token beyond the sequence."""

    def __init__(self, weight: Array, bias: Array | None, shape: _Shape) -> None:
        self.shape, self.bias = shape, bias
        self.weights, self.zeros = scratch(shape.taps, shape.channels), scratch(shape.channels)
        transpose(self.weights, weight, shape.channels, shape.taps)
        for start, size in blocks(shape.channels):
            self.zeros[start].store(0.0, size)

    def row(self, x: Array, t: Value, length: Value) -> Array:
        return x[t].unless((t < 0) | (t >= length), self.zeros)

    def window(self, x: Array, t: Value, length: Value) -> list[Array]:
        return [self.row(x, t + (tap - self.shape.before), length) for tap in range(self.shape.taps)]

    def apply(self, window: list[Array], start: Value | int, size: int) -> Value:
        value = total([self.weights[tap, start].load(size) * row[start].load(size) for tap, row in enumerate(window)])
        return value if self.bias is None else value + self.bias[start].load(size)


@Kernel
def _forward(
    items: Iterator[Value],
    pieces: Value,
    inputs: Value,
    outputs: Value,
    x: Array,
    weight: Array,
    bias: Array | None,
    output: Array,
    *,
    shape: _Shape,
) -> None:
    kernel = _Filter(weight, bias, shape)
    for item in items:
        example, first = item // pieces, item % pieces * _TOKENS
        for t in loop(first, minimum(first + _TOKENS, outputs)):
            window = kernel.window(x[example], t, inputs)
            for start, size in blocks(shape.channels, 32):
                value = kernel.apply(window, start, size)
                output[example, t, start].store(value * sigmoid(value) if shape.silu else value)


@Kernel
def _backward(
    items: Iterator[Value],
    pieces: Value,
    inputs: Value,
    outputs: Value,
    x: Array,
    weight: Array,
    bias: Array | None,
    d_output: Array,
    d_x: Array,
    shares: Array,
    *,
    shape: _Shape,
) -> None:
    kernel, taps = _Filter(weight, bias, shape), shape.taps
    d_sums = scratch(_STRIP + taps - 1, shape.channels)
    for item in items:
        example, first = item // pieces, item % pieces * _TOKENS
        for top in loop(first, minimum(first + _TOKENS, inputs), _STRIP):
            count = minimum(inputs - top, _STRIP)
            # These are the outputs that the strip's inputs reach.
            for n in loop(count + (taps - 1)):
                t = top + n + (shape.before - taps + 1)
                window, d_row = kernel.window(x[example], t, inputs), kernel.row(d_output[example], t, outputs)
                for start, size in blocks(shape.channels, 32):
                    d = d_row[start].load(size)
                    if shape.silu:
                        opening = sigmoid(value := kernel.apply(window, start, size))
                        d = d * opening * (1 + value * (1 - opening))
                    d_sums[n, start].store(d)
            for start, size in blocks(shape.channels):
                weights = [kernel.weights[tap, start].load(size) for tap in range(taps)]
                d_weights = [Variable(shares[item, tap, start].load(size)) for tap in range(taps + 1)]
                for n in loop(count):
                    reached = [d_sums[n + (taps - 1 - tap), start].load(size) for tap in range(taps)]
                    d_x[example, top + n, start].store(total([w * d for w, d in zip(weights, reached, strict=True)]))
                    value = x[example, top + n, start].load(size)
                    for tap, d in enumerate(reached):
                        d_weights[tap].value += d * value
                    d_weights[taps].value += reached[shape.before]
                for tap, d_weight in enumerate(d_weights):
                    shares[item, tap, start].store(d_weight.value)
