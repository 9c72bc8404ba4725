"""Computes `token_loss.loss_and_gradients` on a CPU in one call, for a table that stays in the cache."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from triptych.core.kernels.compiler import machine
from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, loop, when
from triptych.core.kernels.compiler.functions import exp, log
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import fill, multiply
from triptych.core.kernels.compiler.values import Value, lanes, maximum, where
from triptych.core.kernels.fused import suits_kernel

_LARGEST_TABLE, _WIDEST = 2**16, 256
_TOKENS, _LANES = 32, 16
_SLAB, _MOST_SLABS = 512, 32
"""Each slab of tokens sums its own gradient for the table, so the number of threads changes no bit."""


def suits(features: Tensor, table: Tensor, targets: Tensor, precision: torch.dtype) -> bool:
    return (
        table.numel() <= _LARGEST_TABLE
        and table.shape[1] <= _WIDEST
        and suits_kernel(features, table)
        and features.dtype == table.dtype == precision == torch.float32
        and (targets.is_cpu and targets.dtype == torch.int64)
        and features.shape == (*targets.shape, table.shape[1])
        and machine.has("avx2")
    )


def loss_and_gradients(
    features: Tensor, table: Tensor, targets: Tensor, ignored: int, smoothing: float, trains_table: bool
) -> tuple[Tensor, Tensor, Tensor]:
    count, (vocabulary, width) = len(targets), table.shape
    slabs = min(math.ceil(count / _SLAB), _MOST_SLABS)
    losses, feature_gradient = features.new_empty(slabs), features.new_empty(count, width)
    table_gradients = table.new_empty(slabs, vocabulary, width) if trains_table else None
    inputs = slabs, count, features, table, table.T, targets, ignored, float(smoothing)
    outputs = losses, feature_gradient, table_gradients
    _kernel(slabs, count // slabs * table.numel(), *inputs, *outputs, vocabulary=vocabulary, width=width)
    loss = losses.sum()
    if loss.isnan() and ((targets != ignored) & ((targets < 0) | (targets >= vocabulary))).any():
        raise IndexError(f"A target is outside the vocabulary of {vocabulary} tokens.")
    return loss, feature_gradient, table.new_empty(0) if table_gradients is None else table_gradients.sum(0)


@Kernel
def _kernel(
    items: Iterator[Value],
    slabs: Value,
    count: Value,
    features: Array,
    table: Array,
    columns: Array,
    targets: Array,
    ignored: Value,
    smoothing: Value,
    losses: Array,
    d_features: Array,
    d_tables: Array | None,
    *,
    vocabulary: int,
    width: int,
) -> None:
    """Gathers a tile of the tokens that count at a time. A target that is no token makes the loss NaN."""
    x, d_x, logits = scratch(_TOKENS, width), scratch(_TOKENS, width), scratch(_TOKENS, vocabulary + _LANES)
    space = scratch(2 * _TOKENS)
    places = Array(space.address, torch.int64, [1])
    for slab in items:
        first, stop = count * slab // slabs, count * (slab + 1) // slabs
        held, loss = Variable(first * 0), Variable(0.0)
        fill(x, 0, _TOKENS, width)
        if d_tables is not None:
            fill(d_tables[slab], 0, vocabulary, width)
        for token in loop(first, stop):
            target = targets[token].load()
            d_features[token].store(0.0, width)
            is_known = (target >= 0) & (target < vocabulary)
            loss.value = where(is_known | (target == ignored), loss.value, math.nan)
            with when(is_known & (target != ignored)):
                x[held.value].store(features[token].load(width))
                places[held.value].store(token)
                held.value += 1
            with when((held.value == _TOKENS) | (token + 1 == stop)):
                multiply(logits, x, columns, held.value, width, vocabulary)
                tile_loss = Variable(0.0)
                for row in loop(held.value):
                    own = targets[places[row].load()].load()
                    tile_loss.value += _cross_entropy(logits[row], own, smoothing, vocabulary)
                loss.value += tile_loss.value
                multiply(d_x, logits, table, held.value, vocabulary, width)
                for row in loop(held.value):
                    d_features[places[row].load()].store(d_x[row].load(width))
                if d_tables is not None:
                    multiply(d_tables[slab], logits.T, x, vocabulary, held.value, width, add=True)
                held.value = 0
        losses[slab].store(loss.value)


def _cross_entropy(logits: Array, target: Value, smoothing: Value, vocabulary: int) -> Value:
    """Returns one token's loss, and overwrites its logits with their gradient."""
    logits[vocabulary].store(-math.inf, _LANES)
    peaks, sums, weights = Variable(-math.inf, _LANES), Variable(0.0, _LANES), Variable(0.0, _LANES)
    for start in loop(0, vocabulary, _LANES):
        values = logits[start].load(_LANES)
        peaks.value = maximum(peaks.value, values)
        sums.value += where(lanes(_LANES) < vocabulary - start, values, 0.0)
    peak = peaks.value
    for half in (8, 4, 2, 1):
        peak = maximum(peak, peak.shuffle([lane ^ half for lane in range(_LANES)]))
    lead = peak[0] - (1 - smoothing) * logits[target].load()
    lead -= where(smoothing > 0, smoothing * sums.value.sum() / vocabulary, 0.0)
    for start in loop(0, vocabulary, _LANES):
        logits[start].store(values := exp(logits[start].load(_LANES) - peak))
        weights.value += values
    total = weights.value.sum()
    for start in loop(0, vocabulary, _LANES):
        logits[start].store(logits[start].load(_LANES) * (1 / total) - smoothing / vocabulary)
    logits[target].add(smoothing - 1)
    return lead + log(total)
