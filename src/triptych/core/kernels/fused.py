"""Chooses between a compiled operation and its plain form, and joins the compiled one to autograd."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from triptych._support.private_torch import has_storage, is_transformed
from triptych.core.kernels.compiler.llvm import IS_INSTALLED

_TENSORS = {Tensor, nn.Parameter}
_DTYPES = (torch.float32, torch.bfloat16)
_uses_kernels = ContextVar("uses_kernels", default=os.environ.get("TRIPTYCH_KERNELS") != "0")


@contextmanager
def plain_forms() -> Iterator[None]:
    """Computes everything in torch's own operators, as `TRIPTYCH_KERNELS=0` does for a whole process."""
    token = _uses_kernels.set(False)
    try:
        yield
    finally:
        _uses_kernels.reset(token)


def wants_kernels() -> bool:
    return _uses_kernels.get()


def suits_kernel(*arguments: Any) -> bool:
    """Tells whether the tensors among these are ordinary fp32 or bf16 ones on a CPU, in ordinary eager code.

    Whatever records or rewrites torch's operators, such as compiling, export, `vmap` or counting, must see them all.
    """
    if torch.compiler.is_compiling() or not (IS_INSTALLED and _uses_kernels.get()) or is_transformed():
        return False
    for x in arguments:
        if isinstance(x, Tensor) and not (
            type(x) in _TENSORS and x.is_cpu and x.dtype in _DTYPES and x.numel() and x.ndim
        ):
            return False
    return True


class Fused:
    """Is one operation in two forms, which a subclass defines. `run` is the compiled form with its gradient.

    `plain(*arguments)` computes it with torch. `forward(*arguments)` returns the same result from a kernel, and a
    tuple of further tensors to keep. `backward(gradient, *arguments, *kept)` returns the gradients of the leading
    arguments. Where the result is a tuple, so is `gradient`.
    """

    plain: Callable[..., Any]
    forward: Callable[..., tuple[Any, tuple[Tensor | None, ...]]]
    backward: Callable[..., tuple[Tensor | None, ...]]

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments) if suits_kernel(*arguments) else self.plain(*arguments)

    def run(self, *arguments: Any) -> Any:
        return _Differentiated.apply(self, *arguments) if torch.is_grad_enabled() else self.forward(*arguments)[0]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Fused, *arguments: Any) -> Any:
        result, kept = operation.forward(*arguments)
        ctx.operation, ctx.others = operation, list(arguments)
        ctx.places = [place for place, x in enumerate(arguments) if type(x) in _TENSORS]
        for place in ctx.places:
            ctx.others[place] = None
        ctx.save_for_backward(*[arguments[place] for place in ctx.places], *kept)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, arguments = ctx.saved_tensors, ctx.others.copy()
        for place, x in zip(ctx.places, saved, strict=False):
            arguments[place] = x
        if torch.is_grad_enabled() or not all(type(x) is Tensor and has_storage(x) for x in gradients):
            return None, *_through_plain_form(ctx.operation, arguments, gradients, ctx.needs_input_grad[1:])
        kept = saved[len(ctx.places) :]
        found = ctx.operation.backward(gradients if len(gradients) > 1 else gradients[0], *arguments, *kept)
        return None, *found, *[None] * (len(arguments) - len(found))


def _through_plain_form(
    operation: Fused, arguments: list[Any], gradients: tuple[Tensor, ...], are_wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """Serves a gradient that is itself differentiated, as for a Hessian or a gradient penalty, or that is batched."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # A view of its own keeps each argument's gradient apart, if one is computed from another or given twice.
        arguments = [x.view_as(x) if is_wanted else x for x, is_wanted in zip(arguments, are_wanted, strict=True)]
        result = operation.plain(*(x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in arguments))
    pairs = zip(result if isinstance(result, tuple) else [result], gradients, strict=True)
    outputs, gradients = zip(*((output, gradient) for output, gradient in pairs if output.requires_grad), strict=True)
    wanted = [x for x, is_wanted in zip(arguments, are_wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=keeps_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in are_wanted]
