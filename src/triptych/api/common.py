"""What the commands share when they are called from Python."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from triptych.errors import InputError, Interrupted

Place = str | PathLike[str]
Settings = Mapping[str, Any]
"""Settings are nested or have dotted keys. Where one names a class or a task, the object itself will do."""


@contextmanager
def as_a_command() -> Iterator[None]:
    """Shows progress as a command does, and leaves the process's warning filters and choice of kernels as they were."""
    import torch
    from lightning.pytorch.utilities.exceptions import MisconfigurationException

    from triptych._support.terminal import quieten_libraries, showing_messages

    with showing_messages(), warnings.catch_warnings():
        restore, is_deterministic = quieten_libraries(), torch.are_deterministic_algorithms_enabled()
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        try:
            yield
        except MisconfigurationException as error:
            raise InputError(str(error)) from error
        except Interrupted as stop:
            raise KeyboardInterrupt("Stopped, and saved. Repeat the call to continue.") from stop
        finally:
            restore()
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)


def as_folder(run_dir: Place | None) -> Path | None:
    return Path(run_dir).expanduser() if run_dir else None
