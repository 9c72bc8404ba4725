"""Short runs in each precision, compiled, resumed and on several devices, each against a plain run."""

import functools
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.parts import PRESETS, Checks, Failed, Setup, Skipped
from benchmarks.gpu.runs import agreement, results, short, train

_LIMITS = {
    "32-true": 1e-3,
    "tf32": 2e-2,
    "bf16-mixed": 5e-2,
    "16-mixed": 2e-2,
    "bf16-true": 5e-2,
    "16-true": 5e-2,
    "64-true": 1e-3,
}
"""Of the relative difference from the CPU's fp32 run."""
_ROUNDED_UPDATES = ("bf16-true", "16-true")
"""With weights and moments in 16 bits, a run soon takes its own path, and only its losses stay close."""
_AUGMENTED = {"vit": ["--data.augmentation.flip=true"], "documents": ["--data.token_dropout=0.2"]}


def precisions(setup: Setup, preset: str) -> Checks:
    checks = {name: partial(follows_the_cpu, setup, preset, name) for name in _LIMITS}
    return checks | {"bf16-mixed, Muon": partial(follows_the_cpu, setup, preset, "bf16-mixed", optimizer="muon")}


def compiling(setup: Setup, preset: str) -> Checks:
    return {name: partial(compiled, setup, preset, name) for name in setup.some(["bf16-mixed", "32-true"])}


def resuming(setup: Setup) -> Checks:
    return {preset: partial(resumed, setup, preset) for preset in setup.some([*PRESETS, "joint"])}


def devices(setup: Setup, strategy: str) -> Checks:
    count = 2 if setup.is_rehearsal else torch.cuda.device_count()
    flags = [f"--trainer.strategy={strategy}", f"--trainer.devices={count}"]
    on_ranks = partial(follows_the_cpu, setup, ranks=count)
    checks = {
        "translation, 32-true, resumed": partial(on_ranks, "translation", "32-true", *flags, stops=True),
        "vit, bf16-mixed": partial(on_ranks, "vit", "bf16-mixed", *flags),
        "documents, bf16-mixed, Muon": partial(on_ranks, "documents", "bf16-mixed", *flags, optimizer="muon"),
        "language-model, bf16-mixed, recomputing activations": partial(
            on_ranks, "language-model", "bf16-mixed", *flags, "--model.activation_checkpointing=true"
        ),
    }
    return {f"{name}, on {count} × {setup.device}": checks[name] for name in setup.some(list(checks))}


def follows_the_cpu(
    setup: Setup,
    preset: str,
    precision: str,
    *flags: str,
    optimizer: str = "adamw",
    ranks: int | None = None,
    stops: bool = False,
) -> str:
    if setup.is_rehearsal and precision in ("tf32", "16-mixed", "16-true"):
        raise Skipped("it is for GPUs")
    recipe = _steady(preset, optimizer, accumulates=ranks is not None)
    reference = _on_the_cpu(replace(setup, device="cpu"), preset, recipe)
    flags += f"--trainer.precision={precision.replace('tf32', '32-true')}", f"--model.tf32={precision == 'tf32'}"
    run = train(setup, preset, [*recipe, *flags], stops=stops, has_ranks=ranks is not None)
    if (used := results(run)["training"]["devices"]) != (ranks or 1):
        raise Failed(f"it trained on {used} devices")
    return agreement(run, reference, _LIMITS[precision], with_gradients=precision not in _ROUNDED_UPDATES)


def compiled(setup: Setup, preset: str, precision: str) -> str:
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    # A rehearsal traces both passes, and spares the minutes of building C++ kernels.
    with torch.compiler.set_stance(force_backend="aot_eager" if setup.is_rehearsal else None):
        detail = follows_the_cpu(setup, preset, precision, "--model.compile=true")
    if not (graphs := counters["stats"]["unique_graphs"]):
        raise Failed("nothing was compiled")
    return f"{detail}; graphs: {graphs}"


def resumed(setup: Setup, preset: str) -> str:
    """With dropout and augmentation, whose draws must repeat. A GPU's sums do not repeat bit for bit."""
    flags = [*short(preset), *_optimizer("adamw"), "--trainer.precision=32-true", "--model.tf32=false"]
    flags += _AUGMENTED.get(preset, [])
    return agreement(train(setup, preset, flags, stops=True), train(setup, preset, flags), _LIMITS["32-true"])


def _steady(preset: str, optimizer: str, *, accumulates: bool) -> tuple[str, ...]:
    """A recipe that draws no random numbers, since each device would draw its own."""
    flags = *short(preset), *_optimizer(optimizer), "--model.core.dropout=0"
    return *flags, f"--trainer.accumulate_grad_batches={1 + accumulates}"


def _optimizer(name: str) -> tuple[str, ...]:
    # At its default epsilon, AdamW scales a gradient that is only rounding error up to a whole step.
    return f"--model.optimizer.name={name}", "--model.optimizer.lr=1e-3", "--model.optimizer.epsilon=1e-4"


@functools.cache
def _on_the_cpu(setup: Setup, preset: str, recipe: tuple[str, ...]) -> Path:
    return train(setup, preset, [*recipe, "--trainer.precision=32-true"])
