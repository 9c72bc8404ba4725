"""One attention core for translation, document classification, image classification and language modelling."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from triptych.errors import InputError
from triptych.version import __version__

if TYPE_CHECKING:
    from collections.abc import Collection
    from os import PathLike

    from triptych.runs.predictor import Predictor
    from triptych.views.view import AttentionView

__all__ = ["InputError", "__version__", "attend", "load"]


def load(
    path: str | PathLike[str], device: str = "auto", *, task: str | None = None, trust_code: bool = False
) -> Predictor:
    """Opens a run folder, an exported folder, or a Hugging Face id or folder. Call the result on a list of inputs.

    `task` picks one of a joint run's models. `trust_code` allows importing an attention class of the user's.
    """
    # Imported here so that `triptych --help` does not wait for torch.
    from triptych.runs.loading import load_predictor

    return load_predictor(path, device, task=task, trust_code=trust_code)


def attend(model: Predictor, item: Any, *, layers: Collection[int] | None = None, **options: str) -> AttentionView:
    """The attention of a loaded model on one input, to draw, save or show in a notebook.

    `layers` keeps only those, counted from 0. A translator also takes a `target` to follow, and a `prefix`.
    """
    from triptych.inspection.attention import inspect_attention
    from triptych.views.view import AttentionView

    return AttentionView(inspect_attention(model, item, layers=layers, with_relevance=True, **options))
