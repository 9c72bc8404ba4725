"""Gives a kernel its memory: the tensors that it is called with, and scratch space of its own."""

import math
from collections.abc import Sequence
from contextvars import ContextVar

import torch

from triptych.core.kernels.compiler import machine
from triptych.core.kernels.compiler.control import POINTER
from triptych.core.kernels.compiler.llvm import ir
from triptych.core.kernels.compiler.values import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Number,
    Value,
    as_value,
    builder,
    call,
    power_of_two,
    shaped,
    where,
)

_BYTE, _HALF, _CACHE_LINE = ir.IntType(8), ir.IntType(16), 64
STORED_AS = {torch.float32: FLOAT, torch.bfloat16: _HALF, torch.bool: _BYTE, torch.int32: INT32, torch.int64: INT64}

allocations: ContextVar[list[ir.Value]] = ContextVar("allocations")
"""Lists the scratch space that the kernel frees at its end."""


class Array:
    """Points into a tensor. Indexing moves along the leading axes, and the last axis is contiguous.

    Nothing checks bounds: whoever calls a kernel checks the shapes. bf16 is read as fp32, and rounded when written.
    """

    def __init__(self, address: ir.Value, dtype: torch.dtype, strides: Sequence[Value | int]) -> None:
        self.address, self.dtype, self.strides = address, dtype, strides

    def __getitem__(self, index: Value | int | tuple[Value | int, ...]) -> "Array":
        indices = index if isinstance(index, tuple) else (index,)
        return Array(self.at(*indices).address, self.dtype, self.strides[len(indices) :])

    def at(self, *indices: Number) -> "Array":
        """Returns the part that starts at these indices, and keeps every axis."""
        address = self.address
        for index, stride in zip(indices, self.strides[: len(indices)], strict=True):
            offset = index * stride if isinstance(index, Value) or index else 0
            address = builder().gep(address, [as_value(offset).to(INT64).code], source_etype=STORED_AS[self.dtype])
        return Array(address, self.dtype, self.strides)

    def unless(self, condition: Value, other: "Array") -> "Array":
        """Points at `other` where the condition holds. That is read in this array's dtype, which suits zeros."""
        return Array(builder().select(condition.code, other.address, self.address), self.dtype, self.strides)

    @property
    def T(self) -> "Array":
        """Swaps a matrix's axes. Only scalars can then be loaded from it."""
        return Array(self.address, self.dtype, self.strides[::-1])

    def load(self, width: int = 0) -> Value:
        """Reads a vector of `width` lanes, or a scalar."""
        kind = STORED_AS[self.dtype]
        code = builder().load(self.address, typ=ir.VectorType(kind, width) if width else kind, align=1)
        value = Value(_resized(code, power_of_two(width)) if width else code, width)
        if self.dtype == torch.bfloat16:
            return (value.to(INT32) << 16).view(FLOAT)
        return Value(builder().trunc(value.code, shaped(BOOL, width)), width) if self.dtype == torch.bool else value

    def store(self, number: Number, width: int = 0) -> None:
        value = as_value(number, width)
        code = (_rounded_to_bf16(value) if self.dtype == torch.bfloat16 else value.to(STORED_AS[self.dtype])).code
        builder().store(_resized(code, value.width) if value.width else code, self.address, align=1)

    def add(self, value: Value) -> None:
        self.store(self.load(value.width) + value)

    def prefetch(self, width: int) -> None:
        """Asks for a row early. The CPU does not foresee rows that lie far apart, as one head's do."""
        row = Array(self.address, self.dtype, [1])
        for start in range(0, width, _CACHE_LINE // self.dtype.itemsize):
            call("llvm.prefetch.p0", ir.VoidType(), row[start].address, INT32(0), INT32(3), INT32(1))


def _resized(vector: ir.Value, width: int) -> ir.Value:
    """Cuts a vector short, or pads it with zeros, so that no load or store reaches past a row."""
    if width == vector.type.count:
        return vector
    order = ir.VectorType(INT32, width)([min(lane, vector.type.count) for lane in range(width)])
    return builder().shuffle_vector(vector, vector.type(None), order)


class _BrainFloat(ir.Type):
    """Names LLVM's type for bf16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


def _rounded_to_bf16(value: Value) -> Value:
    if value.width >= 8 and machine.has("avx512bf16"):
        return Value(builder().fptrunc(value.code, shaped(_BrainFloat(), value.width)), value.width).view(_HALF)
    bits = value.view(INT32)
    return where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(_HALF)  # Ties go to even.


def scratch(*shape: Value | int) -> Array:
    """Allocates fp32 space for the current thread. Call it outside every loop and branch."""
    size = as_value(math.prod(shape, start=as_value(4).to(INT64)) + _CACHE_LINE)  # type: ignore[arg-type, operator]
    block = call("malloc", POINTER, size.code)
    allocations.get().append(block)
    slack = -Value(builder().ptrtoint(block, INT64)) & (_CACHE_LINE - 1)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]  # type: ignore[arg-type]
    return Array(builder().gep(block, [slack.code], source_etype=_BYTE), torch.float32, strides)
