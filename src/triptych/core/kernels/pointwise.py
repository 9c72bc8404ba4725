"""Fuses a function that treats each number alone, such as an activation, into one pass each way."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array
from triptych.core.kernels.compiler.control import blocks
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.values import Value
from triptych.core.kernels.evaluation import Evaluation
from triptych.core.kernels.formula import Step, Trace
from triptych.core.kernels.fused import Fused, suits_kernel
from triptych.core.kernels.rows import rows, rows_like, shared_out


class Pointwise(Fused):
    """Compiles `function`, which is also the plain form. It takes the input's channels cut into so many `parts`."""

    def __init__(self, function: Callable[..., Tensor], parts: int = 1) -> None:
        self.function, self.parts = function, parts

    def __call__(self, x: Tensor) -> Tensor:
        is_regular = x.ndim in (3, 4) and x.shape[-1] % self.parts == 0
        return self.run(x) if is_regular and suits_kernel(x) else self.plain(x)

    def plain(self, x: Tensor) -> Tensor:
        return self.function(x) if self.parts == 1 else self.function(*x.chunk(self.parts, dim=-1))

    @cached_property
    def recorded(self) -> tuple[Any, list[Any]]:
        trace = Trace()
        result: Any = self.function(*(trace.input(str(part), float) for part in range(self.parts)))
        return result.step, trace.arguments

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[()]]:
        width, (formula, numbers) = x.shape[-1] // self.parts, self.recorded
        output = rows_like(x if self.parts == 1 else x[..., :width])
        _apply(*shared_out(x), x, None, output, *numbers, formula=formula, parts=self.parts, width=width)
        return output, ()

    def backward(self, gradient: Tensor, x: Tensor) -> tuple[Tensor]:
        width, (formula, numbers) = x.shape[-1] // self.parts, self.recorded
        found = rows_like(x)
        _apply(*shared_out(x), x, gradient, found, *numbers, formula=formula, parts=self.parts, width=width)
        return (found,)


@Kernel
def _apply(
    items: Iterator[Value],
    batch: Value,
    heads: Value,
    length: Value,
    inputs: Array,
    gradients: Array | None,
    outputs: Array,
    *numbers: Value,
    formula: Step,
    parts: int,
    width: int,
) -> None:
    """Writes the function's value or, given the gradients of that, the gradients of its inputs."""
    for item in items:
        for x, gradient, output in rows(item, batch, heads, length, inputs, gradients, outputs):
            for start, size in blocks(width, 32):
                evaluation = Evaluation({str(n): x[n * width + start].load(size) for n in range(parts)}, numbers)
                if gradient is None:
                    output[start].store(evaluation[formula])
                else:
                    for part, found in evaluation.gradients(formula, gradient[start].load(size)).items():
                        output[int(part) * width + start].store(found)
