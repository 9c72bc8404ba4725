"""Hands a call of attention to the device's kernel, as one function for a score and one for what is visible."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triptych.core.kernels import attention as kernel
from triptych.core.kernels.cuda import flex, gate
from triptych.core.kernels.dropout import draw_seed
from triptych.core.kernels.formula import Symbol, Trace, Untraceable
from triptych.core.kernels.fused import suits_kernel
from triptych.core.visibility import Visibility

_FEWEST_QUERIES = 8
"""A tile has lanes for 16 queries or more, so a decoding step would leave most of them idle."""


@dataclass(frozen=True)
class Weighting:
    """Says how scores become weights. The functions are those of `FlexStep`."""

    scale: float
    dropout: float = 0.0
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    sinks: Tensor | None = None
    is_sigmoid: bool = False


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    weighting: Weighting,
    plain: Callable[..., Tensor],
) -> Tensor | None:
    """Returns the kernel's output, or None if the caller must compute `plain(query, key, value, visibility)`."""
    if gate.is_on_gpu(query):
        is_softmax = not weighting.dropout and weighting.sinks is None and not weighting.is_sigmoid
        if not is_softmax or weighting.scale != query.shape[-1] ** -0.5:
            return None
        return flex.attend(query, key, value, visibility, weighting.score_mod, weighting.mask_mod, plain)
    if not (suits_kernel(query, key, value, weighting.sinks) and _fits(query, key, value, weighting)):
        return None
    trace = Trace()
    batch, head = (
        trace.input(name, int, owns=size) for name, size in zip(("batch", "head"), query.shape, strict=False)
    )
    place = batch, head, trace.input("query", int), trace.input("key", int)
    try:
        score = _score(trace.input("score", float), place, visibility, weighting, key.shape[2])
        visible = _visible(place, visibility, weighting)
    except Exception:  # A user's function may do anything. The plain form computes it, or says what is wrong.
        return None
    is_sparse = any(part is not None for part in (visibility.key_mask, visibility.window, weighting.mask_mod))
    rule = kernel.Rule(
        score.step, None if visible is None else visible.step, visibility.causal, is_sparse, weighting.is_sigmoid
    )
    reach = key.shape[2] + query.shape[2] if visibility.reach is None else visibility.reach
    dropout, seed = (float(weighting.dropout), draw_seed()) if weighting.dropout else (None, 0)
    call = kernel.Call(float(weighting.scale), reach, visibility.global_tokens, dropout, seed)
    return kernel.attend.run(
        query, key, value, weighting.sinks, partial(plain, visibility=visibility), rule, call, *trace.arguments
    )


def _fits(query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> bool:
    return (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape == (*query.shape[:2], value.shape[2], query.shape[3])
        and value.shape[:2] == query.shape[:2]
        and query.shape[2] >= _FEWEST_QUERIES
        and max(query.shape[3], value.shape[3]) <= kernel.WIDEST
        and (weighting.sinks is None or weighting.sinks.shape == query.shape[1:2])
        and weighting.dropout < 1
    )


def _score(score: Any, place: tuple[Any, ...], visibility: Visibility, weighting: Weighting, keys: int) -> Symbol:
    _, head, query, key = place
    if weighting.score_mod is not None:
        score = _checked(weighting.score_mod(score, *place), float)
    biases = [] if visibility.score_bias is None else [visibility.score_bias.at(*place)]  # type: ignore[attr-defined]
    if visibility.position_bias is not None:
        # The bias depends only on the offset, so one table holds it for every pair.
        extents = visibility.grid or (keys,)
        offsets = torch.cartesian_prod(*(torch.arange(extent - 1, -extent, -1) for extent in extents))
        table = visibility.position_bias(offsets.view(1, -1, len(extents)), visibility.causal)
        gaps = zip(_gaps(query, key, visibility), extents, strict=True)
        table = table.reshape(-1, *(2 * extent - 1 for extent in extents))
        biases.append(table[head, *(gap + (extent - 1) for gap, extent in gaps)])
    for bias in biases:
        score = score + (
            torch.where(_is_global(query, key, visibility), 0.0, bias) if visibility.global_tokens else bias
        )
    return score


def _visible(place: tuple[Any, ...], visibility: Visibility, weighting: Weighting) -> Symbol | None:
    batch, _, query, key = place
    conditions = [] if visibility.key_mask is None else [_checked(visibility.key_mask[batch, key], bool)]
    if weighting.mask_mod is not None:
        conditions.append(_checked(weighting.mask_mod(*place), bool))
    if visibility.causal:
        conditions.append(key <= query)
    if visibility.window is not None:
        is_global = _is_global(query, key, visibility)
        conditions += [(gap.abs() <= visibility.window) | is_global for gap in _gaps(query, key, visibility)]
    while len(conditions) > 1:
        conditions.append(conditions.pop() & conditions.pop())
    return conditions[0] if conditions else None


def _gaps(query: Any, key: Any, visibility: Visibility) -> list[Any]:
    """Returns how far the query lies after the key, along each axis."""
    if visibility.grid is None:
        return [query - key]
    columns = visibility.grid[1]
    query, key = ((token - visibility.global_tokens).clamp(min=0) for token in (query, key))
    return [query // columns - key // columns, query % columns - key % columns]


def _is_global(query: Any, key: Any, visibility: Visibility) -> Any:
    return (query < visibility.global_tokens) | (key < visibility.global_tokens)


def _checked(result: Any, kind: type) -> Symbol:
    if not isinstance(result, Symbol) or result.kind is not kind:
        raise Untraceable(f"no {kind.__name__}")
    return result
