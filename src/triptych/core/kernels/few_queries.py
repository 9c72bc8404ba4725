"""Computes attention for a few queries in each of many heads, as beam search asks. Keys lie along the lanes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, loop
from triptych.core.kernels.compiler.functions import exp
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import sums
from triptych.core.kernels.compiler.values import Value, lanes, maximum, minimum, where
from triptych.core.kernels.fused import suits_kernel
from triptych.core.kernels.rows import heads_side_by_side

_LANES, _WIDEST = 16, 128
_MOST_QUERIES, _FEWEST_HEADS = 7, 32
"""More queries are better served in tiles, and fewer heads do not repay the call."""
_LOWEST = torch.finfo(torch.float32).min


def suits(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None) -> bool:
    return (
        not torch.is_grad_enabled()
        and suits_kernel(query, key, value)
        and query.ndim == key.ndim == 4
        and query.shape[2] <= _MOST_QUERIES
        and query.shape[0] * query.shape[1] >= _FEWEST_HEADS
        and query.shape[3] <= _WIDEST
        and key.shape == value.shape == (*query.shape[:2], key.shape[2], query.shape[3])
        and (key_mask is None or (key_mask.dtype == torch.bool and key_mask.shape == (len(key), key.shape[2])))
    )


def attend(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, scale: float) -> Tensor:
    """Every query sees the keys of `key_mask`, or all. It has no gradient."""
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    output = heads_side_by_side(query.shape, value.dtype)
    tensors = query, key, value, key_mask, output
    _attend(batch * heads, queries * keys * width, heads, queries, keys, float(scale), *tensors, width=width)
    return output


@Kernel
def _attend(
    items: Iterator[Value],
    heads: Value,
    queries: Value,
    keys: Value,
    scale: Value,
    query: Array,
    key: Array,
    value: Array,
    key_mask: Array | None,
    output: Array,
    *,
    width: int,
) -> None:
    weights, hidden = scratch(keys + _LANES), scratch(keys + _LANES)
    for item in items:
        owner = item // heads, item % heads
        if key_mask is not None:
            for index in loop(keys):
                hidden[index].store(where(key_mask[owner[0], index].load(), 0.0, 1.0))
        for number in loop(queries):
            asked, peaks = query[owner][number].load(width) * scale, Variable(_LOWEST, _LANES)
            for first in loop(0, keys, _LANES):
                rows = [key[owner][minimum(first + lane, keys - 1)].load(width) * asked for lane in range(_LANES)]
                is_seen = lanes(_LANES) < keys - first
                if key_mask is not None:
                    is_seen &= hidden[first].load(_LANES) == 0
                weights[first].store(scores := where(is_seen, sums(rows), -math.inf))
                peaks.value = maximum(peaks.value, scores)
            peak, totals, mixed = peaks.value, Variable(0.0, _LANES), Variable(0.0, width)
            for half in (8, 4, 2, 1):
                peak = maximum(peak, peak.shuffle([lane ^ half for lane in range(_LANES)]))
            for first in loop(0, keys, _LANES):
                weights[first].store(found := exp(weights[first].load(_LANES) - peak))
                totals.value += found
            for index in loop(keys):
                mixed.value += weights[index].load() * value[owner][index].load(width)
            total = totals.value.sum()
            output[owner][number].store(mixed.value * where(total == 0, 0.0, 1 / total))
