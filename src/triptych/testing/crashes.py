"""Describes an exception in a user's code by its type and by the user's line that led to it."""

import sys
import traceback
from pathlib import Path
from types import FrameType

_NOT_THE_USERS = {"triptych", "torch", *sys.stdlib_module_names}


def type_and_line(error: Exception) -> str:
    """Names the exception, and the last line in the file or package that the checker called. Libraries are skipped."""
    frames = list(traceback.walk_tb(error.__traceback__))
    users = next((_package(frame) for frame, _ in frames if _package(frame) not in _NOT_THE_USERS), None)
    own = [(frame, line) for frame, line in frames if _package(frame) == users]
    if not own:  # A backward pass, for one, runs none of the user's lines.
        return type(error).__name__
    last = traceback.StackSummary.extract(iter(own))[-1]
    code = f", `{last.line}`" if last.line else ""
    return f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}{code}"


def message_of(error: Exception) -> str:
    """Gives the exception's message and its notes as one line."""
    return " ".join(", ".join([str(error).rstrip(".") or "no message", *getattr(error, "__notes__", [])]).split())


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
