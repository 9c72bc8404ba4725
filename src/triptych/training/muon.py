"""Muon (Jordan et al., 2024), and a CPU's kernel for its small matrices, where torch's time goes on the calls."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from triptych.core.kernels.compiler import machine
from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, loop
from triptych.core.kernels.compiler.functions import sqrt
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import multiply, widest_row
from triptych.core.kernels.compiler.values import Value, maximum, minimum, where
from triptych.core.kernels.fused import suits_kernel
from triptych.training.acceleration import gather, shard_of

_MOMENTUM = 0.95
_STEPS, _A, _B, _C = 5, 3.4445, -4.7750, 2.0315
"""Each Newton-Schulz step takes a singular value s to As + Bs³ + Cs⁵."""
_LEAST_NORM = 1e-7
_MOST_PRODUCTS = 2**21
"""The kernel has one thread, so a matrix with a costlier Gram matrix is left to torch."""


class Muon(Optimizer):
    """The update is scaled to the size of AdamW's (Liu et al., 2025), so that the two can share a rate.

    A convolution counts as a matrix with a row for each filter.
    """

    def __init__(self, groups: list[dict[str, Any]], *, bf16: bool = False) -> None:
        """`bf16` is exact enough for the update, and a GPU always takes it. Most CPUs are slow at it."""
        super().__init__(groups, {})
        self.bf16 = bf16

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append((weight, weight.grad, self._momentum(weight)))
            for shape, alike in by_shape.items():
                rows, columns = shape[0], shape[1:].numel()
                kept, rate = 1 - group["lr"] * group["weight_decay"], group["lr"] * 0.2 * max(rows, columns) ** 0.5
                if _is_for_kernel([tensor for triple in alike for tensor in triple], rows, columns):
                    for weight, gradient, momentum in alike:
                        _step_matrix(1, 0, weight, gradient, momentum, rows, columns, float(kept), float(rate))
                        torch.autograd.graph.increment_version(weight)
                else:
                    _step_alike(alike, kept, rate, self.bf16)

    def _momentum(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(weight)
        return state["momentum"]


def _step_alike(alike: list[tuple[Any, Tensor, Tensor]], kept: float, rate: float, bf16: bool) -> None:
    """Updates weights of one shape, given their gradients and momenta. Under FSDP2, every rank does this in full."""
    nesterov = [gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM) for _, gradient, momentum in alike]
    updates = orthogonalise(torch.stack([gather(matrix).flatten(1) for matrix in nesterov]), bf16)
    for (weight, _, _), update in zip(alike, updates, strict=True):
        weight.mul_(kept).add_(shard_of(update.reshape(weight.shape), weight), alpha=-rate)


def orthogonalise(matrices: Tensor, bf16: bool) -> Tensor:
    """Brings the singular values of (count, rows, columns) near 1, by Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if is_tall else matrices).to(torch.bfloat16 if bf16 or matrices.is_cuda else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=_LEAST_NORM)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.mT if is_tall else x).to(matrices.dtype)


def _is_for_kernel(tensors: list[Tensor], rows: int, columns: int) -> bool:
    return (
        rows * columns * min(rows, columns) <= _MOST_PRODUCTS
        and suits_kernel(*tensors)
        and all(x.dtype == torch.float32 and x.is_contiguous() and x.shape == tensors[0].shape for x in tensors)
        and machine.has("avx2")
    )


@Kernel
def _step_matrix(
    items: Iterator[Value],
    weight: Array,
    gradient: Array,
    momentum: Array,
    rows: Value,
    columns: Value,
    kept: Value,
    rate: Value,
) -> None:
    """Does what `_step_alike` does, for one weight. X is kept tall, so that no product needs a transposed copy."""
    weight, gradient, momentum = (Array(x.address, x.dtype, [columns, 1]) for x in (weight, gradient, momentum))
    tile = widest_row() // 2
    # Zeros pad X to whole tiles, so one kernel serves every shape.
    long, short = (maximum(rows, columns) + 7) & -8, (minimum(rows, columns) + tile - 1) & -tile
    x, product, gram, factor = scratch(long, short), scratch(long, short), scratch(short, short), scratch(short, short)
    as_weight = Array(x.address, x.dtype, [where(rows < columns, 1, short), where(rows < columns, short, 1)])

    def vectors(height: Value) -> Iterator[tuple[Value, Value]]:
        for row in loop(height):
            for column in loop(0, short, tile):
                yield row, column

    def times(target: Array, left: Array, right: Array, height: Value, depth: Value) -> None:
        for column in loop(0, short, tile):
            multiply(target.at(0, column), left, right.at(0, column), height, depth, tile)

    for _ in items:
        for place in vectors(long):
            x[place].store(0.0, tile)
        squares = Variable(0.0)
        for row in loop(rows):
            for column in loop(columns):
                new, old = gradient[row, column].load(), momentum[row, column].load()
                momentum[row, column].store(mean := old + (new - old) * (1 - _MOMENTUM))
                as_weight[row, column].store(nesterov := new + (mean - new) * _MOMENTUM)
                squares.value += nesterov * nesterov
        scale = 1 / maximum(sqrt(squares.value), _LEAST_NORM)
        for place in vectors(long):
            x[place].store(x[place].load(tile) * scale)
        for _ in loop(_STEPS):
            times(gram, x.T, x, short, long)
            times(factor, gram, gram, short, short)
            for place in vectors(short):
                factor[place].store(gram[place].load(tile) * _B + factor[place].load(tile) * _C)
            times(product, x, factor, long, short)
            for place in vectors(long):
                x[place].store(x[place].load(tile) * _A + product[place].load(tile))
        for row in loop(rows):
            for column in loop(columns):
                weight[row, column].store(weight[row, column].load() * kept - as_weight[row, column].load() * rate)
