"""Fitting a module on data. A run adds its folder, checkpoints and loggers around this."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from triptych._support.private_api import add_callbacks, set_max_epochs
from triptych.data.loader import PlannedData
from triptych.training.acceleration import ReuseMemory
from triptych.training.divergence import Divergence
from triptych.training.module import TaskModule


def fit(
    module: TaskModule[Any, Any],
    data: PlannedData,
    trainer: Trainer | None = None,
    callbacks: Sequence[Callback] = (),
    resume_from: Path | None = None,
) -> Trainer:
    """Trains the module in place, and returns the Trainer. The default one writes no files."""
    if trainer is None:
        trainer = Trainer(logger=False, enable_checkpointing=False, gradient_clip_val=1.0, num_sanity_val_steps=0)
    suit_to_data(trainer, data)
    allocator = [ReuseMemory()] if trainer.strategy.root_device.type == "cpu" else []
    add_callbacks(trainer, [Divergence(), *allocator, *callbacks])
    module.start.is_validated &= resume_from is None
    if module.start.is_validated:  # Lightning's sanity check is a validation before the first step.
        trainer.num_sanity_val_steps = math.inf
    trainer.fit(module, datamodule=data, ckpt_path=resume_from, weights_only=True)
    return trainer


def suit_to_data(trainer: Trainer, data: PlannedData) -> None:
    """Gives a Trainer without a length the data's own, and turns validation off if the data has no such split."""
    if trainer.max_epochs is None and trainer.max_steps == -1:
        set_max_epochs(trainer, data.default_epochs)
    if not data.has_validation:
        trainer.limit_val_batches = 0
