"""The output layer and its cross-entropy as one step, a chunk of tokens at a time, so that logits are never all held.

Each is a `head` for a text model's `forward`, once its targets are bound.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Head = Callable[[Tensor, Tensor], Tensor]
"""Takes (batch, tokens, width) features and the (vocabulary, width) table. `F.linear` is the one that gives logits."""


def summed_token_loss(features: Tensor, table: Tensor, *, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
    """For training: `F.cross_entropy` of the logits, summed over the (batch, tokens) targets that are not `ignored`."""
    device = features.device.type
    precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype
    inputs = features.flatten(0, 1), table, targets.flatten()
    return _operator(*inputs, ignored, smoothing, precision, table.requires_grad)[0]


def sequence_losses(features: Tensor, table: Tensor, *, targets: Tensor, ignored: int) -> Tensor:
    """For scoring: each row's negative log-likelihood, (batch,)."""
    return token_losses(features, table, targets=targets, ignored=ignored).sum(1)


def token_losses(features: Tensor, table: Tensor, *, targets: Tensor, ignored: int) -> Tensor:
    """Each target's negative log-likelihood, (batch, tokens), or 0 where it is `ignored`."""
    size = _chunk_size(features)
    chunks = zip(features.flatten(0, 1).split(size), targets.flatten().split(size), strict=True)
    losses = [F.cross_entropy(F.linear(x, table), y, ignore_index=ignored, reduction="none") for x, y in chunks]
    return torch.cat(losses).view_as(targets)


def _chunk_size(features: Tensor) -> int:
    """A CPU wants a chunk's logits to stay in its cache, and a GPU wants few kernel launches."""
    return 256 if features.is_cpu else 4096


def loss_and_gradients(
    features: Tensor,
    table: Tensor,
    targets: Tensor,
    ignored: int,
    smoothing: float,
    precision: torch.dtype,
    trains_table: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and its gradients by the features and the table. Matrices are multiplied in `precision`."""
    is_counted = targets != ignored
    # Leaving padding out needs its count, for which a GPU would have to be waited for.
    rows = is_counted.nonzero()[:, 0] if features.is_cpu else torch.arange(len(targets), device=targets.device)
    inputs, weights, targets = (features * is_counted[:, None]).to(precision), table.to(precision), targets * is_counted
    losses = torch.zeros(len(targets), device=targets.device, dtype=torch.float32)
    by_features, by_table = features.new_zeros(features.shape), table.new_zeros(table.shape if trains_table else 0)
    for chunk in rows.split(_chunk_size(features)):
        x, y = inputs[chunk], targets[chunk, None]
        losses[chunk], errors = _losses_and_errors((x @ weights.T).float(), y, smoothing)
        errors = errors.to(precision)
        by_features[chunk] = (errors @ weights).to(features.dtype)
        if trains_table and precision == table.dtype:
            by_table.addmm_(errors.T, x)
        elif trains_table:
            by_table += errors.T @ x
        del errors  # Before the next chunk's are made.
    return (losses * is_counted).sum(), by_features.mul_(is_counted[:, None]), by_table


def _losses_and_errors(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The errors are the losses' gradient by the logits, whose memory they may take over."""
    lead = logits.amax(-1) - (1 - smoothing) * logits.gather(1, targets)[:, 0]
    if smoothing:
        lead -= smoothing * logits.mean(-1)
    probabilities = torch.softmax(logits, -1, out=logits if logits.is_cpu else None)
    losses = lead - probabilities.amax(-1).log()  # By way of the likeliest token, whose probability cannot underflow.
    probabilities.scatter_(1, targets, probabilities.gather(1, targets) - (1 - smoothing))
    return losses, probabilities.sub_(smoothing / logits.shape[1]) if smoothing else probabilities


def _shapes(features: Tensor, table: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    by_table = table.new_empty(table.shape if rest[-1] else 0)
    return features.new_empty((), dtype=torch.float32), features.new_empty(features.shape), by_table


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, scale: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    by_features, by_table = ctx.saved_tensors
    return by_features * scale, by_table * scale if ctx.needs_input_grad[1] else None, *[None] * 5


# An operator, so that torch.compile does not unroll the loop for each number of tokens.
_operator = torch.library.custom_op("triptych::token_loss", loss_and_gradients, mutates_args=())
_operator.register_fake(_shapes)
_operator.register_autograd(_backward, setup_context=_keep_gradients)


def without_padding(logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Gives (tokens, vocabulary) logits and (tokens,) ids of the targets that count."""
    is_real = targets != ignored
    return logits[is_real].float(), targets[is_real]


def features_alone(features: Tensor, _table: Tensor) -> Tensor:
    """A head that computes no logits."""
    return features
