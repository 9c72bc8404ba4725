"""One attention core for translation, document classification, image classification and language modelling."""

from typing import TYPE_CHECKING

from triptych._support.lazy import lazy_names
from triptych._support.version import __version__
from triptych.api import (
    ablate,
    attend,
    bench,
    build,
    convert,
    evaluate,
    harness,
    head_scores,
    intervene,
    lens,
    load,
    passkey,
    patch,
    train,
)
from triptych.errors import InputError

if TYPE_CHECKING:
    from triptych.core import add_loss, log_scalar
    from triptych.registry import TaskSpec
    from triptych.training.fitting import fit

__all__ = [
    "InputError",
    "TaskSpec",
    "__version__",
    "ablate",
    "add_loss",
    "attend",
    "bench",
    "build",
    "convert",
    "evaluate",
    "fit",
    "harness",
    "head_scores",
    "intervene",
    "lens",
    "load",
    "log_scalar",
    "passkey",
    "patch",
    "train",
]
# These are imported on first use, so that `triptych --help` does not wait for torch.
__getattr__ = lazy_names(__name__, TaskSpec="registry", add_loss="core", fit="training.fitting", log_scalar="core")
