"""Computes attention: from explicit scores, with torch's `scaled_dot_product_attention`, or with the CPU's kernel."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from triptych._support.private_torch import is_transformed
from triptych.core.config import Backend
from triptych.core.kernels import few_queries
from triptych.core.kernels.compiler import machine
from triptych.core.kernels.fused import suits_kernel
from triptych.core.parts import at_least_fp32, drop
from triptych.core.tiled import Weighting, tiled_attention
from triptych.core.visibility import Visibility, places

Places = tuple[Tensor, Tensor]
"""Holds the indices of some queries, and of some keys, within the sequence."""

_FEW_KEYS = 64
"""Up to this many keys, explicit attention is faster on a CPU, where the fused kernel is slow to set up each head."""
_FEW_KEYS_IN_BF16 = 512
"""The limit is higher in bf16, which speeds up plain products but not the fused kernel. Memory sets this bound."""
_FEW_QUERIES, _MANY_HEADS = 8, 256

_SMALLEST_TILE = 64
_QUERIES_AT_ONCE = 512


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility | None = None,
    *,
    scale: float | Tensor | None = None,
    dropout: float = 0.0,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Computes softmax(scale · QKᵀ) V over the visible keys (Vaswani et al., 2017).

    Takes (batch, heads, tokens, head width) tensors. Returns the output and, from the explicit back end, the
    (batch, heads, queries, keys) weights. `scale` defaults to 1/√(head width). A query that sees no key gives zeros.
    """
    visibility = visibility or Visibility()
    if isinstance(scale, Tensor):  # The kernels take a number, which would get no gradient.
        query, scale = query * scale.to(query.dtype), 1.0
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if backend == "explicit":
        return explicit_attention(query, key, value, places(query, key), visibility, scale, dropout)
    is_step = backend == "auto" and not dropout and _hides_only_padding(query, visibility)
    if is_step and few_queries.suits(query, key, value, visibility.key_mask):
        return few_queries.attend(query, key, value, visibility.key_mask, scale), None
    if backend == "auto" and _has_faster_kernel(query, visibility, dropout):
        plain = partial(explicit_in_tiles, scale=scale, dropout=dropout)
        if (output := tiled_attention(query, key, value, visibility, Weighting(scale, dropout), plain)) is not None:
            return output, None
    if backend == "auto" and _is_faster_explicitly(query, key, visibility):
        return explicit_attention(query, key, value, places(query, key), visibility, scale, dropout)[0], None
    return fused_attention(query, key, value, visibility, scale, dropout), None


def dot_product_attention(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Attends without trainable weights: each of the (tokens, width) vectors is its own query, key and value.

    Returns the (tokens, width) context vectors and the (tokens, tokens) weights. Scores are not scaled.
    """
    x = embeddings[None, None]
    context, weights = attend(x, x, x, scale=1.0, backend="explicit")
    assert weights is not None
    return context[0, 0], weights[0, 0]


def _hides_only_padding(query: Tensor, visibility: Visibility) -> bool:
    if torch.compiler.is_compiling():  # A graph must not depend on the length.
        return False
    return not visibility.has_window_or_bias and (not visibility.causal or query.shape[-2] == 1)


def _has_faster_kernel(query: Tensor, visibility: Visibility, dropout: float) -> bool:
    if dropout or visibility.has_window_or_bias:
        return True
    # Without AVX2, as on Apple's CPUs, torch's own kernel may use matrix units that ours cannot.
    return not torch.compiler.is_compiling() and query.shape[-2] > 1 and suits_kernel(query) and machine.has("avx2")


def _is_faster_explicitly(query: Tensor, key: Tensor, visibility: Visibility) -> bool:
    # A compiled or exported graph must not depend on the length.
    if not query.is_cpu or torch.compiler.is_compiling():
        return False
    if query.requires_grad:
        gains_by_bf16 = query.dtype == torch.bfloat16 and visibility.window is None
        return key.shape[-2] <= (_FEW_KEYS_IN_BF16 if gains_by_bf16 else _FEW_KEYS)
    # Beam search asks few queries of many heads. Below 400 terms, torch multiplies without its BLAS, and slowly.
    is_decoding_step = (
        query.shape[-2] <= _FEW_QUERIES < key.shape[-2] <= _FEW_KEYS and query.shape[:-2].numel() >= _MANY_HEADS
    )
    return is_decoding_step and query.shape[-2] * key.shape[-2:].numel() >= 400


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Takes the softmax over the keys where `mask` is True. A query that sees no key gets weights of zero."""
    if mask is None:
        return scores.softmax(-1)
    # A fully hidden row would be NaN, so it sees everything and is zeroed afterwards.
    sees_a_key = mask.any(-1, keepdim=True)
    hidden = torch.zeros_like(mask, dtype=scores.dtype).masked_fill_(~mask & sees_a_key, -torch.inf)
    return (scores + hidden).softmax(-1) * sees_a_key


def explicit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    where: Places,
    visibility: Visibility,
    scale: float,
    dropout: float,
    *,
    modify: Callable[[Tensor, Places], Tensor] | None = None,
    weigh: Callable[[Tensor, Tensor | None], Tensor] = masked_softmax,
) -> tuple[Tensor, Tensor]:
    """Builds the whole matrix of scores, and returns the output and the weights.

    A variant of attention can `modify` the scores, which it gets in fp32, and `weigh` them by its own rule.
    """
    scores = (query * scale) @ key.mT  # Scaling the product instead would overflow sooner in fp16.
    dtype = scores.dtype
    if modify is not None:
        scores = modify(at_least_fp32(scores), where)
    if (bias := visibility.bias(*where)) is not None:
        scores = scores + bias.to(scores.dtype)
    weights = weigh(scores, visibility.mask(*where))
    return drop(weights.to(dtype), dropout) @ value, weights


def explicit_in_tiles(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, scale: float, dropout: float, **rules: Any
) -> Tensor:
    """Gives the output of `explicit_attention`, which takes the `rules`, without the whole matrix."""

    def attend_tile(query: Tensor, key: Tensor, value: Tensor, where: Places) -> Tensor:
        return explicit_attention(query, key, value, where, visibility, scale, dropout, **rules)[0]

    return _in_tiles(attend_tile, query, key, value, visibility)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, scale: float, dropout: float
) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16:
        # The CPU kernel's backward pass is several times slower in bf16 than in fp32.
        with torch.autocast("cpu", enabled=False):
            return fused_attention(query.float(), key.float(), value.float(), visibility, scale, dropout).bfloat16()
    if visibility.has_window_or_bias:
        attend_tile = partial(_fused_with_mask, visibility=visibility, scale=scale, dropout=dropout)
        return _in_tiles(attend_tile, query, key, value, visibility)
    if visibility.key_mask is None:
        # is_causal aligns to the top left, which is wrong once keys are cached. One new query sees them all.
        if not visibility.causal or query.shape[-2] == 1:
            return _sdpa(query, key, value, visibility, dropout_p=dropout, scale=scale)
        if query.shape[-2] == key.shape[-2]:
            return _sdpa(query, key, value, visibility, dropout_p=dropout, is_causal=True, scale=scale)
    return _fused_with_mask(query, key, value, places(query, key), visibility, scale, dropout)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, **options: Any) -> Tensor:
    """Chooses the kernel at the call itself, so that a tile which the backward pass repeats gets the same one."""
    # From the H100 on, torch prefers cuDNN's kernel, which builds a plan for each shape. Text has many shapes.
    avoids_cudnn = visibility.grid is None and _may_use_cudnn(query)
    with without_cudnn() if avoids_cudnn else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, **options)


def _may_use_cudnn(query: Tensor) -> bool:
    """Tells whether torch might choose cuDNN's attention kernel, which takes only 16-bit tensors on a GPU."""
    return query.is_cuda and (query.dtype != torch.float32 or torch.is_autocast_enabled("cuda"))


def without_cudnn() -> AbstractContextManager[object]:
    """Rules out cuDNN's attention kernel.

    In eager mode, a caller's own `sdpa_kernel` still narrows the choice, and may ask for cuDNN alone.
    """
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if not torch.compiler.is_compiling():
        cuda = torch.backends.cuda
        enabled = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
        kernels = list(compress(kernels, enabled)) or [SDPBackend.CUDNN_ATTENTION]
    return sdpa_kernel(kernels)


def _fused_with_mask(
    query: Tensor, key: Tensor, value: Tensor, where: Places, visibility: Visibility, scale: float, dropout: float
) -> Tensor:
    mask, bias = visibility.mask(*where), visibility.bias(*where)
    sees_a_key = None
    # The CPU kernel gives a fully hidden row zeros. Others differ, so there it sees everything and is zeroed after.
    if mask is not None and (not query.is_cpu or torch.compiler.is_compiling()):
        sees_a_key = mask.any(-1, keepdim=True)
        mask = mask | ~sees_a_key
    if bias is not None:
        mask = (bias if mask is None else bias.masked_fill(~mask, -torch.inf)).to(query.dtype)
    output = _sdpa(query, key, value, visibility, attn_mask=mask, dropout_p=dropout, scale=scale)
    return output if sees_a_key is None else output * sees_a_key


Tile = tuple[Tensor, Tensor, Tensor, Places]
"""A tile holds some queries, the keys and values that they may see, and the indices of both."""


def _in_tiles(
    attend_tile: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, visibility: Visibility
) -> Tensor:
    """Joins the tiles' outputs. Those of a long input are computed again in the backward pass, and keep no scores."""
    is_eager = not torch.compiler.is_compiling() and not is_transformed()
    if is_eager and torch.is_grad_enabled() and visibility.window is None and query.shape[-2] > _QUERIES_AT_ONCE:
        attend_tile = partial(checkpoint, attend_tile, use_reentrant=False)
    return torch.cat([attend_tile(*tile) for tile in tiles(query, key, value, visibility)], dim=-2)


def tiles(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Iterator[Tile]:
    """Splits the queries into tiles, so that no matrix holds every score.

    With a window, a tile gets only the keys near it.
    """
    if visibility.reach is None:
        yield from _query_tiles(query, key, value, visibility.causal)
        return
    length, leading = key.shape[-2], visibility.global_tokens
    size = max(visibility.reach, _SMALLEST_TILE)
    # Cached decoding has few queries anyway, and an exported graph must not depend on one length.
    if torch.compiler.is_exporting() or query.shape[-2] != length or length - leading <= 3 * size:
        yield query, key, value, places(query, key)
        return
    everywhere = places(query, key)[1]
    cuts = list(range(leading, length, size))
    sizes = [end - start for start, end in zip([0, *cuts], [*cuts, length], strict=True)]
    # Splitting, unlike slicing, has a backward pass that does not fill a whole sequence for each tile.
    queries, keys, values = (tensor.split(sizes, dim=-2) for tensor in (query, key, value))
    where = everywhere.split(sizes)
    if leading:
        yield queries[0], key, value, (where[0], everywhere)
    for tile in range(1, len(sizes)):
        near = [0, *range(max(1, tile - 1), min(len(sizes), tile + (1 if visibility.causal else 2)))]
        near_keys, near_values = (torch.cat([parts[i] for i in near], dim=-2) for parts in (keys, values))
        yield queries[tile], near_keys, near_values, (where[tile], torch.cat([where[i] for i in near]))


def _query_tiles(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Iterator[Tile]:
    queries, keys = places(query, key)
    if torch.compiler.is_compiling():
        yield query, key, value, (queries, keys)
        return
    end = len(keys) - len(queries)
    for part, where in zip(query.split(_QUERIES_AT_ONCE, -2), queries.split(_QUERIES_AT_ONCE), strict=True):
        end += len(where)
        # A count of operations must include the masked half of the scores, as it does for a fused kernel.
        seen = slice(end if causal and not is_transformed() else None)
        yield part, key[..., seen, :], value[..., seen, :], (where, keys[seen])
