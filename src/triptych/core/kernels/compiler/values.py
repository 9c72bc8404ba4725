"""Defines the numbers that a kernel computes with: scalars and vectors of floats, integers or booleans."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from triptych.core.kernels.compiler.llvm import ir

FLOAT, BOOL, INT32, INT64 = ir.FloatType(), ir.IntType(1), ir.IntType(32), ir.IntType(64)
_PROMOTION = [BOOL, INT32, INT64, FLOAT]

current_builder: ContextVar[ir.IRBuilder] = ContextVar("current_builder")
"""Records the kernel that is being compiled."""
builder = current_builder.get

Number: TypeAlias = "Value | float"


def _arithmetic(on_floats: str, on_integers: str) -> Callable[[Number, Number], "Value"]:
    def operate(left: Number, right: Number) -> "Value":
        left, right = alike(left, right)
        if left.kind == FLOAT:  # A product and a sum may become one instruction. Nothing else is reordered.
            return Value(getattr(builder(), on_floats)(left.code, right.code, flags=["contract"]), left.width)
        return Value(getattr(builder(), on_integers)(left.code, right.code), left.width)

    return operate


def _comparison(symbol: str) -> Callable[[Number, Number], "Value"]:
    def compare(left: Number, right: Number) -> "Value":
        left, right = alike(left, right)
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        on_integers = builder().icmp_unsigned if left.kind == BOOL else builder().icmp_signed
        return Value((on_floats if left.kind == FLOAT else on_integers)(symbol, left.code, right.code), left.width)

    return compare


def _swapped(operate: Callable[[Number, Number], "Value"]) -> Callable[[Number, Number], "Value"]:
    return lambda right, left: operate(left, right)


class Value:
    """Stands for a scalar or a vector. Operators broadcast and promote as torch's do, but `//` and `%` are C's."""

    def __init__(self, code: ir.Value, width: int = 0) -> None:
        self.code, self.kind = code, code.type.element if width else code.type
        self.width = width
        """Counts a vector's lanes, and is 0 for a scalar. `code` has more of them, unless this is a power of two."""

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __truediv__ = _arithmetic("fsub", "sub"), _arithmetic("fdiv", "")
    __rsub__, __rtruediv__ = _swapped(__sub__), _swapped(__truediv__)
    __floordiv__, __mod__ = _arithmetic("", "sdiv"), _arithmetic("", "srem")
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.code), self.width) if self.kind == FLOAT else 0 - self

    def __invert__(self) -> "Value":
        return self ^ (True if self.kind == BOOL else -1)

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.kind == FLOAT else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it is compiled: use `when` or `where`.")

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(builder().extract_element(self.code, as_value(lane).code))

    def to(self, kind: ir.Type) -> "Value":
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self != 0
        if FLOAT in (kind, self.kind):
            cast = "fptosi" if self.kind == FLOAT else "uitofp" if self.kind == BOOL else "sitofp"
        else:
            cast = "trunc" if kind.width < self.kind.width else "zext" if self.kind == BOOL else "sext"
        return Value(getattr(builder(), cast)(self.code, shaped(kind, self.width)), self.width)

    def view(self, kind: ir.Type) -> "Value":
        """Reads the same bits as another kind of number."""
        return Value(builder().bitcast(self.code, shaped(kind, self.width)), self.width)

    def broadcast(self, width: int) -> "Value":
        if width == self.width:
            return self
        assert not self.width, f"Vectors of {self.width} and {width} lanes do not match."
        single = builder().insert_element(shaped(self.kind, 1)(ir.Undefined), self.code, INT32(0))
        return Value(single, 1).shuffle([0] * width)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Picks lanes from this vector followed by `other`."""
        spare = power_of_two(self.width) - self.width
        order = _constants([lane if lane < self.width else lane + spare for lane in lanes])
        return Value(builder().shuffle_vector(self.code, (self if other is None else other).code, order), len(lanes))

    def sum(self) -> "Value":
        if not self.width:
            return self
        terms = where(lanes(self.width, spare=-1) >= 0, self, 0.0).code
        return Value(call(f"llvm.vector.reduce.fadd.{_suffix(self)}", FLOAT, FLOAT(-0.0), terms, flags=["reassoc"]))

    def any(self) -> "Value":
        if not self.width:
            return self
        return Value(
            call(f"llvm.vector.reduce.or.{_suffix(self)}", BOOL, (self & (lanes(self.width, spare=-1) >= 0)).code)
        )

    def all(self) -> "Value":
        return ~(~self).any()


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def shaped(kind: ir.Type, width: int) -> ir.Type:
    """Pads a vector to a power of two, since LLVM breaks any other into scalars wherever it outlives a branch."""
    return ir.VectorType(kind, power_of_two(width)) if width else kind


def _constants(numbers: Sequence[int], spare: int = 0) -> ir.Constant:
    return shaped(INT32, len(numbers))([*numbers, *[spare] * (power_of_two(len(numbers)) - len(numbers))])


def as_value(number: Number, width: int = 0) -> Value:
    if not isinstance(number, Value):
        integer = INT32 if abs(number) < 2**31 else INT64
        number = Value((BOOL if isinstance(number, bool) else integer if isinstance(number, int) else FLOAT)(number))
    return number.broadcast(width) if width else number


def alike(*numbers: Number) -> list[Value]:
    """Gives the numbers one kind and one width."""
    values = [as_value(number) for number in numbers]
    kind, width = max((value.kind for value in values), key=_PROMOTION.index), max(value.width for value in values)
    return [value.to(kind).broadcast(width) for value in values]


def lanes(width: int, spare: int = 0) -> Value:
    """Returns the vector 0, 1, 2 and so on. Its padding holds `spare`."""
    return Value(_constants(range(width), spare), width)


def where(condition: Value, chosen: Number, other: Number) -> Value:
    chosen, other = alike(as_value(chosen, condition.width), other)
    return Value(builder().select(condition.code, chosen.code, other.code), chosen.width)


def rounded_product(left: Number, right: Number) -> Value:
    """Multiplies floats, and rounds before any sum as torch does, so that a comparison of the result agrees with it."""
    left, right = alike(left, right)
    return Value(builder().fmul(left.code, right.code), left.width)


def maximum(value: Number, least: Number) -> Value:
    """Keeps a NaN in `value`, so that a clamp hides no fault."""
    return where(as_value(value) < least, least, value)


def minimum(value: Number, most: Number) -> Value:
    return where(as_value(value) > most, most, value)


def intrinsic(name: str, value: Value) -> Value:
    """Applies one of LLVM's functions of a float, such as `sqrt`."""
    return Value(call(f"llvm.{name}.{_suffix(value)}", value.code.type, value.code), value.width)


def call(name: str, result: ir.Type, *arguments: ir.Value, flags: Any = ()) -> ir.Value:
    module, signature = builder().module, ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments, fastmath=flags)


def _suffix(value: Value) -> str:
    return (f"v{power_of_two(value.width)}" if value.width else "") + value.kind.intrinsic_name
