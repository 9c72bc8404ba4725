"""Normalises rows in one pass each way: LayerNorm, RMSNorm, and RMSNorm with the SiLU gate of the recurrent mixers."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, blocks
from triptych.core.kernels.compiler.functions import sigmoid, sqrt
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.values import Value
from triptych.core.kernels.fused import Fused, suits_kernel
from triptych.core.kernels.rows import rows, rows_like, shared_out

_WIDEST_IN_INFERENCE = 256
"""A wider model spends its time in products. With torch's rounding, its logits stay within 1e-4 of transformers'."""


class Form(NamedTuple):
    epsilon: float
    centred: bool = False
    """Subtracts the mean first, as LayerNorm does."""
    gate: Literal["before", "after"] = "after"
    """Says where a gate multiplies, if there is one."""
    scale: float = 1.0


class _Normalise(Fused):
    def __call__(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, form: Form
    ) -> Tensor:
        is_worth_it = torch.is_grad_enabled() or gate is not None or x.shape[-1] <= _WIDEST_IN_INFERENCE
        if is_worth_it and suits_kernel(x, weight, bias, gate) and x.ndim in (3, 4):
            fits = all(part is None or part.shape == x.shape[-1:] for part in (weight, bias))
            if fits and (gate is None or gate.shape == x.shape):
                return self.run(x, weight, bias, gate, form)
        return self.plain(x, weight, bias, gate, form)

    def plain(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, form: Form) -> Tensor:
        dtype = x.dtype
        x = x if weight is None else x.to(weight.dtype)
        if gate is not None and form.gate == "before":
            x = x * F.silu(gate)
        if form.centred:
            x = F.layer_norm(x, x.shape[-1:], weight, bias, form.epsilon)
        else:
            x = F.rms_norm(x, x.shape[-1:], weight, form.epsilon)
        if gate is not None and form.gate == "after":
            x = x * F.silu(gate)
        return (x if form.scale == 1 else x * form.scale).to(dtype)

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, form: Form
    ) -> tuple[Tensor, tuple[()]]:
        output = rows_like(x)
        _forward(*shared_out(x), weight, bias, x, gate, output, form=form, width=x.shape[-1])
        return output, ()

    def backward(
        self, gradient: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, form: Form
    ) -> tuple[Tensor | None, ...]:
        work, width = shared_out(x), x.shape[-1]
        d_x, d_gate = rows_like(x), None if gate is None else rows_like(gate)
        shares = None if weight is None else torch.zeros(work[0], 1 + (bias is not None), width, dtype=torch.float32)
        _backward(*work, weight, bias, shares, x, gate, gradient, d_x, d_gate, form=form, width=width)
        d_weight, d_bias, *_ = *(() if shares is None else shares.sum(0).unbind()), None, None
        return d_x, d_weight, d_bias, d_gate


normalise = _Normalise()


class _Sum:
    """Sums a row that comes in blocks, and crosses the lanes only once."""

    def __init__(self, width: int) -> None:
        self.by_size = {size: Variable(0.0, size) for size in (min(width, 16), width % 16) if size}

    def add(self, value: Value) -> None:
        self.by_size[value.width].value += value

    def total(self) -> Value:
        first, *rest = (part.value.sum() for part in self.by_size.values())
        return sum(rest, first)


def _standardise(row: Array, x: Array, gate: Array | None, form: Form, width: int) -> Value:
    """Writes x into `row`, gated and centred as the form says, and returns 1 over its root mean square."""
    values, squares = _Sum(width), _Sum(width)
    for start, size in blocks(width):
        value = x[start].load(size)
        if gate is not None and form.gate == "before":
            value = value * (g := gate[start].load(size)) * sigmoid(g)
        row[start].store(value)
        if form.centred:
            values.add(value)
        else:
            squares.add(value * value)
    if form.centred:
        mean = values.total() * (1 / width)
        for start, size in blocks(width):
            row[start].store(value := row[start].load(size) - mean)
            squares.add(value * value)
    return 1 / sqrt(squares.total() * (1 / width) + float(form.epsilon))


def _affine(value: Value, weight: Array | None, bias: Array | None, start: Value | int) -> Value:
    value = value if weight is None else value * weight[start].load(value.width)
    return value if bias is None else value + bias[start].load(value.width)


def _through_gate(d: Value, gated: Value, gate: Array, d_gate: Array) -> Value:
    """Takes the gradient of `gated` · SiLU(gate). It stores the gate's gradient, and returns that of `gated`."""
    opening = sigmoid(g := gate.load(d.width))
    d_gate.store(d * gated * opening * (1 + g * (1 - opening)))
    return d * g * opening


def normalise_row(
    row: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    gate: Array | None,
    output: Array,
    form: Form,
    width: int,
) -> None:
    """Normalises `x` into `output`. `row` is scratch space, and may be `x` itself."""
    factor = _standardise(row, x, gate, form, width)
    for start, size in blocks(width):
        value = _affine(row[start].load(size) * factor, weight, bias, start)
        if gate is not None and form.gate == "after":
            value = value * (g := gate[start].load(size)) * sigmoid(g)
        output[start].store(value * float(form.scale))


@Kernel
def _forward(
    items: Iterator[Value],
    batch: Value,
    heads: Value,
    length: Value,
    weight: Array | None,
    bias: Array | None,
    *arrays: Array | None,
    form: Form,
    width: int,
) -> None:
    row = scratch(width)
    for item in items:
        for x, gate, output in rows(item, batch, heads, length, *arrays):
            normalise_row(row, x, weight, bias, gate, output, form, width)


@Kernel
def _backward(
    items: Iterator[Value],
    batch: Value,
    heads: Value,
    length: Value,
    weight: Array | None,
    bias: Array | None,
    shares: Array | None,
    *arrays: Array | None,
    form: Form,
    width: int,
) -> None:
    row, d_row = scratch(width), scratch(width)
    for item in items:
        for x, gate, d_output, d_x, d_gate in rows(item, batch, heads, length, *arrays):
            factor = _standardise(row, x, gate, form, width)
            alone, along = _Sum(width), _Sum(width)
            for start, size in blocks(width):
                normal, d = row[start].load(size) * factor, d_output[start].load(size) * float(form.scale)
                if gate is not None and form.gate == "after":
                    d = _through_gate(d, _affine(normal, weight, bias, start), gate[start], d_gate[start])
                if shares is not None:
                    shares[item, 0, start].add(d * normal)
                    if bias is not None:
                        shares[item, 1, start].add(d)
                d_row[start].store(d := _affine(d, weight, None, start))
                alone.add(d)
                along.add(d * normal)
            # The norm ignores a change of the row's length, and of its mean if it is centred.
            shift, stretch = alone.total() * (1 / width) if form.centred else 0.0, along.total() * factor * (1 / width)
            for start, size in blocks(width):
                d = (d_row[start].load(size) - shift - row[start].load(size) * stretch) * factor
                if gate is not None and form.gate == "before":
                    d = _through_gate(d, x[start].load(size), gate[start], d_gate[start])
                d_x[start].store(d)
