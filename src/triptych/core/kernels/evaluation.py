"""Writes a recorded formula into a kernel, and its gradient by the chain rule."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from triptych.core.kernels.compiler import functions
from triptych.core.kernels.compiler.arrays import Array
from triptych.core.kernels.compiler.control import Variable, either, loop, when
from triptych.core.kernels.compiler.values import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Value,
    as_value,
    lanes,
    maximum,
    minimum,
    rounded_product,
    where,
)
from triptych.core.kernels.formula import Step

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(functions, name) for name in ("exp", "log", "log1p", "sqrt", "tanh", "sigmoid", "softplus")},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"div": operator.truediv, "maximum": maximum, "minimum": minimum, "where": where},
    # Positions are 32-bit integers, for speed, and only a product can outgrow them.
    "mul": lambda x, y: rounded_product(x, y) if FLOAT in (x.kind, y.kind) else x.to(INT64) * y,
    "floordiv": lambda x, divisor: where(x < 0, x - divisor + 1, x) // divisor,
    "gelu": lambda x: x * functions.normal_distribution(x),
    "float": lambda x: x.to(FLOAT),
    "int": lambda x: x.to(INT64),
    "bool": lambda x: x.to(BOOL),
}


def _to_the_chosen(d: Value, is_first: Value, is_second: Value) -> tuple[Value, Value]:
    """At a tie each side gets half, as in torch."""
    share = where(is_first, 1.0, where(is_second, 0.0, 0.5))
    return d * share, d * (1 - share)


_DERIVATIVES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "add": lambda d, result, x, y: (d, d),
    "sub": lambda d, result, x, y: (d, -d),
    "mul": lambda d, result, x, y: (d * y, d * x),
    "div": lambda d, result, x, y: (d / y, -d * result / y),
    "neg": lambda d, result, x: (-d,),
    "abs": lambda d, result, x: (where(x > 0, d, where(x < 0, -d, 0.0)),),
    "maximum": lambda d, result, x, y: _to_the_chosen(d, x > y, x < y),
    "minimum": lambda d, result, x, y: _to_the_chosen(d, x < y, x > y),
    "where": lambda d, result, condition, x, y: (None, where(condition, d, 0.0), where(condition, 0.0, d)),
    "exp": lambda d, result, x: (d * result,),
    "log": lambda d, result, x: (d / x,),
    "log1p": lambda d, result, x: (d / (1 + x),),
    "sqrt": lambda d, result, x: (d * 0.5 / result,),
    "tanh": lambda d, result, x: (d * (1 - result * result),),
    "sigmoid": lambda d, result, x: (d * result * (1 - result),),
    "softplus": lambda d, result, x: (d * functions.sigmoid(x),),
    "gelu": lambda d, result, x: (d * (functions.normal_distribution(x) + x * functions.normal_density(x)),),
}
"""Each maps the result's gradient, the result and the operands to the operands' gradients."""


class Evaluation:
    """Computes a formula's steps for one set of inputs, each step once.

    `arguments` are the trace's, with each table narrowed to the current batch row and head. An index outside its table
    reads the nearest entry, and sets `fault`.
    """

    def __init__(self, inputs: Mapping[str, Value], arguments: Sequence[Any], fault: Variable | None = None) -> None:
        self.inputs, self.arguments, self.fault = inputs, arguments, fault
        self.values: dict[Step, Value] = {}
        self.places: dict[Step, Value] = {}

    def __getitem__(self, step: Step) -> Value:
        if step not in self.values:
            self.values[step] = self._compute(step)
        return self.values[step]

    def _compute(self, step: Step) -> Value:
        match step:
            case "input", name:
                return self.inputs[name]
            case "constant", _, value:
                return as_value(value)
            case "number", place:
                return self.arguments[place]
            case "small", place:
                return self.arguments[place].to(INT32)
            case "table", place, *axes:
                self.places[step] = self._flat_index(axes)
                return _gather(self.arguments[place], self.places[step])
        return _OPERATIONS[step[0]](*(self[operand] for operand in step[1:]))

    def _flat_index(self, axes: list[tuple[Step, Step]]) -> Value:
        flat, fault = as_value(0), self.fault
        assert fault is not None
        for index_step, size_step in axes:
            size, index = self[size_step], Variable(self[index_step])
            with when(((index.value < 0) | (index.value >= size)).any()):
                wrapped = where(index.value < 0, index.value + size, index.value)
                fault.value |= ((wrapped < 0) | (wrapped >= size)).any()
                index.value = minimum(maximum(wrapped, 0), size - 1)
            flat = flat * size + index.value
        return flat

    def gradients(self, result: Step, gradient: Value, tables: Sequence[Array | None] = ()) -> dict[str, Value]:
        """Returns the inputs' gradients, and adds those of the tables to `tables`, which parallels the arguments."""
        self[result]
        found, inputs = {result: gradient}, {}
        for step in reversed(list(self.values)):
            if step not in found or self.values[step].kind != FLOAT:
                continue
            if step[0] == "input":
                inputs[step[1]] = found[step]
            elif step[0] == "table" and (table := tables[step[1]]) is not None:
                _scatter_add(table, self.places[step], found[step])
            elif step[0] in _DERIVATIVES:
                parts = _DERIVATIVES[step[0]](found[step], self[step], *(self[operand] for operand in step[1:]))
                for operand, part in zip(step[1:], parts, strict=True):
                    if part is not None:
                        found[operand] = found[operand] + part if operand in found else part
        return inputs


def _patterns(index: Value) -> Iterator[int | None]:
    """Branches on whether the indices rise by 1, fall by 1 or stay, which need no slow gather. None is the rest."""

    def branches(slopes: list[int]) -> Iterator[int | None]:
        for holds in either((index == index[0] + lanes(index.width) * slopes[0]).all()):
            yield from [slopes[0]] if holds else branches(slopes[1:]) if slopes[1:] else [None]

    return branches([1, -1, 0])


def _gather(table: Array, index: Value) -> Value:
    if not (width := index.width):
        return table[index].load()
    found = Variable(table.load(), width)
    for slope in _patterns(index):
        if slope is None:
            for lane in loop(width):
                found.value = where(lanes(width) == lane.to(INT32), table[index[lane]].load(), found.value)
        elif slope == -1:
            found.value = table[index[width - 1]].load(width).shuffle(range(width)[::-1])
        else:
            found.value = table[index[0]].load(width * slope)
    return found.value


def _scatter_add(table: Array, index: Value, value: Value) -> None:
    if not (width := index.width):
        table[index].add(value.sum())
        return
    for slope in _patterns(index):
        if slope is None:
            for lane in loop(width):
                table[index[lane]].add(value[lane])
        elif slope == -1:
            table[index[width - 1]].add(value.shuffle(range(width)[::-1]))
        else:
            table[index[0]].add(value if slope else value.sum())
