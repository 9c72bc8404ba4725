"""Runs the recurrence of `mixers/recurrence.py` on a CPU, token by token, with each head's memory S in the L1 cache.

The forward pass keeps S by rows of keys, so that reading it sums whole vectors. The backward pass keeps it transposed,
for the same reason. It stores no S for each token: it rebuilds them from checkpoints, one chunk at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array, scratch
from triptych.core.kernels.compiler.control import Variable, blocks, loop
from triptych.core.kernels.compiler.functions import exp
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.matrices import copy, fill, sums, total, transpose, widest_row
from triptych.core.kernels.compiler.values import Value, maximum, minimum, where
from triptych.core.kernels.rows import heads_side_by_side

_CHUNK = 32
_AHEAD = 8
"""Rows are prefetched this many tokens early."""
_WIDEST = 512
"""A row of S is one vector, and wider ones take too long to compile."""


class Widths(NamedTuple):
    key: int
    value: int
    decay: int
    """This is the keys' width for a decay in each channel, and 0 for a scalar."""


def fits(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor | None, beta: Tensor | None, memory: Tensor | None, skip: Tensor | None
) -> bool:
    """Checks every shape, since the kernel checks no bounds."""
    rows, keys, values = value.shape[:-1], key.shape[-1], value.shape[-1]
    return (
        len(rows) == 3
        and query.shape == key.shape == (*rows, keys)
        and (log_decay is None or log_decay.shape in ((*rows, 1), key.shape))
        and (beta is None or beta.shape == (*rows, 1))
        and (memory is None or memory.shape == (*rows[:2], keys, values))
        and (skip is None or (beta is None and skip.shape == rows[1:2]))
        and max(keys, values) <= _WIDEST
    )


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor | None,
    skip: Tensor | None,
    fastest: float,
    reverse: bool,
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor | None]]:
    """Returns the outputs and the last S, and for the delta rule each token's error v - kᵀS."""
    batch, heads, length, _ = value.shape
    widths = _widths(key, value, log_decay)
    output, last = heads_side_by_side(value.shape, value.dtype), torch.empty(batch, heads, widths.key, widths.value, dtype=torch.float32)
    error = None if beta is None else torch.empty(value.shape, dtype=torch.float32)
    tensors = query, key, value, log_decay, beta, memory, output, last, error
    _forward(batch * heads, length * widths.key * widths.value, heads, length, fastest, reverse, skip, *tensors, widths=widths)
    return (output, last), (error,)


def backward(
    gradients: tuple[Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor | None,
    skip: Tensor | None,
    fastest: float,
    reverse: bool,
    error: Tensor | None,
) -> tuple[Tensor | None, ...]:
    batch, heads, length, _ = value.shape
    widths = _widths(key, value, log_decay)
    found = [None if x is None else heads_side_by_side(x.shape, x.dtype) for x in (query, key, value, log_decay, beta, memory)]
    d_skip = None if skip is None else torch.empty(batch, heads, 1, dtype=torch.float32)
    tensors = query, key, value if error is None else error, log_decay, beta, memory, *gradients, *found, d_skip
    cost = 4 * length * widths.key * widths.value
    _backward(batch * heads, cost, heads, length, fastest, reverse, skip, *tensors, widths=widths)
    return *found, None if d_skip is None else d_skip.sum((0, 2))


def _widths(key: Tensor, value: Tensor, log_decay: Tensor | None) -> Widths:
    width = key.shape[-1]
    return Widths(width, value.shape[-1], 0 if log_decay is None or log_decay.shape[-1] == 1 else width)


def _of_head(item: Value, heads: Value, arrays: tuple[Array | None, ...]) -> list[Array]:
    return [array and array[item // heads, item % heads] for array in arrays]  # type: ignore[misc]


@Kernel
def _forward(
    items: Iterator[Value], heads: Value, length: Value, fastest: Value, reverse: Value, skip: Array | None, *arrays: Array, widths: Widths
) -> None:
    memory = scratch(widths.key, widths.value)
    q, k, decay = (scratch(widths.key) for _ in range(3))
    for item in items:
        query, key, value, log_decay, beta, first, output, last, error = _of_head(item, heads, arrays)
        if first is None:
            fill(memory, 0, widths.key, widths.value)
        else:
            copy(memory, first, widths.key, widths.value)
        for step in loop(length):
            t, soon = (where(reverse != 0, length - 1 - n, n) for n in (step, step + _AHEAD))
            for array, width in (query, widths.key), (key, widths.key), (value, widths.value), (output, widths.value):
                array[soon].prefetch(width)
            q.store(query[t].load(widths.key))
            k.store(key[t].load(widths.key))
            if log_decay is not None:
                log_decay[soon].prefetch(widths.decay)
                decay.store(exp(maximum(log_decay[t].load(widths.decay), fastest)))

            def faded(row: Value | int, column: Value | int, width: int) -> Value:
                kept = memory[row, column].load(width)
                return kept if arrays[3] is None else kept * decay[row if widths.decay else 0].load()

            # Each column of S is a recurrence of its own.
            for column, width in blocks(widths.value, widest_row()):
                written = value[t, column].load(width)
                if beta is not None:
                    wrong = Variable(written)
                    for top, count in blocks(widths.key):
                        wrong.value -= total([k[top + n].load() * faded(top + n, column, width) for n in range(count)])
                    error[t, column].store(wrong.value)
                    written = beta[t].load() * wrong.value
                read = Variable(0.0 if skip is None else skip[item % heads].load() * written, width)
                for top, count in blocks(widths.key):
                    terms = []
                    for row in (top + n for n in range(count)):
                        new = faded(row, column, width) + k[row].load() * written
                        memory[row, column].store(new)
                        terms.append(q[row].load() * new)
                    read.value += total(terms)
                output[t, column].store(read.value)
        copy(last, memory, widths.key, widths.value)


@Kernel
def _backward(
    items: Iterator[Value], heads: Value, length: Value, fastest: Value, reverse: Value, skip: Array | None, *arrays: Array, widths: Widths
) -> None:
    K, V = widths.key, widths.value
    chunks = (length + (_CHUNK - 1)) // _CHUNK
    checkpoints, faded = scratch(chunks, V, K), scratch(_CHUNK, V, K)
    memory, d_memory = scratch(V, K), scratch(V, K)
    written, d_read, d_written, d_skips = (scratch(V) for _ in range(4))
    for item in items:
        query, key, error, log_decay, beta, first, d_output, d_last, *found = _of_head(item, heads, arrays)
        d_query, d_key, d_value, d_log_decay, d_beta, d_first, d_skip = found

        def place(step: Value) -> Value:
            return where(reverse != 0, length - 1 - step, step)

        def token(t: Value) -> tuple[Value, Value | None]:
            """Returns the key and the decay, and puts what the token wrote into `written`."""
            written.store(error[t].load(V) if beta is None else error[t].load(V) * beta[t].load())
            return key[t].load(K), log_decay and exp(maximum(log_decay[t].load(widths.decay), fastest))

        def advance(step: Value, kept: Array | None) -> None:
            """Takes S one token further. With `kept`, it notes the faded S there, and finds the query's gradient."""
            t = place(step)
            k, decay = token(t)
            d_q = Variable(0.0, K)
            if kept is not None:
                d_read.store(d_output[t].load(V))
            for top, count in blocks(V):
                terms = []
                for row in (top + n for n in range(count)):
                    old = memory[row].load(K) if decay is None else memory[row].load(K) * decay
                    memory[row].store(new := old + written[row].load() * k)
                    if kept is not None:
                        kept[row].store(old)
                        terms.append(d_read[row].load() * new)
                if terms:
                    d_q.value += total(terms)
            if kept is not None:
                d_query[t].store(d_q.value)

        def retreat(t: Value, kept: Array) -> None:
            """Takes the gradient of S back through one token's read, write, correction and decay."""
            q, (k, decay) = query[t].load(K), token(t)
            d_read.store(d_output[t].load(V))
            d_k, d_decay, d_b = Variable(0.0, K), Variable(0.0, K), Variable(0.0)
            for top, count in blocks(V):
                rows = [top + n for n in range(count)]
                d_rows = [d_memory[row].load(K) + d_read[row].load() * q for row in rows]
                d_k.value += total([d_row * written[row].load() for row, d_row in zip(rows, d_rows, strict=True)])
                d_v = sums([d_row * k for d_row in d_rows])
                if beta is not None:
                    d_b.value += (d_v * error[t, top].load(count)).sum()
                    d_written[top].store(d_v := d_v * beta[t].load())
                if skip is not None:
                    d_v += skip[item % heads].load() * d_read[top].load(count)
                d_value[t, top].store(d_v)
                corrections, decays = [], []
                for row, d_row in zip(rows, d_rows, strict=True):
                    if beta is not None:
                        d_row = d_row - d_written[row].load() * k
                        corrections.append(d_written[row].load() * kept[row].load(K))
                    if decay is not None:
                        decays.append(d_row * kept[row].load(K))
                    d_memory[row].store(d_row if decay is None else d_row * decay)
                if corrections:
                    d_k.value -= total(corrections)
                if decays:
                    d_decay.value += total(decays)
            d_key[t].store(d_k.value)
            if skip is not None:
                d_skips.add(d_read.load(V) * written.load(V))
            if beta is not None:
                d_beta[t].store(d_b.value)
            if log_decay is not None:
                is_clamped = log_decay[t].load(widths.decay) < fastest
                d_log_decay[t].store(where(is_clamped, 0.0, d_decay.value if widths.decay else d_decay.value.sum()))

        if first is None:
            fill(memory, 0, V, K)
        else:
            transpose(memory, first, K, V)
        for chunk in loop(chunks):
            copy(checkpoints[chunk], memory, V, K)
            for step in loop(chunk * _CHUNK, minimum(chunk + 1, chunks - 1) * _CHUNK):
                for array, width in (key, K), (error, V), (log_decay, widths.decay):
                    if array is not None:
                        array[place(step + _AHEAD)].prefetch(width)
                advance(step, None)
        transpose(d_memory, d_last, K, V)
        d_skips.store(0.0, V)
        for chunk in loop(chunks - 1, -1, -1):
            start, stop = chunk * _CHUNK, minimum((chunk + 1) * _CHUNK, length)
            copy(memory, checkpoints[chunk], V, K)
            for step in loop(start, stop):
                advance(step, faded[step - start])
            for step in loop(stop - 1, start - 1, -1):
                for array in (query, key, d_query, d_key, *([log_decay, d_log_decay] if widths.decay else [])):
                    array[place(step - _CHUNK)].prefetch(K)
                for array in (error, d_output, d_value):
                    array[place(step - _CHUNK)].prefetch(V)
                retreat(place(step), faded[step - start])
        if skip is not None:
            d_skip.store(d_skips.load(V).sum())
        if d_first is not None:
            transpose(d_first, d_memory, V, K)
