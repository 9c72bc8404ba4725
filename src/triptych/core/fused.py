"""The fused back end: the cheapest way to tell `scaled_dot_product_attention` what is visible."""

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.visibility import Visibility, places
from triptych.core.window import tiles

_HIDING = 1024.0
"""Exact in 16 bits, and its square, as a score, leaves a key no weight."""


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, scale: float, dropout: float
) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16:
        # The CPU kernel's backward pass is several times slower in bf16 than in fp32.
        with torch.autocast("cpu", enabled=False):
            return fused_attention(query.float(), key.float(), value.float(), visibility, scale, dropout).bfloat16()
    if visibility.window is not None:
        return torch.cat([_masked(*t, visibility, scale, dropout) for t in tiles(query, key, value, visibility)], -2)
    if visibility.position_bias is None and visibility.key_mask is None:
        # is_causal aligns to the top left, which is wrong once keys are cached. One new query sees them all.
        if not visibility.causal or query.shape[-2] == 1:
            return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, scale=scale)
        if query.shape[-2] == key.shape[-2]:
            return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, scale=scale)
    elif visibility.position_bias is None and not visibility.causal and _has_flash_kernel(query):
        assert visibility.key_mask is not None
        return _padding_as_channel(query, key, value, visibility.key_mask, scale, dropout)
    return _masked(query, key, value, places(query, key), visibility, scale, dropout)


def _masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    where: tuple[Tensor, Tensor],
    visibility: Visibility,
    scale: float,
    dropout: float,
) -> Tensor:
    mask, bias = visibility.mask(*where), visibility.bias(*where)
    sees_a_key = None
    # The CPU kernel gives a fully hidden row zeros. Others differ, so there it sees everything and is zeroed after.
    if mask is not None and (not query.is_cpu or torch.compiler.is_compiling()):
        sees_a_key = mask.any(-1, keepdim=True)
        mask = mask | ~sees_a_key
    if bias is not None:
        mask = (bias if mask is None else bias.masked_fill(~mask, -torch.inf)).to(query.dtype)
    output = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    return output if sees_a_key is None else output * sees_a_key


def _has_flash_kernel(query: Tensor) -> bool:
    return query.is_cuda and query.dtype in (torch.float16, torch.bfloat16)


def _padding_as_channel(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor, scale: float, dropout: float
) -> Tensor:
    """Flash kernels take no mask. So padding is hidden by one more channel, whose product is hugely negative."""
    width, sees_a_key = query.shape[-1], key_mask.any(-1, keepdim=True)
    extra = 8 - width % 8  # They take multiples of 8.
    hiding = ((~key_mask & sees_a_key) * -_HIDING).to(key.dtype)[:, None, :, None].expand(*key.shape[:-1], 1)
    query = F.pad(query, (0, extra), value=_HIDING)
    key, value = torch.cat([key, F.pad(hiding, (0, extra - 1))], dim=-1), F.pad(value, (0, extra))
    output = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, scale=scale)
    return output[..., :width] * sees_a_key[..., None, None]
