"""Refuses a mistyped `model.` or `data.` key before Lightning is imported, which takes longer than torch does."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from triptych.registry import TASKS, find_task
from triptych.storage.config_files import StoredSettings, keys_of, require_known, task_of

OFTEN_MISPLACED = (
    "seed_everything",
    "checkpoint.monitor",
    "checkpoint.patience",
    "trainer.accelerator",
    "trainer.accumulate_grad_batches",
    "trainer.devices",
    "trainer.gradient_clip_val",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.max_time",
    "trainer.precision",
    "trainer.strategy",
)
"""A refusal may suggest these keys of other sections, such as trainer.max_epochs for model.epochs."""


def check_keys_early(layers: Sequence[dict[str, Any]], overrides: Sequence[str]) -> None:
    """Checks the keys of configs and flags against a built-in task's dataclasses. `parse_config` checks all else."""
    task = task_of(layers, overrides)
    if task is None or task not in TASKS:  # A user's own task imports Lightning in any case.
        return
    spec = find_task(task)
    written = [layer for layer in layers if not isinstance(layer, StoredSettings)]
    keys = [[key for key in own if key.startswith(("model.", "data."))] for own in keys_of(written, overrides)]
    known = [*dotted_keys(spec.config_type, "model."), *dotted_keys(spec.options_type, "data.")]
    require_known(keys, [*known, *OFTEN_MISPLACED], task)


def dotted_keys(section: type, prefix: str) -> Iterator[str]:
    """Lists the settings of a dataclass, and those of the dataclasses in it."""
    types = get_type_hints(section)
    for field in fields(section):
        if is_dataclass(types[field.name]):
            yield from dotted_keys(types[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name
