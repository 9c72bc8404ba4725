"""`size`, the one dial of a model's size. The length of training and the learning rates follow it."""

import math
from dataclasses import is_dataclass, replace
from typing import Any

from triptych._support.plugins import entries
from triptych.core import CoreConfig
from triptych.errors import require
from triptych.runs.checkpoints import CheckpointConfig
from triptych.training.task_config import OptimizerConfig

SMALLEST, LARGEST = 1 / 16, 64
_LENGTHS = ("max_steps", "min_steps", "max_epochs", "min_epochs")


def require_size(size: float, name: str) -> None:
    require(SMALLEST <= size <= LARGEST, f"{name} must be from {SMALLEST:g} to {LARGEST}, not {size:g}.")


def at_size(sections: dict[str, Any]) -> dict[str, Any]:
    """Turns the fields of a `Config`, which describe size 1, into those of its `size`. A run stores only the result."""
    size, model = sections["size"], sections["model"]
    if size == 1:
        return sections
    require_size(size, "size")
    require(not getattr(model, "pretrained", None), "size cannot be set: model.pretrained has its size.")
    lengths = _lengths(sections["trainer"], size)
    return sections | {
        "model": replace(
            _with_deeper_decoder(model, size), core=_core(model.core, size), optimizer=_rates(model.optimizer, size)
        ),
        "checkpoint": _waiting(sections["checkpoint"], size),
        "trainer": sections["trainer"] | lengths,
        "trainer_settings": sections["trainer_settings"] | lengths,
    }


def times(count: int, factor: float) -> int:
    return max(1, math.floor(count * factor + 0.5))


def _core(core: CoreConfig, size: float) -> CoreConfig:
    """Adds heads and keeps their width, so that a recurrent mixer's state grows only as a cache of keys does."""
    names = ["width", "heads", "attention_width", *["key_value_heads"] * (core.key_value_heads != 1)]
    wider = {name: count * size for name in names if (count := getattr(core, name))}
    step = 1 / math.gcd(*(getattr(core, name) for name in wider))
    for name, count in reversed(wider.items()):
        fault = f"size {size:g} would make model.core.{name} {count:g}"
        require(math.isclose(count, round(count)), f"{fault}: choose a multiple of {step:g}.")
    layers, needed = times(core.layers, size**0.5), len(entries(core.mixer))
    require(layers >= needed, f"size {size:g} has too few layers for {needed} mixers: raise it or model.core.layers.")
    return replace(
        core,
        **{name: round(count) for name, count in wider.items()},  # type: ignore[arg-type]
        feedforward=core.feedforward and times(core.feedforward, size),
        layers=layers,
    )


def _with_deeper_decoder(section: Any, size: float) -> Any:
    """A decoder may have a depth of its own, in this section or in one within it."""
    changes = {name: _with_deeper_decoder(own, size) for name, own in vars(section).items() if is_dataclass(own)}
    if layers := getattr(section, "decoder_layers", None):
        changes["decoder_layers"] = times(layers, size**0.5)
    return replace(section, **changes)


def _rates(optimizer: OptimizerConfig, size: float) -> OptimizerConfig:
    """A wider layer adds up more steps of the same size, so the rate falls as the width grows (Yang et al., 2022)."""
    muon_lr = optimizer.muon_lr and optimizer.muon_lr / size
    warmup = optimizer.warmup if optimizer.warmup < 1 else max(1.0, optimizer.warmup * size)  # From 1, it counts steps.
    return replace(optimizer, lr=optimizer.lr / size, muon_lr=muon_lr, warmup=warmup)


def _lengths(trainer: dict[str, Any], size: float) -> dict[str, int]:
    """A run that validates by steps does so equally often at every size."""
    by_steps = trainer["check_val_every_n_epoch"] is None and isinstance(trainer["val_check_interval"], int)
    names = [*_LENGTHS, *["val_check_interval"] * by_steps]
    return {name: times(trainer[name], size) for name in names if (trainer[name] or 0) > 0}


def _waiting(checkpoint: CheckpointConfig, size: float) -> CheckpointConfig:
    return replace(checkpoint, plateau_steps=checkpoint.plateau_steps and times(checkpoint.plateau_steps, size))
