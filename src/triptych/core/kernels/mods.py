"""Folds a `Visibility` and a step's own functions into one score_mod and one mask_mod, for either device's kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triptych.core.visibility import Visibility

Mod = Callable[..., Tensor]


class Mods(NamedTuple):
    score: Mod | None
    mask: Mod | None


def can_fold(visibility: Visibility) -> bool:
    """A score bias must offer `at(batch, head, query, key)`, which gives one entry, since a kernel builds no matrix.

    torch refuses an `at` that indexes one tensor twice, if that tensor needs a gradient. Give each use its own clone.
    """
    return visibility.score_bias is None or hasattr(visibility.score_bias, "at")


def fold(query: Tensor, key: Tensor, visibility: Visibility, own: Mods, *, with_tensors: bool = True) -> Mods:
    """Returns functions of the indices within `query` and `key`. Those in `own` get indices within the sequence.

    FlexAttention wants numbers captured as tensors, so that another length or window needs no other kernel.
    """
    layout = _Layout(query, key, visibility, with_tensors)
    return Mods(_score_mod(query, key, visibility, layout, own.score), _mask_mod(visibility, layout, own.mask))


class _Layout:
    """Does for single indices what `Visibility` does for vectors of them."""

    def __init__(self, query: Tensor, key: Tensor, visibility: Visibility, with_tensors: bool) -> None:
        self.device, self.with_tensors, cached = key.device, with_tensors, key.shape[-2] - query.shape[-2]
        self.cached = self.number(cached) if cached else None
        self.global_tokens = self.number(visibility.global_tokens) if visibility.global_tokens else None
        self.columns = self.number(visibility.grid[1]) if visibility.grid else None

    def number(self, value: int) -> Any:
        return torch.full((), value, dtype=torch.int32, device=self.device) if self.with_tensors else value

    def place(self, query: Tensor) -> Tensor:
        return query if self.cached is None else query + self.cached

    def offsets(self, query: Tensor, key: Tensor) -> list[Tensor]:
        if self.global_tokens is not None:
            query, key = (query - self.global_tokens).clamp(min=0), (key - self.global_tokens).clamp(min=0)
        if self.columns is None:
            return [key - query]
        return [key // self.columns - query // self.columns, key % self.columns - query % self.columns]

    def if_global(self, query: Tensor, key: Tensor, then: bool | float, otherwise: Tensor) -> Tensor:
        if self.global_tokens is None:
            return otherwise
        return torch.where((query < self.global_tokens) | (key < self.global_tokens), then, otherwise)


def _mask_mod(visibility: Visibility, layout: _Layout, own: Mod | None) -> Mod | None:
    key_mask, causal = visibility.key_mask, visibility.causal
    window = None if visibility.window is None else layout.number(visibility.window)
    if key_mask is None and not causal and window is None and own is None:
        return None

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        query = layout.place(query)
        visible = key <= query if causal else key >= 0
        if key_mask is not None:
            visible = visible & key_mask[batch, key]
        if window is not None:
            for offset in layout.offsets(query, key):
                visible = visible & layout.if_global(query, key, True, offset.abs() <= window)
        return visible if own is None else visible & own(batch, head, query, key)

    return mask_mod


def _score_mod(query: Tensor, key: Tensor, visibility: Visibility, layout: _Layout, own: Mod | None) -> Mod | None:
    biases = [] if visibility.score_bias is None else [visibility.score_bias.at]  # type: ignore[attr-defined]
    if visibility.position_bias is not None:
        biases.append(_position_bias(query, key, visibility, layout))
    if own is None and not biases:
        return None

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        query = layout.place(query)
        if own is not None:
            score = own(score, batch, head, query, key)
        for bias in biases:
            score = score + layout.if_global(query, key, 0, bias(batch, head, query, key))
        return score

    return score_mod


def _position_bias(query: Tensor, key: Tensor, visibility: Visibility, layout: _Layout) -> Mod:
    """Tabulates the bias of every offset that can occur. The table grows with the length, and not with its square."""
    assert visibility.position_bias is not None
    sizes = visibility.grid or (max(query.shape[-2], key.shape[-2]),)
    axes = torch.meshgrid(*(torch.arange(1 - size, size, device=key.device) for size in sizes), indexing="ij")
    table = visibility.position_bias(torch.stack(axes, dim=-1).view(1, -1, len(sizes)), visibility.causal)[:, 0]
    table = table.float().expand(query.shape[1], -1).contiguous()
    centre, row_length = layout.number(table.shape[1] // 2), layout.number(2 * sizes[-1] - 1)

    def bias(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        offsets = layout.offsets(query, key)
        return table[head, centre + (offsets[0] if len(offsets) == 1 else offsets[0] * row_length + offsets[1])]

    return bias
