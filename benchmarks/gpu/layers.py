"""Whole layers in bf16: with their kernels against their plain forms, and timed beside flash-linear-attention's."""

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gpu.fast_kernels import compare, in_precision, require_kernels
from benchmarks.gpu.parts import Checks, Setup, Skipped
from benchmarks.speed.job import in_turn
from benchmarks.speed.machine import timed
from triptych.core import CoreConfig, Visibility
from triptych.core.kernels.cuda import gate, recurrence
from triptych.core.mixers import build_mixer
from triptych.studies.cost import peak_bytes

RECURRENT = ("linear", "gla", "mamba2", "delta", "gated_delta", "kda", "delta_product")
SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"mixer": name} for name in (*RECURRENT, "forgetting")},
    "alibi": {"positions": "alibi"},
    "window": {"window": 100},
}
PEERS = {"gla": "GatedLinearAttention", "delta": "DeltaNet", "gated_delta": "GatedDeltaNet"}
"""The library's Mamba-2 has kernels only from other packages, so it is left out."""
_WIDTH, _HEADS, _SHAPES = 1024, 8, ((16, 512), (2, 4096))
"""A shape is a batch size and a length."""
_REHEARSED_WIDTH, _REHEARSED_HEADS, _REHEARSED_SHAPES = 128, _HEADS, ((2, 140),)
"""With fewer heads, a gate's gradient is so few numbers that bf16 alone can put it past the limit."""
_CAUSAL = Visibility(causal=True)


def checks(setup: Setup, name: str) -> Checks:
    shapes = _REHEARSED_SHAPES if setup.is_rehearsal else _SHAPES
    timings = {f"{batch} × {tokens:,} tokens": partial(speed, setup, name, batch, tokens) for batch, tokens in shapes}
    return {"against the plain form": partial(agreement, setup, name, *shapes[0])} | timings


def _core(setup: Setup, name: str) -> CoreConfig:
    width, heads = (_REHEARSED_WIDTH, _REHEARSED_HEADS) if setup.is_rehearsal else (_WIDTH, _HEADS)
    return CoreConfig(**{"width": width, "heads": heads, "positions": "none", "bias": False} | SETTINGS[name])


def agreement(setup: Setup, name: str, batch: int, tokens: int) -> str:
    require_kernels(setup)
    if name in RECURRENT and not recurrence.IS_INSTALLED:
        raise Skipped("flash-linear-attention is missing: run pip install -e '.[fla]'")
    core = _core(setup, name)
    layer = build_mixer(core, "decoder", 0).to(setup.device)
    x = torch.randn(batch, tokens, core.width, device=setup.device, requires_grad=True)

    def outputs() -> gate.Results:
        return {"the output": layer(x, _CAUSAL)}

    return compare(setup, "bf16", outputs, outputs, {"the input": x, **dict(layer.named_parameters())})


def peer(name: str, core: CoreConfig) -> nn.Module | None:
    """Builds the library's layer at our sizes, if it is installed."""
    if name not in PEERS or not recurrence.IS_INSTALLED or not importlib.util.find_spec("fla.layers"):
        return None
    layer = getattr(importlib.import_module("fla.layers"), PEERS[name])
    arguments = {"gla": {"expand_k": 1}, "gated_delta": {"expand_v": 1, "head_dim": core.head_width}}.get(name, {})
    return layer(hidden_size=core.width, num_heads=core.heads, **arguments)


def speed(setup: Setup, name: str, batch: int, tokens: int) -> str:
    core = _core(setup, name)
    ours, theirs = build_mixer(core, "decoder", 0).to(setup.device), None if setup.is_rehearsal else peer(name, core)
    x = torch.randn(batch, tokens, core.width, device=setup.device, requires_grad=True)

    def step(layer: nn.Module, forward: Callable[[], Tensor], forms: Callable[[], Any] = nullcontext) -> None:
        with in_precision(setup, "bf16"), forms():
            output = forward()
        torch.autograd.grad(output, [x, *layer.parameters()], output.detach())

    steps = {
        "Triptych": partial(step, ours, partial(ours, x, _CAUSAL)),
        "its plain form": partial(step, ours, partial(ours, x, _CAUSAL), gate.without_gpu_kernels),
    }
    if theirs is not None:
        steps["flash-linear-attention"] = partial(step, theirs.to(setup.device), lambda: theirs(x)[0])
    gate.reset()
    rounds = repeats = 1 if setup.is_rehearsal else 5
    seconds = {side: list[float]() for side in steps}
    for work in steps.values():  # This compiles, tunes and checks.
        work()
    for _, side in in_turn(list(steps), rounds):
        _, elapsed = timed(setup.device, lambda side=side: [steps[side]() for _ in range(repeats)])
        seconds[side].append(elapsed / repeats)
    sides = []
    for side, work in steps.items():
        text = f"{side}: {1000 * median(seconds[side]):.2f} ms, {peak_bytes(work, x.device) / 2**20:,.0f} MB"
        leads = [other / own for other, own in zip(seconds[side], seconds["Triptych"], strict=True)]
        sides.append(text if side == "Triptych" else f"{text}, our lead {min(leads):.2f}× to {max(leads):.2f}×")
    kernels = ", ".join(kernel.name for kernel, verdict in gate.verdicts.items() if verdict.is_trusted)
    notes = ["too small to compare"] * setup.is_rehearsal + [f"our kernel: {kernels or 'none'}"]
    if name in PEERS and theirs is None and not setup.is_rehearsal:
        notes.append("for the library's own layer, run pip install flash-linear-attention")
    return "; ".join([*sides, *notes])
