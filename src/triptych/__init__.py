"""One attention core for translation, document classification, image classification and language modelling."""

import importlib
from typing import TYPE_CHECKING, Any

from triptych.api import ablate, attend, bench, build, evaluate, head_scores, intervene, lens, load, patch, train
from triptych.errors import InputError
from triptych.version import __version__

if TYPE_CHECKING:
    from triptych.core import add_loss, log_scalar
    from triptych.registry import TaskSpec

__all__ = [
    "InputError",
    "TaskSpec",
    "__version__",
    "ablate",
    "add_loss",
    "attend",
    "bench",
    "build",
    "evaluate",
    "head_scores",
    "intervene",
    "lens",
    "load",
    "log_scalar",
    "patch",
    "train",
]
_LAZY = {"TaskSpec": "registry", "add_loss": "core", "log_scalar": "core"}


def __getattr__(name: str) -> Any:
    # They are imported on first use, so that `triptych --help` does not wait for torch.
    if name not in _LAZY:
        raise AttributeError(f"module 'triptych' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"triptych.{_LAZY[name]}"), name)
    return globals()[name]
