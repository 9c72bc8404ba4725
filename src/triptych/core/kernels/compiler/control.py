"""Gives a kernel its loops, branches and variables."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from triptych.core.kernels.compiler.llvm import ir
from triptych.core.kernels.compiler.values import INT64, Number, Value, as_value, builder

POINTER = ir.PointerType()


class Variable:
    """Holds a value that changes within a loop or a branch. LLVM keeps it in registers."""

    def __init__(self, start: Number, width: int = 0) -> None:
        start = as_value(start, width)
        self.kind, self.width, self.type = start.kind, start.width, start.code.type
        with builder().goto_entry_block():
            self.slot = builder().alloca(self.type)
        self.value = start

    @property
    def value(self) -> Value:
        return Value(builder().load(self.slot, typ=self.type), self.width)

    @value.setter
    def value(self, new: Number) -> None:
        builder().store(as_value(new, self.width).to(self.kind).code, self.slot)


def loop(start: Number, stop: Value | int | None = None, step: int = 1) -> Iterator[Value]:
    """Acts as `range` does while the kernel runs. Python goes through the body once, and must not leave it early."""
    index, end = Variable(as_value(0 if stop is None else start).to(INT64)), start if stop is None else stop
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch((index.value < end if step > 0 else index.value > end).code, body, after)
    builder().position_at_end(body)
    yield index.value
    index.value += step
    builder().branch(test)
    builder().position_at_end(after)


def blocks(total: int, size: int = 16) -> Iterator[tuple[Value | int, int]]:
    """Covers `total` places with a loop over whole blocks, and then the rest. Yields each start and its size."""
    whole = total - total % size
    if whole == size:
        yield 0, size
    elif whole:
        for start in loop(0, whole, size):
            yield start, size
    if total > whole:
        yield whole, total - whole


def when(condition: Value) -> AbstractContextManager[object]:
    """Runs the block only where the scalar `condition` holds."""
    return builder().if_then(condition.code)


def either(condition: Value) -> Iterator[bool]:
    """Records a body twice, for a scalar `condition` that holds and for one that does not, and yields which."""
    with builder().if_else(condition.code) as branches:
        for holds, branch in zip((True, False), branches, strict=True):
            with branch:
                yield holds
