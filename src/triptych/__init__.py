"""One attention core for translation, document classification, image classification and language modelling."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.errors import InputError

if TYPE_CHECKING:
    from os import PathLike

    from triptych.runs.predictor import Predictor

__version__ = "0.1.0"
__all__ = ["InputError", "__version__", "load"]


def load(
    path: str | PathLike[str], device: str = "auto", *, task: str | None = None, trust_code: bool = False
) -> Predictor:
    """Opens a run folder, an exported folder, or a Hugging Face id or folder. Call the result on a list of inputs.

    `task` picks one of a joint run's models. `trust_code` allows importing an attention class of the user's.
    """
    # Imported here so that `triptych --help` does not wait for torch.
    from triptych.runs.loading import load_predictor

    return load_predictor(path, device, task=task, trust_code=trust_code)
