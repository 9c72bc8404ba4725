"""Finds leaks, where a later token changes an earlier output, in one layer or in a whole network."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from triptych._support.hardware import tf32
from triptych.core import KeyValueCache, Stack, Visibility
from triptych.core.kernels.cuda.gate import without_gpu_kernels
from triptych.core.stack import Branch

SHORT = 12
CAUSAL = Visibility(causal=True)
_BUDGET = 4e10
"""One leak test may spend about this many operations."""
_FEWEST_BATCH_CUTS = 8


def network_leaks(network: nn.Module, length: int, device: torch.device | str = "cpu") -> list[str]:
    """Describes each causal stack in which a later token changes an earlier output, in training or evaluation mode.

    Those stacks are moved to `device`. Their weights, buffers and modes, and the random state, stay as they were.
    """
    leaks = []
    for name, stack in network.named_modules():
        if isinstance(stack, Stack) and any(getattr(part, "kind", None) == "decoder" for part in stack.modules()):
            with _keeping_modes(stack), own_randomness(torch.device(device)), unrounded(torch.device(device)):
                leak = _stack_leak(stack.to(device), stack.width, length)
            if leak:
                leaks.append(f"in {name or 'the stack'}, {leak}")
    return leaks


def _stack_leak(stack: Stack, width: int, length: int) -> str | None:
    subject, weight = Subject(stack), next(stack.parameters())
    weights = sum(parameter.numel() for parameter in stack.parameters())

    def cost(tokens: int) -> float:
        return 2 * tokens * weights + len(stack.blocks) * (4 * tokens**2 * (width + 100) + 2e7)

    # The built-in parts have tests of their own, so a few cuts at an affordable length are enough for them.
    is_built_in = all(type(module).__module__.startswith(("triptych.", "torch.")) for module in stack.modules())
    while is_built_in and length > SHORT and cost(length) > _BUDGET / 4:
        length //= 2
    context: tuple[Any, ...] = (None, None)
    for tokens in [length] if is_built_in else sorted({min(tokens, length) for tokens in (SHORT, 67, length)}):
        x, memory = subject.draw(2, 2 if tokens < 100 else 1, tokens, width).to(weight)
        if any(getattr(module, "kind", None) == "cross" for module in stack.modules()):
            context = memory, Visibility(key_mask=torch.ones_like(memory[..., 0], dtype=torch.bool))

        def parallel(x: Tensor, context: tuple[Any, ...] = context) -> Tensor:
            return subject.run(lambda x: stack(x, CAUSAL, *context), x)

        def stepwise(x: Tensor, context: tuple[Any, ...] = context) -> Tensor:
            cache = KeyValueCache()
            return torch.cat([stack(token, CAUSAL, *context, cache) for token in x.split(1, dim=1)], dim=1)

        for training in (False, True):
            stack.train(training)
            # The stack's own dropout cannot leak, but it could hide a leak.
            for module in [stack.dropout, *(part.after for part in stack.modules() if isinstance(part, Branch))]:
                module.eval()
            if leak := find_leak(subject, parallel, None if is_built_in else stepwise, [x], cost(tokens), 1e-4):
                return f"a later token changes an earlier output ({leak}, {mode_of(stack)} at length {tokens})"
    return None


def batch_leak(
    network: nn.Module, outputs: Callable[[Tensor], Tensor], tokens: Tensor, precision: torch.dtype
) -> str | None:
    """Tests a whole network on real (batch, tokens) ids, as it trains in `precision` and as it is scored in fp32.

    That finds what a stack on random vectors does not show: a leak outside it, or in large batches, or in some steps.
    """
    subject, device, length = Subject(network), tokens.device, tokens.shape[1]
    chance = random.Random(0)
    cost = 4 * tokens.numel() * sum(parameter.numel() for parameter in network.parameters())
    cuts = chance.sample(range(1, length), min(length - 1, max(_FEWEST_BATCH_CUTS, int(_BUDGET / cost))))
    shuffled = tokens.flatten()[chance.sample(range(tokens.numel()), tokens.numel())].view_as(tokens)

    def run(given: Tensor, seed: int, cut: int) -> Tensor:
        with torch.autocast(device.type, precision, enabled=is_half):
            return subject.run(torch.no_grad()(outputs), given, seed=seed)[:, :cut].flatten(2).float()

    with _keeping_modes(network), own_randomness(device), unrounded(device):
        for training in (False, True):
            network.train(training)
            is_half = training and precision != torch.float32
            for seed, cut in enumerate(cuts):
                expected = run(tokens, seed, cut)
                found = run(torch.cat([tokens[:, :cut], shuffled[:, cut:]], dim=1), seed, cut)
                tolerance = (0.1 if is_half else 1e-3) * max(1.0, float(expected.square().mean().sqrt()))
                # Rounding can flip a choice, as of an expert, in one row. A leak shows in many.
                gap, place = (found - expected).abs().amax(2).quantile(0.75, dim=0, interpolation="lower").max(0)
                if gap > tolerance and run(tokens, seed, cut).equal(expected):
                    where = f"by {float(gap):.2g} at position {int(place)}, {mode_of(network)} on a training batch"
                    return f"in the network, a later token changes an earlier output ({where})"
    return None


@contextmanager
def unrounded(device: torch.device) -> Iterator[None]:
    """Turns off TF32, a CPU's bf16 products, the caller's autocast, and the GPU kernels that have their own check.

    A chunked recurrence scales early tokens by later ones and back, so coarse rounding would pass for a leak.
    """
    with tf32(False), torch.autocast(device.type, enabled=False), without_gpu_kernels():
        yield


@contextmanager
def _keeping_modes(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


class Subject:
    """Runs a module again and again from one state, random draws included, so that only its inputs differ."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._inputs = module, torch.Generator().manual_seed(1)

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._inputs)

    def redrawn(self, x: Tensor, start: int, dim: int = -2) -> Tensor:
        kept, rest = x.tensor_split([start], dim)
        return torch.cat([kept, 3 * self.draw(*rest.shape).to(x)], dim)

    def run(self, function: Callable[..., Tensor], *inputs: Tensor, seed: int = 0) -> Tensor:
        """Calls `function` with a fixed seed, and then restores the module. Gradients are on only in training mode."""
        attributes = [
            (part, dict(vars(part)), dict(part.named_buffers(recurse=False))) for part in self.module.modules()
        ]
        for part, _, buffers in attributes:
            for name, buffer in buffers.items():
                setattr(part, name, buffer.clone())
        seed_all(seed, inputs[0].device)
        try:
            with torch.set_grad_enabled(training := self.module.training):
                leaves = (
                    x if x.requires_grad or not x.is_floating_point() else x.detach().requires_grad_(training)
                    for x in inputs
                )
                return function(*leaves)
        finally:
            for part, before, buffers in attributes:
                vars(part).clear()
                vars(part).update(before)
                for name in dict(part.named_buffers(recurse=False)) | buffers:
                    setattr(part, name, buffers.get(name))


def find_leak(
    subject: Subject,
    parallel: Callable[..., Tensor],
    stepwise: Callable[..., Tensor] | None,
    inputs: Sequence[Tensor],
    cost: float,
    tolerance: float,
) -> str | None:
    """Redraws the inputs from a cut on, and looks for a change in the outputs before it. Tokens are dimension -2.

    A cut at every position would take a pass of `cost` operations for each. But `stepwise` is given one token at a
    time, so it cannot see the future, and only the positions where it differs from the `parallel` pass need a cut.
    """
    length, expected = inputs[0].shape[-2], parallel(*inputs).detach()
    tolerance *= max(1.0, float(expected.float().nan_to_num(0, 0, 0).square().mean().sqrt()))

    def gaps(found: Tensor) -> Tensor:
        return (found.detach() - expected).nan_to_num(0).abs().movedim(-2, 0).flatten(1).amax(1)

    cuts, is_repeatable = [1, length // 2, length - 1], True
    if stepwise:
        is_repeatable = bool(gaps(parallel(*inputs)).max() <= tolerance / 10)
        suspicion = torch.full([length], torch.inf)
        with suppress(Exception):  # A class need not support a cache.
            suspicion = gaps(subject.run(torch.no_grad()(stepwise), *inputs)).float().cpu()
        suspects = (suspicion[:-1] > min(tolerance, 1e-3)).nonzero()[:, 0].tolist()
        shuffled = random.Random(0).sample(suspects, len(suspects))
        cuts += [place + 1 for place in [*suspects[:1], int(suspicion.argmax()), *shuffled]]
    for cut in [cut for cut in dict.fromkeys(cuts) if 0 < cut < length][: max(5, int(_BUDGET / cost))]:
        if is_repeatable:
            gap, place = gaps(parallel(*(subject.redrawn(x, cut) for x in inputs)))[:cut].max(0)
            if gap > tolerance:
                return f"by up to {float(gap):.2g} at position {int(place)}"
        elif subject.module.training:
            # No seed controls this module's randomness, so two passes cannot be compared. A gradient needs only one.
            leaves = [x.detach().requires_grad_() for x in inputs]
            early = parallel(*leaves)[..., :cut, :]
            gradients = torch.autograd.grad(early, leaves, subject.draw(*early.shape).to(early), materialize_grads=True)
            if any(gradient[..., cut:, :].abs().max() > tolerance for gradient in gradients):
                return f"through the gradient before position {cut}"
    return None


def mode_of(module: nn.Module) -> str:
    return "in training mode" if module.training else "in evaluation mode"


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def own_randomness(device: torch.device | None = None) -> Iterator[None]:
    device = device or torch.device("cpu")
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed_all(0, device)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
