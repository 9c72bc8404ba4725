"""Attention itself: one function, and the two back ends behind it."""

import torch
from torch import Tensor

from triptych.core.config import Backend
from triptych.core.dropout import drop
from triptych.core.fused import fused_attention
from triptych.core.visibility import Visibility, places

_SHORT = 64
"""On a CPU, the fused kernel spends more on setting up each head than on so few keys."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility | None = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """softmax(scale · QKᵀ) V over the visible keys (Vaswani et al., 2017).

    Takes (batch, heads, tokens, head width) tensors. Returns the output and, from the explicit back end, the
    (batch, heads, queries, keys) weights. `scale` defaults to 1/√(head width). A query that sees no key gives zeros.
    """
    visibility = visibility or Visibility()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if backend == "explicit":
        return _explicit(query, key, value, visibility, scale, dropout)
    if backend == "auto" and _is_faster_explicitly(query, key):
        return _explicit(query, key, value, visibility, scale, dropout)[0], None
    return fused_attention(query, key, value, visibility, scale, dropout), None


def dot_product_attention(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Attention with nothing to train: each of the (tokens, width) vectors is its own query, key and value.

    Returns the (tokens, width) context vectors and the (tokens, tokens) weights. Scores are not scaled.
    """
    x = embeddings[None, None]
    context, weights = attend(x, x, x, scale=1.0, backend="explicit")
    assert weights is not None
    return context[0, 0], weights[0, 0]


def _is_faster_explicitly(query: Tensor, key: Tensor) -> bool:
    # A compiled or exported graph must not depend on the length.
    return query.is_cpu and query.requires_grad and not torch.compiler.is_compiling() and key.shape[-2] <= _SHORT


def _explicit(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    where = places(query, key)
    mask, bias = visibility.mask(*where), visibility.bias(*where)
    scores = (query * scale) @ key.transpose(-2, -1)  # Scaled afterwards, fp16 would overflow sooner.
    scores = scores if bias is None else scores + bias.to(scores.dtype)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        # A fully hidden row would be NaN, so it sees everything and is zeroed afterwards.
        sees_a_key = mask.any(-1, keepdim=True)
        hidden = torch.zeros_like(mask, dtype=scores.dtype).masked_fill_(~mask & sees_a_key, -torch.inf)
        weights = (scores + hidden).softmax(-1) * sees_a_key
    return drop(weights, dropout) @ value, weights
