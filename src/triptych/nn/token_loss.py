"""Computes the output layer and its cross-entropy a chunk of tokens at a time, so that the logits never all exist.

Once its targets are bound, each loss here serves as the `head` of a text model's `forward`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.core.parts import linear
from triptych.nn import token_loss_kernel


def summed_token_loss(features: Tensor, table: Tensor, *, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
    """Sums `F.cross_entropy` over the (batch, tokens) targets that are not `ignored`. Training uses this."""
    device = features.device.type
    precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype
    inputs = features.flatten(0, 1), table, targets.flatten()
    return _TokenLoss.apply(*inputs, ignored, smoothing, precision)


def sequence_losses(features: Tensor, table: Tensor, *, targets: Tensor, ignored: int) -> Tensor:
    """Returns each row's negative log-likelihood, (batch,). Scoring uses this."""
    return token_losses(features, table, targets=targets, ignored=ignored).sum(1)


def token_losses(features: Tensor, table: Tensor, *, targets: Tensor, ignored: int) -> Tensor:
    """Returns each target's negative log-likelihood, (batch, tokens), or 0 where it is `ignored`."""
    size = chunk_size(table)
    chunks = zip(features.flatten(0, 1).split(size), targets.flatten().split(size), strict=True)
    losses = [F.cross_entropy(linear(x, table), y, ignore_index=ignored, reduction="none") for x, y in chunks]
    return torch.cat(losses).view_as(targets)


def chunk_size(table: Tensor) -> int:
    """A CPU wants a chunk's logits to stay in its cache, and a GPU wants few kernel launches."""
    return max(256, 2**17 // len(table)) if table.is_cpu else 4096


def loss_and_gradients(
    features: Tensor,
    table: Tensor,
    targets: Tensor,
    ignored: int,
    smoothing: float,
    precision: torch.dtype,
    trains_table: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss, and its gradients for the features and the table. Matrices are multiplied in `precision`."""
    is_counted, options = targets != ignored, (smoothing, precision, trains_table)
    if not features.is_cpu:  # Only a CPU skips the padding, since counting it would force a GPU to synchronise.
        counted = is_counted[:, None]
        losses, feature_gradient, table_gradient = _by_chunks(features * counted, table, targets * is_counted, *options)
        return (losses * is_counted).sum(), feature_gradient.mul_(counted), table_gradient
    rows = is_counted.nonzero()[:, 0]
    losses, found, table_gradient = _by_chunks(features.index_select(0, rows), table, targets[rows], *options)
    return losses.sum(), features.new_zeros(features.shape).index_copy_(0, rows, found), table_gradient


def _by_chunks(
    features: Tensor, table: Tensor, targets: Tensor, smoothing: float, precision: torch.dtype, trains_table: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's loss, and the gradients of their sum."""
    inputs, weights, size = features.to(precision), table.to(precision), chunk_size(table)
    losses, feature_gradient = features.new_empty(len(targets), dtype=torch.float32), features.new_empty(features.shape)
    table_gradient = table.new_zeros(table.shape if trains_table else 0)
    for start in range(0, len(targets), size):
        chunk = slice(start, start + size)
        x, y = inputs[chunk], targets[chunk, None]
        losses[chunk], logit_gradient = _losses_and_logit_gradient((x @ weights.T).float(), y, smoothing)
        logit_gradient = logit_gradient.to(precision)
        feature_gradient[chunk] = logit_gradient @ weights
        if trains_table and precision == table.dtype:
            table_gradient.addmm_(logit_gradient.T, x)
        elif trains_table:
            table_gradient += logit_gradient.T @ x
        del logit_gradient  # This frees its memory before the next chunk needs its own.
    return losses, feature_gradient, table_gradient


def _losses_and_logit_gradient(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Returns the losses, and their gradients with respect to the logits. The logits may be overwritten."""
    lead = logits.amax(-1) - (1 - smoothing) * logits.gather(1, targets)[:, 0]
    if smoothing:
        lead -= smoothing * logits.mean(-1)
    probabilities = torch.softmax(logits, -1, out=logits if logits.is_cpu else None)
    # The loss is computed through the likeliest token, whose probability cannot underflow.
    losses = lead - probabilities.amax(-1).log()
    probabilities.scatter_(1, targets, probabilities.gather(1, targets) - (1 - smoothing))
    return losses, probabilities.sub_(smoothing / logits.shape[1]) if smoothing else probabilities


def _shapes(features: Tensor, table: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    table_gradient = table.new_empty(table.shape if rest[-1] else 0)
    return features.new_empty((), dtype=torch.float32), features.new_empty(features.shape), table_gradient


# A custom operator keeps torch.compile from unrolling the loop anew for each number of tokens.
_operator = torch.library.custom_op("triptych::token_loss", loss_and_gradients, mutates_args=())
_operator.register_fake(_shapes)


class _TokenLoss(torch.autograd.Function):
    """Finds the gradients with the loss, so that the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        table: Tensor,
        targets: Tensor,
        ignored: int,
        smoothing: float,
        precision: torch.dtype,
    ) -> Tensor:
        inputs, trains_table = (features, table, targets, ignored, smoothing), ctx.needs_input_grad[1]
        if token_loss_kernel.suits(features, table, targets, precision):
            loss, *gradients = token_loss_kernel.loss_and_gradients(*inputs, trains_table)
        else:
            loss, *gradients = _operator(*inputs, precision, trains_table)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        feature_gradient, table_gradient = ctx.saved_tensors
        return feature_gradient * scale, table_gradient * scale if ctx.needs_input_grad[1] else None, *[None] * 4


def without_padding(logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Gives (tokens, vocabulary) logits and (tokens,) ids of the targets that count."""
    is_real = targets != ignored
    return logits[is_real].float(), targets[is_real]


def features_alone(features: Tensor, _table: Tensor) -> Tensor:
    """Serves as a head that returns the features and computes no logits."""
    return features
