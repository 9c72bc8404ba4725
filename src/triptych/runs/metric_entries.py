"""Dotted keys inside `model.metrics`, such as model.metrics.CohenKappa.weights, which the parser cannot follow."""

import re
from collections.abc import Callable, Collection
from typing import Any

from triptych.errors import require
from triptych.training.task_config import metrics_by_name

_ENTRY = re.compile(r"(model\.(?:\w+\.)?metrics)\.(\w+)(?:\.(\w+))?")


def split_entries(layer: Collection[str], read: Callable[[str], Any]) -> tuple[Collection[str], dict[str, Any]]:
    """Returns a config's content or a list of flags without such keys, and their values. `read` parses a flag's."""
    if isinstance(layer, dict):
        entries = {key: value for key, value in layer.items() if _ENTRY.fullmatch(str(key))}
        return {key: value for key, value in layer.items() if key not in entries}, entries
    words, rest, entries = iter(layer), [], {}
    for word in words:
        key, equals, text = word.removeprefix("--").partition("=")
        if word.startswith("--") and _ENTRY.fullmatch(key):
            text = text if equals else next(words, "")
            require(text and not text.startswith("--"), f"--{key} needs a value.")
            entries[key] = read(text)
        else:
            rest.append(word)
    return rest, entries


def add_entries(parsed: Any, entries: dict[str, Any]) -> None:
    for key, value in entries.items():
        setting, name, argument = _ENTRY.findall(key)[0]
        chosen = metrics_by_name(parsed[setting])
        added = metrics_by_name({name: {argument: value} if argument else value})[name]
        parsed[setting] = chosen | {name: chosen.get(name, {}) | added}
