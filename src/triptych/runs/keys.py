"""Checks the keys of configs and flags. It imports no Lightning, so that a mistyped key is refused quickly."""

import argparse
import difflib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from triptych.errors import InputError, require
from triptych.registry import TASKS, find_task
from triptych.storage.config_files import StoredSettings, flatten

_OPTIONS = ("config", "run_dir", "resume")
_USUALLY_MEANT = ("source", "name", "path", "mode", "accelerator", "monitor")
OFTEN_MISPLACED = (
    "seed_everything",
    "size",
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


def task_of(layers: Sequence[dict[str, Any]], overrides: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?")
    named = [layer["task"] for layer in layers if "task" in layer]
    return parser.parse_known_args(overrides)[0].task or (str(named[-1]) if named else None)


def keys_of(layers: Sequence[dict[str, Any]], overrides: Sequence[str]) -> list[list[str]]:
    """Lists the dotted keys of each layer, and then the keys of the flags."""
    flags = [match[1] for argument in overrides if (match := re.match(r"--([^=+]+)", argument))]
    return [*(list(flatten(layer)) for layer in layers), flags]


def require_known(keys: Sequence[Sequence[str]], known: Sequence[str], task_name: str) -> None:
    for key in itertools.chain.from_iterable(keys):
        if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in known):
            last = key.split(".")[-1]
            same_name = [name for name in known if name.split(".")[-1] in (last, f"max_{last}")]
            require(key not in _OPTIONS, f"{key} is not a setting: give it to the command, as --{key}.")
            close = same_name or difflib.get_close_matches(key, [*known, *_OPTIONS], n=1, cutoff=0.75)
            hint = f" Did you mean {' or '.join(close[:3])}?" if close else " Add --help to the command to list them."
            raise InputError(f"{key} is not a setting of the {task_name} task.{hint}")


def require_sections(layers: Sequence[dict[str, Any]], overrides: Sequence[str], known: Sequence[str]) -> None:
    """Refuses a single value in the place of a section, such as `data: photos/`."""
    given = [pair for layer in layers for pair in flatten(layer).items()]
    for word, following in itertools.pairwise([*overrides, None]):
        if word and word.startswith("--"):
            key, equals, text = word.removeprefix("--").partition("=")
            given.append((key, text if equals else following))
    for key, value in given:
        inside = [name for name in known if name.startswith(f"{key}.")]
        if inside and not _may_be_section(value):
            usual = [name for name in inside if name.removeprefix(f"{key}.") in _USUALLY_MEANT] or inside[:1]
            raise InputError(
                f"{key} is a section, and cannot be {value}: set a key in it, such as {' or '.join(usual)}."
            )


def _may_be_section(value: Any) -> bool:
    """The parser also reads a section from the text of a mapping, and from a config file."""
    if isinstance(value, str):
        is_config = value.endswith((".yaml", ".yml", ".json")) and os.path.isfile(value)  # noqa: PTH113 (It never raises.)
        return is_config or bool(re.search(r"^\s*\{|:\s", value))
    return isinstance(value, dict | None)


def without_empty_sections(layer: dict[str, Any], known: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """A section whose keys are all commented out reads as null, and sets nothing."""
    kept = type(layer)()
    for key, value in layer.items():
        section = f"{prefix}{key}."
        if not any(name.startswith(section) for name in known):
            kept[key] = value
        elif value is not None:
            kept[key] = without_empty_sections(value, known, section) if isinstance(value, dict) else value
        elif f"{section}source" in known:
            raise InputError(f"{prefix}{key} is empty: remove it or, to drop a part of your own, give it source: null.")
    return kept
