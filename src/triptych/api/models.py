"""Opening a model, and looking inside it."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from triptych.api.common import Place
from triptych.errors import InputError, require

if TYPE_CHECKING:
    from torch import Tensor, nn

    from triptych.inspection.activations import Replacement
    from triptych.models.predictor import Predictor
    from triptych.views.interventions import LensView, PatchingView
    from triptych.views.view import AttentionView


def load(
    path: Place, device: str = "auto", *, task: str | None = None, trust_code: bool = False
) -> Predictor[Any, Any, Any]:
    """Opens a run folder, an exported folder, or a Hugging Face id or folder. Call the result on a list of inputs.

    `task` picks one of a joint run's models. `trust_code` allows importing the user's code that the model names.
    """
    from triptych.models.loading import load_predictor

    return load_predictor(path, device, task=task, trust_code=trust_code)


def attend(
    model: Predictor[Any, Any, Any], item: Any, *, layers: Collection[int] | None = None, **options: Any
) -> AttentionView:
    """Returns the attention of a loaded model on one input, to draw, save or show in a notebook.

    `layers` keeps only those, counted from 0. A translator also takes a `target` to follow, and a `prefix`.
    A language model takes `bos`.
    """
    from triptych.inspection.attention import inspect_attention
    from triptych.inspection.heads import with_scores
    from triptych.views.view import AttentionView

    with _inspecting(model, options):
        subject = model.subject(item, **options)
        return AttentionView(with_scores(inspect_attention(model, subject, layers=layers), model, subject))


def intervene(
    model: Predictor[Any, Any, Any] | nn.Module,
    read: str | Iterable[str] = (),
    replace: Mapping[str, Replacement] | None = None,
) -> AbstractContextManager[dict[str, list[Tensor]]]:
    """Returns a context in which a model's activations, with names such as decoder.5.heads.1, are read or replaced.

    The context collects those in `read`, one tensor for each call. A replacement is a number, a tensor or a function.
    """
    from triptych.inspection.activations import intervening
    from triptych.models.predictor import Predictor

    return intervening(model.network if isinstance(model, Predictor) else model, read, replace)


def patch(
    model: Predictor[Any, Any, Any],
    clean: Any,
    changed: Any,
    *,
    answer: str | None = None,
    against: str | None = None,
    parts: Collection[str] | None = None,
    span: int | None = None,
    **options: Any,
) -> PatchingView:
    """Measures how much of the clean input's answer each activation restores in the changed input."""
    from triptych.inspection.patching import PARTS, patch_activations
    from triptych.views.interventions import PatchingView

    parts = parts.lower().replace(",", " ").split() if isinstance(parts, str) else PARTS if parts is None else parts
    with _inspecting(model, options):
        first, second = model.questions([clean, changed], **options)
        found = patch_activations(model, first, second, answer=answer, against=against, parts=parts, span=span)
    return PatchingView(**vars(found))


def lens(
    model: Predictor[Any, Any, Any], item: Any, *, answer: str | None = None, against: str | None = None, **options: Any
) -> LensView:
    """Applies the logit lens to one input, and measures each head's direct share in the answer."""
    from triptych.inspection.lens import logit_lens
    from triptych.views.interventions import LensView

    with _inspecting(model, options):
        (subject,) = model.questions([item], **options)
        return LensView(**vars(logit_lens(model, subject, answer=answer, against=against)))


def head_scores(model: Predictor[Any, Any, Any]) -> dict[str, Tensor]:
    """Gives a language model's previous_token, duplicate_token and induction scores: (layers, heads), from 0 to 1."""
    from triptych.inspection.heads import pattern_scores

    with _inspecting(model, {}):
        scores = pattern_scores(model)
    require(scores, "These scores are for a language model that reads at least 7 tokens.")
    return scores


def _inspecting(model: Predictor[Any, Any, Any], options: dict[str, Any]) -> AbstractContextManager[None]:
    """Checks the arguments, and allows the gradients that a caller's inference mode would forbid."""
    import torch

    require(hasattr(model, "subject"), "Give a model as triptych.load returns it.")
    if unknown := options.keys() - inspect.signature(model.subject).parameters:
        raise InputError(f"{min(unknown)} does not apply to a model of the {model.task} task.")
    return torch.inference_mode(False)
