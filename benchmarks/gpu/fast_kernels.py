"""flash-linear-attention's and FlexAttention's kernels: each must pass a run's own check, and match on a long input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.parts import Checks, Failed, Setup, Skipped, within
from triptych._support.hardware import tf32
from triptych.core import CoreConfig, FlexStep, Visibility
from triptych.core.kernels.cuda import flex, gate, recurrence
from triptych.core.mixers.recurrence import chunked
from triptych.core.positions import Alibi, LearnedBias

LIMITS = {"fp32": 1e-3, "tf32": 2e-2, "bf16": 5e-2}
"""Each bounds ‖found - expected‖ / ‖expected‖, for every output and gradient."""
RECURRENCES = {
    "linear": (None, False),
    "decay": ("head", False),
    "gla": ("channel", False),
    "delta": (None, True),
    "gated-delta": ("head", True),
    "kda": ("channel", True),
}
"""Says whether there is a decay for each head or each channel, and whether the delta rule is on."""
_WIDTHS = ((32, 32), (64, 128))
_BATCH, _HEADS, _TOKENS, _REHEARSED_TOKENS = 3, 4, 1025, 145
"""Either length is a square of patches and a class token, and ends in a partial block."""
_CORE = CoreConfig(width=64 * _HEADS, heads=_HEADS, backend="explicit")


class Learned(FlexStep):
    """Has a learned score function, and a mask that differs between heads."""

    def __init__(self, core: CoreConfig) -> None:
        super().__init__(core)
        self.table = torch.nn.Parameter(torch.randn(core.heads, 8))

    def score_mod(self, score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return 5.0 * (score / 5.0).tanh() + self.table[head, (query - key).abs() % 8]

    def mask_mod(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query - key).abs() % (head + 2) != 1


def recurrences(setup: Setup, name: str) -> Checks:
    return {
        f"{precision}, widths {widths[0]} and {widths[1]}": partial(compare_recurrence, setup, name, precision, widths)
        for precision, widths in product(("bf16", "tf32"), setup.some(_WIDTHS))
    }


def flex_attention(setup: Setup, name: str) -> Checks:
    return {precision: partial(compare_flex, setup, name, precision) for precision in ("bf16", "fp32")}


def compare_recurrence(setup: Setup, name: str, precision: str, widths: tuple[int, int]) -> str:
    require_kernels(setup)
    if not recurrence.IS_INSTALLED:
        raise Skipped("flash-linear-attention is missing: run pip install -e '.[fla]'")
    (decay, has_beta), shape = RECURRENCES[name], (_BATCH, _HEADS, _tokens(setup))
    drawn = {
        "the queries": torch.randn(*shape, widths[0]),
        "the keys": F.normalize(torch.randn(*shape, widths[0]), dim=-1),
        "the values": torch.randn(*shape, widths[1]),
        "the log decays": -torch.rand(*shape, 1 if decay == "head" else widths[0]) / 10 if decay else None,
        "β": torch.rand(*shape, 1) if has_beta else None,
        "the first memory": torch.randn(*shape[:2], *widths),
    }
    leaves = {name: x.to(setup.device).requires_grad_() for name, x in drawn.items() if x is not None}
    inputs = [leaves.get(name) for name in drawn]

    def outputs(scan: Callable[..., Any]) -> gate.Results | None:
        found = scan(*inputs)
        return found and dict(zip(("the output", "the last memory"), found, strict=True))

    fast = partial(outputs, lambda *inputs: recurrence.scan(*inputs, chunked))
    return compare(setup, precision, fast, partial(outputs, chunked), leaves)


def compare_flex(setup: Setup, name: str, precision: str) -> str:
    require_kernels(setup)
    tokens, step = _tokens(setup), (Learned if name == "functions" else FlexStep)(_CORE).to(setup.device)
    visibility = _visibility(name, tokens, setup.device)
    sizes = {"the queries": tokens - 9 * (name == "cached"), "the keys": tokens, "the values": tokens}
    inputs = {
        name: torch.randn(_BATCH, _HEADS, size, _CORE.head_width, device=setup.device, requires_grad=True)
        for name, size in sizes.items()
    }
    weights = torch.nn.ModuleDict({"step": step, "bias": visibility.position_bias}).named_parameters()
    plain = gate.without_gpu_kernels()(step)

    def fast() -> gate.Results | None:
        output = flex.attend(*inputs.values(), visibility, step.score_mod, step.mask_mod, plain)
        return None if output is None else {"the output": output}

    def expected() -> gate.Results:
        return {"the output": plain(*inputs.values(), visibility)}

    return compare(setup, precision, fast, expected, inputs | dict(weights))


def _visibility(name: str, tokens: int, device: str) -> Visibility:
    learned, side = LearnedBias(_CORE).to(device), int(tokens**0.5)
    torch.nn.init.normal_(learned.table, std=0.1)
    lengths = torch.tensor([[tokens], [tokens // 2], [0]], device=device)  # The last row sees no key at all.
    padded = Visibility(torch.arange(tokens, device=device) < lengths)
    return {
        "functions": replace(padded, causal=True),
        "window": replace(padded, window=40, global_tokens=1),
        "image": Visibility(window=3, grid=(side, side), global_tokens=1, position_bias=learned),
        "cached": Visibility(causal=True, position_bias=Alibi(_CORE).to(device)),
    }[name]


def _tokens(setup: Setup) -> int:
    return _REHEARSED_TOKENS if setup.is_rehearsal else _TOKENS


def require_kernels(setup: Setup) -> None:
    if not gate.is_on_gpu(torch.empty(0, device=setup.device)):
        raise Skipped("it is for GPUs")


@contextmanager
def in_precision(setup: Setup, precision: str) -> Iterator[None]:
    with tf32(precision == "tf32"), torch.autocast(setup.device, torch.bfloat16, enabled=precision == "bf16"):
        yield


def compare(
    setup: Setup,
    precision: str,
    fast: Callable[[], gate.Results | None],
    plain: Callable[[], gate.Results | None],
    leaves: dict[str, Tensor],
) -> str:
    """Fails unless `fast` gets a kernel, and then matches `plain` in fp32, in outputs and gradients."""
    gate.reset()
    with in_precision(setup, precision):
        outputs = fast()
    evidence = "; ".join(f"{kernel.name}: {verdict.evidence}" for kernel, verdict in gate.verdicts.items())
    if not outputs or not any(verdict.is_trusted for verdict in gate.verdicts.values()):
        raise Failed(f"a run would use the plain form. {evidence or 'No kernel was tried.'}")
    found = gate.with_gradients(outputs, leaves)
    with in_precision(setup, "fp32"), gate.without_gpu_kernels():
        expected = gate.with_gradients(plain(), leaves)
    name, error = gate.largest_error(found, expected)
    return f"{within({name: error}, LIMITS[precision])}. In a run's own check of {evidence}"
