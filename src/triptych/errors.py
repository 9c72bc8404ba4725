"""Errors that the user can mend. The command line prints them as one line, without a traceback."""

import math
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, file or folder cannot be used. The message names the place, the cause and the way out."""


class DamagedModelError(InputError):
    """A stored model's files are missing, corrupt or do not fit each other."""


class UntrustedCodeError(InputError):
    """A stored model or config names code, and the user has not allowed it to run."""


class Interrupted(BaseException):
    """A signal has stopped the run, and its state is saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        self.signal_number, self.step = signal_number, step


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_range(options: object, prefix: str, *names: str, low: float, high: float = math.inf) -> None:
    """Checks that each named attribute is None or within [low, high]. `prefix` is how the user spells the section."""
    allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    for name in names:
        value = getattr(options, name)
        require(value is None or low <= value <= high, f"{prefix}{name} must be {allowed}, not {value}.")


def listing(values: Iterable[object], limit: int = 12) -> str:
    """Quotes values for a message: 'a', 'b' and 'c'."""
    names = [repr(str(value)[:60]) for value in values]
    if len(names) > limit:
        names[limit:] = [f"{len(names) - limit} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
