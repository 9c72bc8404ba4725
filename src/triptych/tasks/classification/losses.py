"""A classifier's losses, summed over a batch. Targets are (batch, classes) probabilities, or class numbers.

Smoothing is spread over the classes, and left out of their weights: weighted, it would favour rare classes.
"""

import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
    targets = _as_probabilities(targets, logits)
    losses = F.cross_entropy(logits.float(), targets, label_smoothing=smoothing, reduction="none")
    if weights is not None:
        losses = losses * (targets * weights.to(logits.device, non_blocking=True)).sum(1)
    return losses.sum()


def binary_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
    targets = _as_probabilities(targets, logits)
    smoothed = targets * (1 - smoothing) + smoothing / targets.shape[1]
    losses = F.binary_cross_entropy_with_logits(logits.float(), smoothed, reduction="none")
    if weights is not None:
        losses = losses * (1 + targets * (weights.to(logits.device, non_blocking=True) - 1))
    return losses.sum()


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Takes outputs and targets as (batch, 1) standardised values."""
    return F.mse_loss(outputs.float(), targets.float().view_as(outputs), reduction="sum")


def _as_probabilities(targets: Tensor, logits: Tensor) -> Tensor:
    return (F.one_hot(targets, logits.shape[1]) if targets.ndim == 1 else targets).float()
