"""Computes the divergence from a teacher's next-token distribution, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor

from triptych.nn.token_loss import chunk_size


def summed_token_divergence(
    features: Tensor, table: Tensor, teacher: tuple[Tensor, Tensor], is_counted: Tensor, temperature: float
) -> Tensor:
    """Sums KL(teacher ‖ student) over the counted tokens. `teacher` holds its own features and output table.

    Both are softened by `temperature`, whose square keeps the gradient's size (Hinton et al., 2015).
    """
    return _Divergence.apply(
        features.flatten(0, 1), table, teacher[0].flatten(0, 1), teacher[1], is_counted.flatten(), temperature
    )


class _Divergence(torch.autograd.Function):
    """Finds the gradients with the loss, so that no chunk's logits are kept."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, table: Tensor, theirs: Tensor, their_table: Tensor, counts: Tensor, heat: float
    ) -> Tensor:
        loss, feature_gradient = features.new_zeros((), dtype=torch.float32), torch.empty_like(features)
        table_gradient = torch.zeros_like(table) if ctx.needs_input_grad[1] else None
        for start in range(0, len(features), size := chunk_size(table)):
            chunk = slice(start, start + size)
            x, count = features[chunk], counts[chunk, None]
            own, wanted = (
                (logits.float() / heat).log_softmax(-1) for logits in (x @ table.T, theirs[chunk] @ their_table.T)
            )
            shares = wanted.exp()
            loss += heat**2 * (wanted.sub_(own).mul_(shares).sum(-1, keepdim=True) * count).sum()
            logit_gradient = own.exp_().sub_(shares).mul_(heat * count).to(table.dtype)
            feature_gradient[chunk] = logit_gradient @ table
            if table_gradient is not None:
                table_gradient += logit_gradient.T @ x.to(table.dtype)
        ctx.save_for_backward(feature_gradient, table_gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), *[None] * 4
