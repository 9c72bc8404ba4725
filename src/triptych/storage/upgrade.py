"""All that is known of older stored formats. Each function gives stored content the form that today's code writes.

| format | what it added |
| --- | --- |
| 2 | A checkpoint describes its module, a task may be the user's, and a run records which files it wrote. |
| 3 | The rules by which data is read and split, checksums, and a model's seed, origin and training examples. |

Nothing on disk is changed. `data/` holds what `data.rules 2` does, and `runs/ancestors.py` finds what a model was
trained on when its folder does not say.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from triptych.storage.run_folder import RunFolder
from triptych.storage.yaml_files import read_yaml

_FORMER_DATA_OPTIONS = {
    "rules": 2,
    "detect_layout": False,
    "literal_labels": True,
    "rows_are_lines": False,
    "crop_originals": False,
    "fit_value_range": False,
}
"""A run from before one of these options existed read its data as this value does."""


def upgrade_settings(settings: dict[str, Any], options_type: Any) -> dict[str, Any]:
    """Upgrades a run's config. `options_type` is the class of its `data` section."""
    upgraded = type(settings)(settings)
    upgraded["data"] = upgrade_data_section(settings.get("data") or {}, options_type)
    return upgraded


def upgrade_data_section(section: dict[str, Any], options_type: Any) -> dict[str, Any]:
    upgraded = dict(section)
    for option in fields(options_type):
        if option.name in _FORMER_DATA_OPTIONS:
            upgraded.setdefault(option.name, _FORMER_DATA_OPTIONS[option.name])
        elif is_dataclass(option.type) and isinstance(inner := section.get(option.name), dict):
            upgraded[option.name] = upgrade_data_section(inner, option.type)
    return upgraded


def later_data_options(keys: Iterable[str]) -> list[str]:
    """Picks the dotted keys whose default has changed since older runs, so that the same command now differs."""
    return [key for key in keys if key.startswith("data.") and key.rpartition(".")[2] in _FORMER_DATA_OPTIONS]


def upgrade_model(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Upgrades the config.json of the model in `folder`."""
    upgraded: dict[str, Any] = {"task_sha256": None, "seed": 0, "family": None, "is_published": False}
    upgraded |= {"revisions": {}, "checksums": {}} | stored
    if stored["task"] == "images" and stored["data"].get("trained_with_flips") is None:
        upgraded["data"] = stored["data"] | {"trained_with_flips": _trained_with_flips(folder.resolve())}
    return upgraded


def _trained_with_flips(folder: Path) -> bool | None:
    """Only the config of the model's run knew this. An export has none, and works without it."""
    for run in map(RunFolder, folder.parents[:2]):
        if run.model in (folder, folder.parent):
            with suppress(OSError, LookupError, TypeError, ValueError):
                data = read_yaml(run.config)["data"]
                return (data if run.model == folder else data[folder.name])["augmentation"]["flip"] is True
    return None


def upgrade_module(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """Upgrades what a checkpoint says of its module. One of format 1 says nothing."""
    return stored and {"facts": {}, "new_parts": [], "base": None, "family": None, "revisions": {}} | stored
