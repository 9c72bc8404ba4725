"""Hands a call of attention to the device's kernel, as one function for a score and one for what is visible."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from triptych.core.kernels import attention as kernel
from triptych.core.kernels.cuda import flex, gate
from triptych.core.kernels.dropout import draw_seed
from triptych.core.kernels.formula import Symbol, Trace, Untraceable
from triptych.core.kernels.fused import suits_kernel
from triptych.core.kernels.mods import Mod, Mods, can_fold, fold
from triptych.core.visibility import Visibility

_FEWEST_QUERIES = 8
"""A tile has lanes for 16 queries or more, so a decoding step would leave most of them idle."""


@dataclass(frozen=True)
class Weighting:
    """Says how scores become weights. The functions are those of `FlexStep`."""

    scale: float
    dropout: float = 0.0
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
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
    if not (
        suits_kernel(query, key, value, weighting.sinks) and _fits(query, key, value, visibility.key_mask, weighting)
    ):
        return None
    try:
        trace, rule = _traced(query, key, visibility, weighting)
    except Exception as error:  # A user's function may do anything. The plain form computes it, or says what is wrong.
        reason = error if isinstance(error, Untraceable) else gate.describe_error(error)
        gate.say_once(f"Attention runs in plain tiles, which are slower, since its kernel cannot compute: {reason}.")
        return None
    longest = key.shape[2] + query.shape[2]
    reach = longest if visibility.reach is None else min(math.ceil(visibility.reach), longest)
    dropout, seed = (float(weighting.dropout), draw_seed()) if weighting.dropout else (None, 0)
    call = kernel.Call(float(weighting.scale), reach, visibility.global_tokens, dropout, seed)
    return kernel.attend.run(query, key, value, weighting.sinks, rule, call, *trace.arguments)


def _fits(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, weighting: Weighting) -> bool:
    return (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape == (*query.shape[:2], value.shape[2], query.shape[3])
        and value.shape[:2] == query.shape[:2]
        and query.shape[2] >= _FEWEST_QUERIES
        and max(query.shape[3], value.shape[3]) <= kernel.WIDEST
        and (weighting.sinks is None or weighting.sinks.shape == query.shape[1:2])
        and (key_mask is None or key_mask.shape == (query.shape[0], key.shape[2]))
        and 0 <= weighting.dropout < 1
    )


def _traced(query: Tensor, key: Tensor, visibility: Visibility, weighting: Weighting) -> tuple[Trace, kernel.Rule]:
    if not can_fold(visibility):
        raise Untraceable("a score bias without a method `at`")
    own = Mods(_giving(float, weighting.score_mod), _giving(bool, weighting.mask_mod))
    mods, trace = fold(query, key, visibility, own, with_tensors=False), Trace()
    owners = trace.input("batch", int, owns=query.shape[0]), trace.input("head", int, owns=query.shape[1])
    place = *owners, trace.input("query", int), trace.input("key", int)
    score: Any = trace.input("score", float)
    score = mods.score(score, *place) if mods.score else score
    visible: Any = mods.mask(*place) if mods.mask else None
    is_sparse = any(part is not None for part in (visibility.key_mask, visibility.window, weighting.mask_mod))
    visible = None if visible is None else visible.step
    return trace, kernel.Rule(score.step, visible, visibility.causal, is_sparse, weighting.is_sigmoid)


def _giving(kind: type, function: Mod | None) -> Mod | None:
    """Leaves a function that gives anything but such a number to the plain form, which says what is wrong with it."""

    def checked(*inputs: Any) -> Any:
        assert function is not None
        if not isinstance(result := function(*map(Symbol.clone, inputs)), Symbol) or result.kind is not kind:
            raise Untraceable(f"a function that gives no {kind.__name__}")
        return result

    return function and checked
