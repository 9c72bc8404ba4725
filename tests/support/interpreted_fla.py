"""Runs flash-linear-attention's real kernels under Triton's interpreter, and prints the verdict on each as JSON.

TRITON_INTERPRET=1 python -m tests.support.interpreted_fla DTYPE
"""

import json
import sys

import numpy as np
import torch
import triton.language as tl
from triton.runtime import autotuner, interpreter

from tests.support.no_gpu import import_library
from triptych._support.hardware import tf32
from triptych.core.kernels.cuda import gate, recurrence
from triptych.core.mixers.recurrence import stepwise


class Counter(int):
    """A compiled loop counts in tensors, which have this method. The interpreter counts in Python's integers."""

    def to(self, dtype):
        return tl.full([], int(self), dtype)


def widened(x):
    """The interpreter keeps bf16 as raw bits, and would compute with them as integers."""
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def narrowed(x):
    bits = torch.from_numpy(np.array(x.data, np.float32)).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def complete_interpreter():
    """Adds what the library's kernels need: bf16 arithmetic that rounds to nearest, and tuning without a clock."""
    builder = interpreter.InterpreterBuilder
    dot, binary, cast = builder.create_dot, builder.binary_op, builder.cast_impl

    def binary_op(self, left, right, operation):
        result = binary(self, widened(left), widened(right), operation)
        return narrowed(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def cast_impl(self, x, dtype):
        return narrowed(widened(x)) if dtype.scalar == tl.bfloat16 else cast(self, widened(x), dtype)

    builder.create_dot = lambda self, left, right, *rest: dot(self, widened(left), widened(right), *rest)
    builder.binary_op, builder.cast_impl = binary_op, cast_impl
    builder.create_fneg = lambda self, x: self.binary_op(x, x, lambda left, _: -left)
    builder.get_bf16 = lambda self, value: narrowed(self.get_fp32(value))
    autotuner.Autotuner._bench = lambda *arguments, **named: [0.0] * 3
    import_library()
    for name, module in list(sys.modules.items()):
        if name.startswith("fla."):
            module.range = lambda *bounds: map(Counter, range(*bounds))


if __name__ == "__main__":
    complete_interpreter()
    gate.is_on_gpu = lambda x: True
    query, value = (torch.zeros(1, 1, 40, width, dtype=getattr(torch, sys.argv[1])) for width in (16, 32))
    with tf32(True):
        for log_decay in (None, torch.zeros(1, 1, 40, 1), torch.zeros(1, 1, 40, 16)):
            for beta in (None, torch.ones(1, 1, 40, 1)):
                recurrence.scan(query, query, value, log_decay, beta, None, stepwise)
    print(json.dumps([[kernel.name, *verdict] for kernel, verdict in gate.verdicts.items()]))
