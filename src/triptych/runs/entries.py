"""Dotted keys that reach inside a setting, such as model.metrics.CohenKappa.weights. The parser cannot follow them."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from triptych.errors import require
from triptych.training.task_config import metrics_by_name

_METRICS = re.compile(r"model\.(?:\w+\.)?metrics")
_METRIC_FLAG = re.compile(rf"--({_METRICS.pattern})\.(\w+(?:\.\w+)?)")


class Entry(NamedTuple):
    setting: str
    key: str
    """Is the rest of the dotted key."""
    value: Any

    def added_to(self, content: Any) -> dict[str, Any]:
        if not _METRICS.fullmatch(self.setting):
            return _with_entry(content, self.key, self.value)
        chosen, added = metrics_by_name(content), metrics_by_name(_with_entry({}, self.key, self.value))
        return chosen | {name: chosen.get(name, {}) | arguments for name, arguments in added.items()}


def split_config(config: dict[str, Any], parsed: Any) -> tuple[dict[str, Any], list[Entry]]:
    """Returns a config's content without its entries, and those."""
    return _split(config, [key for key, value in parsed.items() if isinstance(value, dict) or _METRICS.fullmatch(key)])


def split_flags(flags: Collection[str], read: Callable[[str], Any]) -> tuple[list[str], list[Entry]]:
    """Does so for flags, whose values `read` parses. The parser follows a flag into any dict but the metrics."""
    words, rest, entries = iter(flags), [], []
    for word in words:
        flag, equals, text = word.partition("=")
        if found := _METRIC_FLAG.fullmatch(flag):
            text = text if equals else next(words, "")
            require(text and not text.startswith("--"), f"{flag} needs a value.")
            entries.append(Entry(found[1], found[2], read(text)))
        else:
            rest.append(word)
    return rest, entries


def _split(section: dict[str, Any], settings: list[str], prefix: str = "") -> tuple[dict[str, Any], list[Entry]]:
    rest, entries = {}, []
    for key, value in section.items():
        name = f"{prefix}{key}"
        if setting := next((own for own in settings if name.startswith(f"{own}.")), None):
            entries.append(Entry(setting, name.removeprefix(f"{setting}."), value))
        elif isinstance(value, dict) and any(own.startswith(f"{name}.") for own in settings):
            rest[key], deeper = _split(value, settings, f"{name}.")
            entries += deeper
        else:
            rest[key] = value
    return rest, entries


def _with_entry(content: Any, key: str, value: Any) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    content = content if isinstance(content, dict) else {}
    return content | {first: _with_entry(content.get(first), rest, value) if rest else value}
