"""Fitting a trained model's weights to a new run: other classes, another image size, a shorter length."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.errors import listing, require
from triptych.models.stored import StoredModel
from triptych.preprocessing.description import Classes

_POSITIONS = "embedding.positions.table"
_CLASSIFIER = ("head.output.weight", "head.output.bias")


def may_be_new(name: str) -> bool:
    """Whether a weight is part of a head, or of a user's attention, and so need not have been pretrained."""
    return name.startswith(("head.", "pool.")) or ".step." in name


def head_rows(old: Classes, new: Classes) -> list[int]:
    """Each new class's row in the old head, if the two have the same names but for order and case. Else nothing."""
    for spelling in (str, str.casefold):
        rows = {spelling(key): row for row, key in enumerate(old.keys)}
        if (
            old.multilabel == new.multilabel
            and len(old) == len(new)
            and sorted(rows) == sorted(map(spelling, new.keys))
        ):
            return [rows[spelling(key)] for key in new.keys]
    return []


def adapt_weights(name: str, origin: StoredModel, fresh: dict[str, Tensor], description: Any) -> dict[str, Tensor]:
    """Takes the state of a new network for `description`, and returns it with all that `origin` has learnt."""
    weights = origin.read_weights()
    if _POSITIONS in weights and _POSITIONS in fresh:
        table, count = weights[_POSITIONS], len(fresh[_POSITIONS])
        weights[_POSITIONS] = _resampled(table, count) if description.task == "images" else table[:count]
    if hasattr(description, "classes"):
        if rows := head_rows(origin.description.classes, description.classes):
            weights |= {part: weights[part][rows] for part in _CLASSIFIER}
        else:
            # From zero, a new head sends no random gradient into the pretrained layers.
            weights |= {part: torch.zeros(fresh[part].shape) for part in _CLASSIFIER}
    unused = [weight for weight in weights if weight not in fresh and not may_be_new(weight)]
    require(not unused, f"With these settings, weights of {name} would be left unused: {listing(unused, 4)}.")
    missing = [weight for weight in fresh if weight not in weights and not may_be_new(weight)]
    require(not missing, f"These settings need weights that {name} lacks: {listing(missing, 4)}.")
    for weight in fresh.keys() & weights.keys():
        have, need = tuple(weights[weight].shape), tuple(fresh[weight].shape)
        require(have == need, f"The weight {weight} has the shape {have} in {name}, and these settings need {need}.")
    return {weight: weights.get(weight, tensor) for weight, tensor in fresh.items()}


def _resampled(table: Tensor, count: int) -> Tensor:
    """A square grid's position vectors, interpolated to a grid of `count` (Dosovitskiy et al., 2021)."""
    grid = table.unflatten(0, (math.isqrt(len(table)), -1)).permute(2, 0, 1)[None]
    return F.interpolate(grid, size=math.isqrt(count), mode="bicubic")[0].flatten(1).T
