"""Records a function of scalars that is written with torch's operators, such as a `score_mod`, for a kernel to run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Step = tuple[Any, ...]
"""A step is an operation's name and its operands, which are earlier steps. Equal formulas are equal tuples."""

_SYNONYMS = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"},
    **{"logical_and": "and", "logical_or": "or", "logical_xor": "xor", "logical_not": "not", "invert": "not"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not"},
    **{"remainder": "mod", "floor_divide": "floordiv", "clamp_min": "clamp"},
    **{"max": "maximum", "min": "minimum", "log_sigmoid": "logsigmoid", "absolute": "abs", "clip": "clamp"},
}
_OF_FLOATS = {"exp", "log", "log1p", "sqrt", "tanh", "sigmoid", "softplus", "gelu"}
_ARITHMETIC = {"add": 2, "sub": 2, "mul": 2, "maximum": 2, "minimum": 2, "neg": 1, "abs": 1}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_LOGIC = {"and": 2, "or": 2, "xor": 2, "not": 1}
_ROUNDED_OTHERWISE = _OF_FLOATS - {"sqrt"}
_DEEPEST, _LARGEST = 100, 5000
_KINDS = [bool, int, float]
_TABLE_KINDS = {torch.bool: bool, torch.int32: int, torch.int64: int, torch.float32: float, torch.bfloat16: float}


class Untraceable(Exception):
    """Says that a function does something that no kernel does. Its plain form then runs."""


class Trace:
    """Collects the numbers and tensors that a function refers to. They may change without a new kernel."""

    def __init__(self) -> None:
        self.arguments: list[Tensor | float] = []
        self.has_gradients = torch.is_grad_enabled()
        self.owners: dict[Step, int] = {}
        """Gives the size of each input by which the kernel's work is shared out, in order: the batch and the heads."""

    def input(self, name: str, kind: type, owns: int | None = None) -> "Symbol":
        if owns is not None:
            self.owners["input", name] = owns
        return Symbol(self, kind, ("input", name), is_continuous=kind is float)

    def symbol(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        if isinstance(value, Tensor):
            return self.look_up(value, ())
        if type(value) not in _KINDS:
            raise Untraceable(type(value).__name__)
        if isinstance(value, bool):
            return Symbol(self, bool, ("constant", bool, value))
        self.arguments.append(value)
        is_small = isinstance(value, int) and abs(value) < 2**24
        return Symbol(self, type(value), ("small" if is_small else "number", len(self.arguments) - 1))

    def look_up(self, table: Tensor, indices: tuple[Any, ...]) -> "Symbol":
        """Records `table[indices]`. The kernel gets the table as (batch, heads, rest), so threads share no row."""
        symbols = [self.symbol(index) for index in indices]
        is_plain = (
            type(table) in (Tensor, torch.nn.Parameter)
            and table.dtype in _TABLE_KINDS
            and table.is_cpu
            and table.numel()
        )
        if not is_plain or len(symbols) != table.ndim or any(symbol.kind is not int for symbol in symbols):
            raise Untraceable("indexing")
        steps: list[Step] = [symbol.step for symbol in symbols]
        for place, (owner, size) in enumerate(self.owners.items()):
            if owner not in steps:
                table, steps = table[..., None].expand(*table.shape, size), [*steps, owner]
            table = table.movedim(steps.index(owner), place).narrow(place, 0, size)
            steps.insert(place, steps.pop(steps.index(owner)))
        owners = len(self.owners)
        axes = [(step, self.symbol(size).step) for step, size in zip(steps[owners:], table.shape[owners:], strict=True)]
        self.arguments.append(table.reshape(*self.owners.values(), -1))
        return Symbol(self, _TABLE_KINDS[table.dtype], ("table", len(self.arguments) - 1, *axes), symbols)


def _operator(name: str, *, swapped: bool = False) -> Callable[..., "Symbol"]:
    return lambda *operands: _apply(name, *(operands[::-1] if swapped else operands))


def _in_place(name: str) -> Callable[..., "Symbol"]:
    def update(target: "Symbol", other: Any) -> "Symbol":
        if (result := _apply(name, target, other)).kind is not target.kind:
            raise Untraceable(f"{name} in place, into another dtype")
        vars(target).update(vars(result))  # As in torch, every name for the target sees the change.
        return target

    return update


class Symbol:
    """Stands in for a tensor of no dimensions."""

    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_operator, ("add", "sub", "mul", "div", "pow"))
    __floordiv__, __mod__, __and__, __or__, __xor__ = map(_operator, ("floordiv", "mod", "and", "or", "xor"))
    __lt__, __le__, __gt__, __ge__, __neg__, __abs__ = map(_operator, ("lt", "le", "gt", "ge", "neg", "abs"))
    __radd__, __rmul__, __rand__, __ror__, __invert__ = map(_operator, ("add", "mul", "and", "or", "not"))
    __rsub__, __rtruediv__, __rpow__ = (_operator(name, swapped=True) for name in ("sub", "div", "pow"))
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_in_place, ("add", "sub", "mul", "div", "pow"))
    __ifloordiv__, __imod__, __iand__, __ior__, __ixor__ = map(_in_place, ("floordiv", "mod", "and", "or", "xor"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))  # type: ignore[assignment]
    device = torch.device("cpu")

    def __init__(
        self, trace: Trace, kind: type, step: Step, operands: Sequence["Symbol"] = (), is_continuous: bool = False
    ) -> None:
        self.trace, self.kind, self.step = trace, kind, step
        self.depth: int = 1 + max((x.depth for x in operands), default=0)
        self.size: int = 1 + sum(x.size for x in operands)
        self.is_continuous: bool = is_continuous or any(x.is_continuous for x in operands)
        """It depends on a score, which lands on no threshold exactly."""
        self.is_rounded: bool = step[0] in _ROUNDED_OTHERWISE or any(x.is_rounded for x in operands)
        """Its last bits may differ from torch's."""
        if self.is_rounded and kind is not float and not self.is_continuous:
            raise Untraceable("a comparison or a whole number that a power, a logarithm or the like decides")
        if self.depth > _DEEPEST or self.size > _LARGEST:
            raise Untraceable("so long a formula")
        if torch.is_grad_enabled() != trace.has_gradients:
            raise Untraceable("no_grad")

    def clone(self) -> "Symbol":
        return Symbol(self.trace, self.kind, self.step, [self])

    @property
    def dtype(self) -> torch.dtype:
        return {bool: torch.bool, int: torch.int64, float: torch.float32}[self.kind]

    def __bool__(self) -> bool:
        raise Untraceable("a branch")

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda condition, other: _apply("where", condition, self, other)
        return lambda *operands, **options: _apply(name, self, *operands, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return _trace_of(indices).look_up(args[0], indices)
        if function is Tensor.where:
            args = args[1], args[0], *args[2:]
        return _apply(function.__name__.removeprefix("__").removesuffix("__"), *args, **(kwargs or {}))


def _trace_of(operands: tuple[Any, ...]) -> Trace:
    return next(operand.trace for operand in operands if isinstance(operand, Symbol))


def _apply(name: str, *operands: Any, **options: Any) -> Symbol:
    name = _SYNONYMS.get(name, name)
    if name in _COMPOSED:
        return _COMPOSED[name](*operands, **options)
    trace = _trace_of(operands)
    symbols = [trace.symbol(operand) for operand in operands]
    kinds = [symbol.kind for symbol in symbols]
    if options or (kind := _result_kind(name, kinds)) is None:
        raise Untraceable(name)
    if name in _OF_FLOATS or name == "div":
        symbols = [_cast(symbol, torch.float32) for symbol in symbols]
    return Symbol(trace, kind, (name, *(symbol.step for symbol in symbols)), symbols)


def _result_kind(name: str, kinds: list[type]) -> type | None:
    count, widest = len(kinds), max(kinds, key=_KINDS.index)
    if (name in _OF_FLOATS and count == 1) or (name == "div" and count == 2):
        return float
    if _ARITHMETIC.get(name) == count and widest is not bool:
        return widest
    if (name in _COMPARISONS and count == 2) or (_LOGIC.get(name) == count and widest is bool):
        return bool
    return max(kinds[1:], key=_KINDS.index) if name == "where" and count == 3 and kinds[0] is bool else None


def _cast(x: Symbol, dtype: torch.dtype) -> Symbol:
    kind = {torch.bool: bool, torch.int64: int, torch.float32: float}.get(dtype)
    if kind is None:
        raise Untraceable(str(dtype))
    return x if kind is x.kind else Symbol(x.trace, kind, (kind.__name__, x.step), [x])


def _floor_divide(x: Symbol, divisor: int) -> Symbol:
    """The divisor is compiled in, since a CPU cannot divide vectors of integers."""
    if type(divisor) is not int or divisor <= 0 or x.kind is not int:
        raise Untraceable("//")
    return Symbol(x.trace, int, ("floordiv", x.step, ("constant", int, divisor)), [x])


def _power(base: Any, exponent: Any) -> Symbol:
    if type(exponent) is int and 1 <= exponent <= 4:
        return base.clone() if exponent == 1 else base * _power(base, exponent - 1)
    if type(base) in (int, float) and base > 0 and float in (type(base), exponent.kind):
        return (exponent * exponent.trace.symbol(base).log()).exp()
    raise Untraceable("**")


def _clamp(x: Any, min: Any = None, max: Any = None) -> Symbol:
    x = x if min is None else _apply("where", x <= min, min, x)
    return x if max is None else _apply("where", x >= max, max, x)


def _gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "none":
        return Symbol(x.trace, float, ("gelu", x.float().step), [x])
    return x * (x * (1.5957691216057308 + 0.07135481627260025 * x * x)).sigmoid()


def _out_of_place(function: Callable[[Symbol], Symbol]) -> Callable[..., Symbol]:
    def apply(x: Symbol, inplace: bool = False) -> Symbol:
        if inplace:
            raise Untraceable("inplace")
        return function(x)

    return apply


_COMPOSED: dict[str, Callable[..., Symbol]] = {
    "to": _cast,
    "float": lambda x: _cast(x, torch.float32),
    "long": lambda x: _cast(x, torch.int64),
    "floordiv": _floor_divide,
    "mod": lambda x, divisor: x - _floor_divide(x, divisor) * divisor,
    "pow": _power,
    "square": lambda x: x * x,
    "exp2": lambda x: _power(2.0, x),
    "log2": lambda x: x.log() * 1.4426950408889634,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sign": lambda x: _apply("where", x < 0, -1, x > 0).to(x.dtype),
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "masked_fill": lambda x, mask, value: _apply("where", mask, value, x).to(x.dtype),
    "relu": _out_of_place(lambda x: _apply("where", x <= 0, 0, x)),
    "silu": _out_of_place(lambda x: x * x.sigmoid()),
    "logsigmoid": lambda x: -(-x).softplus(),
    "gelu": _gelu,
}
"""These operations are written in terms of the others."""
