"""Decides whether a GPU kernel may run. Some cards and compilers give wrong gradients, so each is checked first."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from triptych._support.private_torch import is_transformed
from triptych.core.kernels.fused import wants_kernels
from triptych.errors import InputError

logger = logging.getLogger(__name__)

_LIMITS = {"bfloat16": 3e-2, "float16": 1e-2, "tf32": 1e-2, "float32": 1e-3}
"""Each bounds ‖found - expected‖ / ‖expected‖, for every output and gradient."""
_NEGLIGIBLE = 1e-4
"""A tensor this much smaller than the typical one is zero but for rounding, as is the gradient of a constant bias."""
_PLAIN = "The slower plain form"

Result = TypeVar("Result")
Results = dict[str, Tensor]
"""Holds the outputs and gradients of one pass, by name."""


class Kernel(NamedTuple):
    """Identifies one compiled kernel, which gets a verdict of its own."""

    name: str
    device: torch.device
    precision: str
    heads: int
    widths: tuple[int, int]
    variant: Hashable = None

    def __str__(self) -> str:
        return f"{self.name} in {self.precision}, at widths {self.widths[0]} and {self.widths[1]} on {self.device}"


class Verdict(NamedTuple):
    is_trusted: bool
    evidence: str


verdicts: dict[Kernel, Verdict] = {}
"""Holds what this process has found out about each kernel that it was asked for."""
_said: set[str] = set()
_wishes_for_plain_forms: list[None] = []


def is_on_gpu(x: Tensor) -> bool:
    """This is the only test of the device, so that everything behind it can be tested on a CPU."""
    return x.is_cuda


def reset() -> None:
    """Forgets the verdicts and the notes, so that each kernel is checked again."""
    verdicts.clear()
    _said.clear()


@contextmanager
def without_gpu_kernels() -> Iterator[None]:
    """Keeps the process off the GPU kernels within the block.

    That includes other threads, since on a GPU checkpointing repeats a pass in the thread of the backward pass.
    """
    _wishes_for_plain_forms.append(None)
    try:
        yield
    finally:
        _wishes_for_plain_forms.pop()


def outside_graphs(function: Callable[..., Result], *arguments: Any) -> Result | None:
    """Calls `function` eagerly even in a compiled model, or returns None where only the plain form will do."""
    if torch.compiler.is_exporting():
        return None
    # As a decorator, `disable` would import the compiler at start-up, which takes seconds.
    call = torch.compiler.disable(_if_allowed) if torch.compiler.is_compiling() else _if_allowed
    return call(function, *arguments)


def _if_allowed(function: Callable[..., Result], *arguments: Any) -> Result | None:
    if _wishes_for_plain_forms or not wants_kernels():
        return None
    if is_transformed():
        say_once("No Triton kernel runs under torch.func or a mode of torch's, such as a default device.")
        return None
    if torch.are_deterministic_algorithms_enabled():
        # Triton picks its block sizes by timing them, and FlexAttention adds some gradients in any order.
        say_once("A deterministic run uses no Triton kernels, since their rounding can differ from run to run.")
        return None
    return function(*arguments)


def say_once(note: str, level: int = logging.INFO) -> None:
    if note not in _said:
        _said.add(note)
        logger.log(level, note)


def precision_of(dtype: torch.dtype) -> str:
    is_rounded = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if is_rounded else str(dtype).removeprefix("torch.")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def is_trusted(kernel: Kernel, run_both: Callable[[], tuple[Results, Results]], stand_in: str = _PLAIN) -> bool:
    """Checks a kernel the first time that it is asked for. `run_both` gives its results, and then the plain form's."""
    if kernel not in verdicts:
        try:
            with _apart_from_the_run(kernel.device):
                name, error = largest_error(*run_both())
        except (InputError, torch.OutOfMemoryError):
            raise  # Neither is the kernel's fault, and a verdict must not depend on the free memory.
        except Exception as failure:
            turn_down(kernel, describe_error(failure), stand_in)
        else:
            evidence = f"{name} is off by {error:.1e}, and the limit is {_LIMITS[kernel.precision]:.0e}"
            if error <= _LIMITS[kernel.precision]:
                verdicts[kernel] = Verdict(True, evidence)
            else:
                turn_down(kernel, evidence, stand_in)
    return verdicts[kernel].is_trusted


def turn_down(kernel: Kernel, evidence: str, stand_in: str = _PLAIN) -> None:
    verdicts[kernel] = Verdict(False, evidence)
    say_once(f"{kernel}, failed its check: {evidence}. {stand_in} takes its place.", logging.WARNING)


def describe_error(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


def with_gradients(outputs: Results, inputs: Mapping[str, Tensor]) -> Results:
    """Adds the gradient of each input, along a direction that is the same in every call and every dtype."""
    generator, ends = torch.Generator().manual_seed(1), list(outputs.values())
    directions = [draw(generator, *end.shape).to(end) for end in ends]
    found = torch.autograd.grad(ends, list(inputs.values()), directions, materialize_grads=True)
    return outputs | {f"the gradient of {name}": gradient for name, gradient in zip(inputs, found, strict=True)}


def draw(generator: torch.Generator, *shape: int) -> Tensor:
    """Draws normal numbers that bf16 holds exactly, so that both forms get the same ones."""
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").bfloat16().float()


@contextmanager
def _apart_from_the_run(device: torch.device) -> Iterator[None]:
    """Leaves the random streams alone, and hides the check from autocast and from activation checkpointing.

    Checkpointing counts the tensors that a pass saves, and the pass that it repeats has no check in it.
    """
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def largest_error(found: Results, expected: Results) -> tuple[str, float]:
    """Names the result with the largest relative error, and gives that error. NaN counts as infinite."""
    sizes = {name: tensor.detach().double().norm() for name, tensor in expected.items()}
    typical, errors = torch.stack(list(sizes.values())).median(), {}
    for name, size in sizes.items():
        gap = (found[name].detach().double() - expected[name].detach().double()).norm()
        error = gap / (size if size > _NEGLIGIBLE * typical else typical)
        errors[name] = float(error.nan_to_num(torch.inf, torch.inf)) if gap != 0 else 0.0
    return max(errors.items(), key=lambda item: item[1])
