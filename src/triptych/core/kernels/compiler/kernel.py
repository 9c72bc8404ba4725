"""Makes a kernel of a Python function: it is compiled at its first call, for that call's dtypes and options."""

import gc
import hashlib
import inspect
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

import torch

from triptych.core.kernels.compiler import machine
from triptych.core.kernels.compiler.arrays import Array, allocations
from triptych.core.kernels.compiler.control import POINTER, Variable, loop
from triptych.core.kernels.compiler.llvm import ir
from triptych.core.kernels.compiler.values import FLOAT, INT64, Value, builder, call, current_builder

_WORTH_A_THREAD = 2**17
"""A thread gets at least about this many operations, since waking it takes microseconds."""
_NUMBERS = {int, float, bool, type(None)}
_compiling = threading.Lock()


class Kernel:
    """Wraps `body(items, *arguments, **options)`, whose loop over `items` is shared out among the threads.

    Tensors arrive as `Array`, numbers as `Value`, and None as it is. Options are constants in the compiled code.
    An item's result must not depend on which others its thread has, so that the number of threads changes no bit.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        self.version = hashlib.sha256(Path(inspect.getfile(body)).read_bytes()).hexdigest()
        """A change to the body's file compiles it again, wherever that file lies."""
        self.compiled: dict[Any, tuple[int, Callable[..., bytes]]] = {}

    def __call__(self, items: int, cost: int, *arguments: Any, **options: Any) -> None:
        """Runs so many items, each of which takes about `cost` operations."""
        kinds: list[Any] = []
        words: list[float] = []
        copies = []
        for argument in arguments:
            if type(argument) in _NUMBERS:
                kinds.append(type(argument))
                words.append(argument or 0)
                continue
            strides = argument.stride()
            if strides[-1] != 1 and argument.shape[-1] != 1:
                copies.append(argument := argument.contiguous())
                strides = argument.stride()
            kinds.append((argument.dtype, len(strides)))
            words += argument.data_ptr(), *strides
        variant = (*kinds, *options.items())
        address, pack = self.compiled.get(variant) or self._compile(variant, kinds, options)
        machine.parallel_for()(0, items, _WORTH_A_THREAD // (cost + 1) + 1, address, pack(*words))

    def _compile(self, variant: Any, kinds: list[Any], options: dict[str, Any]) -> tuple[int, Callable[..., bytes]]:
        layout = "".join(
            "q" * (1 + kind[1]) if type(kind) is tuple else "d" if kind is float else "q" for kind in kinds
        )
        name = repr((self.version, self.body.__name__, variant))
        with _compiling, _without_collections():
            address = machine.load(name, partial(copy_context().run, self._source, kinds, options))
        self.compiled[variant] = address, struct.Struct(layout).pack
        return self.compiled[variant]

    def _source(self, kinds: list[Any], options: dict[str, Any]) -> str:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64, INT64, POINTER]), machine.ENTRY)
        function.attributes.add("nounwind")
        first, last, block = function.args
        current_builder.set(ir.IRBuilder(function.append_basic_block()))
        allocations.set([])
        builder().branch(start := function.append_basic_block())  # The first block is left to the variables.
        builder().position_at_end(start)
        arguments = list(_unpacked(Array(block, torch.int64, [1]), kinds))
        with _without_denormals():
            self.body(loop(Value(first), Value(last)), *arguments, **options)
        for allocation in allocations.get():
            call("free", ir.VoidType(), allocation)
        builder().ret_void()
        return str(module)


def _unpacked(block: Array, kinds: list[Any]) -> Iterator[Array | Value | None]:
    words = (block[index].load() for index in range(2**16))
    for kind in kinds:
        word = next(words)
        if type(kind) is tuple:
            dtype, axes = kind
            strides = [next(words) for _ in range(axes)]
            yield Array(builder().inttoptr(word.code, POINTER), dtype, [*strides[:-1], 1])
        elif kind is float:
            yield Value(builder().fptrunc(word.view(ir.DoubleType()).code, FLOAT))
        else:
            yield None if kind is type(None) else word


@contextmanager
def _without_collections() -> Iterator[None]:
    """Recording makes so many objects that Python would search the whole heap for garbage, which takes longer."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Counts floats below 1e-38 as zero. A fading memory reaches them, and x86 is many times slower on them."""
    if not machine.has("sse2"):
        yield
        return
    before = Variable(0)
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), before.slot)
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), Variable(before.value | 0x8040).slot)
    yield
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), before.slot)
