"""Runs the recurrence of `mixers/recurrence.py` on a CPU, token by token, with each head's memory S in the L1 cache.

The forward pass keeps S by rows of keys, so that reading it sums whole vectors. The backward pass keeps it transposed,
for the same reason. It stores no S for each token: it rebuilds them from checkpoints, one chunk at a time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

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
WIDEST = 512
"""A row of S is one vector, and wider ones take too long to compile."""


class Widths(NamedTuple):
    key: int
    value: int
    decay: int
    """This is the keys' width for a decay in each channel, and 0 for a scalar."""


def fits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor | None,
    skip: Tensor | None,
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
        and max(keys, values) <= WIDEST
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
    output, last = (
        heads_side_by_side(value.shape, value.dtype),
        torch.empty(batch, heads, widths.key, widths.value, dtype=torch.float32),
    )
    error = None if beta is None else torch.empty(value.shape, dtype=torch.float32)
    tensors = query, key, value, log_decay, beta, memory, output, last, error
    _forward(
        batch * heads,
        length * widths.key * widths.value,
        heads,
        length,
        fastest,
        reverse,
        skip,
        *tensors,
        widths=widths,
    )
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
    found = [
        None if x is None else heads_side_by_side(x.shape, x.dtype)
        for x in (query, key, value, log_decay, beta, memory)
    ]
    d_skip = None if skip is None else torch.empty(batch, heads, 1, dtype=torch.float32)
    tensors = query, key, value if error is None else error, log_decay, beta, memory, *gradients, *found, d_skip
    cost = 4 * length * widths.key * widths.value
    _backward(batch * heads, cost, -(-length // _CHUNK), heads, length, fastest, reverse, skip, *tensors, widths=widths)
    return *found, None if d_skip is None else d_skip.sum((0, 2))


def _widths(key: Tensor, value: Tensor, log_decay: Tensor | None) -> Widths:
    width = key.shape[-1]
    return Widths(width, value.shape[-1], 0 if log_decay is None or log_decay.shape[-1] == 1 else width)


class _Head:
    """Holds one head's part of each input, and reads its tokens in the order of the scan."""

    def __init__(self, item: Value, shared: tuple[Any, ...], widths: Widths) -> None:
        heads, self.length, self.fastest, self.reverse, skip, *arrays = shared
        self.widths, self.skip = widths, skip and skip[item % heads].load()
        parts: list[Any] = [array and array[item // heads, item % heads] for array in arrays]
        self.query, self.key, self.value, self.log_decay, self.beta, self.first, *self.rest = parts

    def place(self, step: Value) -> Value:
        return where(self.reverse != 0, self.length - 1 - step, step)

    def decay(self, t: Value) -> Value | None:
        return self.log_decay and exp(maximum(self.log_decay[t].load(self.widths.decay), self.fastest))

    def prefetch(self, step: Value, like_keys: list[Array], like_values: list[Array]) -> None:
        t = self.place(step)
        for array in [*like_keys, self.log_decay] if self.widths.decay else like_keys:
            array[t].prefetch(self.widths.key)
        for array in like_values:
            array[t].prefetch(self.widths.value)


class Token(NamedTuple):
    """Holds what one token gives one head. The decay is a scalar or a vector, and no logarithm."""

    query: Value
    key: Value
    value: Array
    decay: Value | None = None
    beta: Value | None = None
    skip: Value | None = None


class Memory:
    """Holds S, with a row for each key channel."""

    def __init__(self, keys: int, values: int) -> None:
        self.keys, self.values, self.matrix = keys, values, scratch(keys, values)
        self.query, self.key, self.decay = (scratch(keys) for _ in range(3))

    def advance(self, token: Token, output: Array, error: Array | None = None) -> None:
        """Forgets, corrects, writes and reads. The delta rule's v - kᵀS goes into `error`."""
        self.query.store(token.query)
        self.key.store(token.key)
        if token.decay is not None:
            self.decay.store(token.decay)

        def faded(row: Value | int, column: Value | int, width: int) -> Value:
            kept = self.matrix[row, column].load(width)
            return kept if token.decay is None else kept * self.decay[row if token.decay.width else 0].load()

        # Each column of S is a recurrence of its own.
        for column, width in blocks(self.values, widest_row()):
            written = token.value[column].load(width)
            if token.beta is not None:
                wrong = Variable(written)
                for top, count in blocks(self.keys):
                    rows = [top + n for n in range(count)]
                    wrong.value -= total([self.key[row].load() * faded(row, column, width) for row in rows])
                if error is not None:
                    error[column].store(wrong.value)
                written = token.beta * wrong.value
            read = Variable(0.0 if token.skip is None else token.skip * written, width)
            for top, count in blocks(self.keys):
                terms = []
                for row in (top + n for n in range(count)):
                    new = faded(row, column, width) + self.key[row].load() * written
                    self.matrix[row, column].store(new)
                    terms.append(self.query[row].load() * new)
                read.value += total(terms)
            output[column].store(read.value)


@Kernel
def _forward(items: Iterator[Value], *shared: Any, widths: Widths) -> None:
    keys, values, _ = widths
    memory = Memory(keys, values)
    for item in items:
        head = _Head(item, shared, widths)
        output, last, error = head.rest
        if head.first is None:
            fill(memory.matrix, 0, keys, values)
        else:
            copy(memory.matrix, head.first, keys, values)
        for step in loop(head.length):
            t = head.place(step)
            head.prefetch(step + _AHEAD, [head.query, head.key], [head.value, output])
            gates = head.decay(t), head.beta and head.beta[t].load(), head.skip
            token = Token(head.query[t].load(keys), head.key[t].load(keys), head.value[t], *gates)
            memory.advance(token, output[t], error and error[t])
        copy(last, memory.matrix, keys, values)


class _Gradients:
    """Holds S and its gradient, each with a row for each value channel, and moves them a token at a time.

    With the delta rule, the head's `value` holds the errors that the forward pass kept.
    """

    def __init__(self, widths: Widths) -> None:
        self.widths = widths
        self.memory, self.d_memory = scratch(widths.value, widths.key), scratch(widths.value, widths.key)
        self.written, self.d_read, self.d_error, self.d_skips = (scratch(widths.value) for _ in range(4))

    def start(self, head: _Head) -> None:
        self.head, (keys, values, _) = head, self.widths
        self.d_output, d_last, self.d_query, self.d_key, self.d_value, self.d_log_decay, self.d_beta = head.rest[:7]
        if head.first is None:
            fill(self.memory, 0, values, keys)
        else:
            transpose(self.memory, head.first, keys, values)
        transpose(self.d_memory, d_last, keys, values)
        self.d_skips.store(0.0, values)

    def _load_written(self, t: Value) -> None:
        value = self.head.value[t].load(self.widths.value)
        self.written.store(value if self.head.beta is None else value * self.head.beta[t].load())

    def advance(self, t: Value, faded: Array | None = None) -> None:
        """Takes S one token further. With `faded`, it keeps S after the decay there, and finds the query's gradient."""
        keys, values, _ = self.widths
        k, decay, d_q = self.head.key[t].load(keys), self.head.decay(t), Variable(0.0, keys)
        self._load_written(t)
        if faded is not None:
            self.d_read.store(self.d_output[t].load(values))
        for top, count in blocks(values):
            terms = []
            for row in (top + n for n in range(count)):
                old = self.memory[row].load(keys) if decay is None else self.memory[row].load(keys) * decay
                self.memory[row].store(new := old + self.written[row].load() * k)
                if faded is not None:
                    faded[row].store(old)
                    terms.append(self.d_read[row].load() * new)
            if terms:
                d_q.value += total(terms)
        if faded is not None:
            self.d_query[t].store(d_q.value)

    def retreat(self, t: Value, faded: Array) -> None:
        """Takes the gradient of S back through one token's read, write, correction and decay."""
        head, (keys, values, _) = self.head, self.widths
        q, k, decay = head.query[t].load(keys), head.key[t].load(keys), head.decay(t)
        self._load_written(t)
        self.d_read.store(self.d_output[t].load(values))
        d_k, d_decay, d_b = Variable(0.0, keys), Variable(0.0, keys), Variable(0.0)
        for top, count in blocks(values):
            rows = [top + n for n in range(count)]
            d_rows = [self.d_memory[row].load(keys) + self.d_read[row].load() * q for row in rows]
            d_k.value += total([d_row * self.written[row].load() for row, d_row in zip(rows, d_rows, strict=True)])
            d_v = sums([d_row * k for d_row in d_rows])
            if head.beta is not None:
                d_b.value += (d_v * head.value[t, top].load(count)).sum()
                self.d_error[top].store(d_v := d_v * head.beta[t].load())
            self.d_value[t, top].store(d_v if head.skip is None else d_v + head.skip * self.d_read[top].load(count))
            corrections, decays = [], []
            for row, d_row in zip(rows, d_rows, strict=True):
                if head.beta is not None:
                    d_row = d_row - self.d_error[row].load() * k
                    corrections.append(self.d_error[row].load() * faded[row].load(keys))
                if decay is not None:
                    decays.append(d_row * faded[row].load(keys))
                self.d_memory[row].store(d_row if decay is None else d_row * decay)
            if corrections:
                d_k.value -= total(corrections)
            if decays:
                d_decay.value += total(decays)
        self.d_key[t].store(d_k.value)
        if head.skip is not None:
            self.d_skips.add(self.d_read.load(values) * self.written.load(values))
        if head.beta is not None:
            self.d_beta[t].store(d_b.value)
        if decay is not None:
            is_clamped = head.log_decay[t].load(self.widths.decay) < head.fastest
            found = d_decay.value if self.widths.decay else d_decay.value.sum()
            self.d_log_decay[t].store(where(is_clamped, 0.0, found))


@Kernel
def _backward(items: Iterator[Value], chunks: Value, *shared: Any, widths: Widths) -> None:
    keys, values, _ = widths
    checkpoints, faded, state = scratch(chunks, values, keys), scratch(_CHUNK, values, keys), _Gradients(widths)
    for item in items:
        state.start(head := _Head(item, shared, widths))
        for chunk in loop(chunks):
            copy(checkpoints[chunk], state.memory, values, keys)
            for step in loop(chunk * _CHUNK, minimum(chunk + 1, chunks - 1) * _CHUNK):
                head.prefetch(step + _AHEAD, [head.key], [head.value])
                state.advance(head.place(step))
        for chunk in loop(chunks - 1, -1, -1):
            start, stop = chunk * _CHUNK, minimum((chunk + 1) * _CHUNK, head.length)
            copy(state.memory, checkpoints[chunk], values, keys)
            for step in loop(start, stop):
                state.advance(head.place(step), faded[step - start])
            for step in loop(stop - 1, start - 1, -1):
                like_keys = [head.query, head.key, state.d_query, state.d_key]
                head.prefetch(step - _CHUNK, like_keys, [head.value, state.d_output, state.d_value])
                state.retreat(head.place(step), faded[step - start])
        d_first, d_skip = head.rest[7:]
        if d_first is not None:
            transpose(d_first, state.d_memory, values, keys)
        if d_skip is not None:
            d_skip.store(state.d_skips.load(values).sum())
