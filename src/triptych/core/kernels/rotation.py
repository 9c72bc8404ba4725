"""Turns each pair of channels by its own angle, for rotary positions, in one pass each way."""

from collections.abc import Iterator

from torch import Tensor

from triptych.core.kernels.compiler.arrays import Array
from triptych.core.kernels.compiler.control import blocks
from triptych.core.kernels.compiler.kernel import Kernel
from triptych.core.kernels.compiler.values import Value, rounded_product
from triptych.core.kernels.fused import Fused, suits_kernel
from triptych.core.kernels.rows import rows, rows_like, shared_out


class _Rotate(Fused):
    """Takes (batch, heads, tokens, width), the (tokens, width) cosines, and the signed sines for the swapped halves."""

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if suits_kernel(x, cos, sin) and x.shape[2:] == cos.shape == sin.shape and x.shape[-1] % 2 == 0:
            return self.run(x, cos, sin)
        return self.plain(x, cos, sin)

    def plain(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos.to(x.dtype) + x.roll(x.shape[-1] // 2, -1) * sin.to(x.dtype)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> tuple[Tensor, tuple[()]]:
        output, tables = rows_like(x), (table.expand(x.shape[0], -1, -1) for table in (cos, sin))
        _rotate(*shared_out(x), x, *tables, output, half=x.shape[-1] // 2, back=back)
        return output, ()

    def backward(self, gradient: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor]:
        return (self.forward(gradient, cos, sin, back=True)[0],)


rotate = _Rotate()


@Kernel
def _rotate(
    items: Iterator[Value], batch: Value, heads: Value, length: Value, *arrays: Array, half: int, back: bool
) -> None:
    for item in items:
        for x, cos, sin, output in rows(item, batch, heads, length, *arrays):
            for start, size in blocks(half):
                for own, other in (start, start + half), (start + half, start):
                    turned = rounded_product(x[other].load(size), sin[other if back else own].load(size))
                    output[own].store(rounded_product(x[own].load(size), cos[own].load(size)) + turned)
