"""The form of a rule that says when a setting has no effect."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Facts:
    """What a rule may ask about. `data` and the keys are those of the setting's own task."""

    settings: dict[str, Any]
    data: Any
    flagged: frozenset[str] = frozenset()

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    @property
    def summary(self) -> dict[str, Any]:
        return self.data.summary

    @property
    def carved(self) -> list[str]:
        return self.summary["carved"]


class Rule(NamedTuple):
    keys: str
    """This pattern matches the settings that have no effect while `holds` is true."""
    holds: Callable[[Facts], object]
    reason: str
    refuses: bool = False
    """A flag is refused if it asks for another model or recipe than it gets. If the result is right, it only warns."""


def needs(keys: str, other: str, value: str | None = None, *, hint: str = "") -> Rule:
    """Makes a rule for settings that act only if `other` has this `value` or, without one, is set at all."""
    reason = f"it needs --{other} {value or ''}".rstrip() + hint
    return Rule(keys, lambda f: f[other] != value if value else not f.settings.get(other), reason, refuses=True)


def replaced(keys: str, by: str, *, refuses: bool = False) -> Rule:
    """Makes a rule for settings that have no effect once the setting `by` is on."""
    return Rule(keys, lambda f: f.settings.get(by), f"{by} replaces it", refuses)


def turned_off(keys: str, by: str, *values: object) -> Rule:
    """Makes a rule for settings that have no effect while the setting `by` has one of these values."""
    return Rule(keys, lambda f: by in f.settings and f[by] in values, f"{by} is {json.dumps(values[0])}")
