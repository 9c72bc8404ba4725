"""Which tokens a prediction drew on, by three methods. Each is an estimate: `deletion` tests them."""

from collections.abc import Sequence

import torch
from torch import Tensor

METHODS = {
    "attention": "Last layer's attention",
    "rollout": "Rollout",
    "relevance": "Relevance",
}


def rollout(weights: Sequence[Tensor], readout: Tensor) -> Tensor:
    """Attention through all layers, with half of each left to its skip connection (Abnar and Zuidema, 2020).

    Takes one (tokens, tokens) mean over heads for each layer, first layer first, and the (tokens,) shares that the
    prediction is read from. The result sums to 1.
    """
    for layer in reversed(weights):
        mixed = layer + torch.eye(len(layer))
        readout = readout @ (mixed / mixed.sum(-1, keepdim=True))
    return readout


def relevance(weighted: Sequence[Tensor], readout: Tensor) -> Tensor:
    """As rollout, over what `gradient_weighted` gives for each layer (Chefer, Gur and Wolf, 2021). It sums to 1 or 0.

    The readout's own share is left out, since under mean pooling it is the same for every token.
    """
    gathered = torch.zeros_like(readout)
    for layer in reversed(weighted):
        gathered = gathered + (readout + gathered) @ layer
    return gathered / gathered.sum().clamp(min=torch.finfo(gathered.dtype).tiny)


def gradient_weighted(weights: Tensor, output_gradient: Tensor, value: Tensor) -> Tensor:
    """(queries, keys): the mean over heads of each weight times its gradient, where that raises the prediction."""
    return (weights * (output_gradient @ value.mT)).clamp(min=0).mean(0)
