"""Shares the rows of (batch, tokens, width) or (batch, heads, tokens, width) tensors among a kernel's items."""

from collections.abc import Iterator

import torch
from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array
from triptych.core.kernels.compiler.control import loop
from triptych.core.kernels.compiler.values import Value, minimum

_TOKENS = 64
"""An item has this many tokens. A weight's gradient is summed by item, so its rounding depends on this alone."""


def shared_out(x: Tensor) -> tuple[int, int, int, int, int]:
    """Returns the number of items and the cost of each, then the batch, heads and tokens that `rows` takes."""
    shape = x.shape
    batch, heads, length = shape[0], shape[1] if len(shape) == 4 else 1, shape[-2]
    return -(-batch * length // _TOKENS), 8 * _TOKENS * heads * shape[-1], batch, heads, length


def rows(item: Value, batch: Value, heads: Value, length: Value, *arrays: Array | None) -> Iterator[list[Array]]:
    """Loops over an item's rows, and yields that row of each array."""
    for token in loop(item * _TOKENS, minimum((item + 1) * _TOKENS, batch * length)):
        example, t = token // length, token % length
        for head in loop(heads):
            yield [x and (x[example, head, t] if len(x.strides) == 4 else x[example, t]) for x in arrays]  # type: ignore[misc]


def heads_side_by_side(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates (batch, heads, tokens, width) so that joining the heads copies nothing."""
    _, heads, length, width = shape
    return torch.empty_strided(shape, (length * heads * width, width, heads * width, 1), dtype=dtype)


def rows_like(x: Tensor) -> Tensor:
    """Allocates a result in the layout of `x`, unless that scatters a row. A kernel would write to a copy of that."""
    result = torch.empty_like(x)
    return result if result.stride(-1) == 1 else result.new_empty(x.shape)
