from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triptych.training.sharding import share_of, whole

_MOMENTUM = 0.95


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for the matrices, and `adamw` for the rest.

    They are one Optimizer, since Lightning clips and accumulates only for one. The update is scaled to the size of
    AdamW's (Liu et al., 2025), so that the two can share a learning rate.
    """

    def __init__(self, matrices: list[dict[str, Any]], adamw: torch.optim.AdamW) -> None:
        super().__init__([*adamw.param_groups, *matrices], {})
        self._adamw, self._adamw_groups = adamw, len(adamw.param_groups)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # Loading a checkpoint replaces both, so they are lent again each time.
        self._adamw.param_groups, self._adamw.state = self.param_groups[: self._adamw_groups], self.state
        self._adamw.step()
        for group in self.param_groups[self._adamw_groups :]:
            self._step_matrices(group)
        return loss

    def _step_matrices(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            # A convolution counts as a matrix with a row for each filter. Under FSDP2, every rank does this in full.
            updates = orthogonalise(torch.stack([whole(self._nesterov(weight)).flatten(1) for weight in weights]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(
                    share_of(update.reshape(shape), weight), alpha=-group["lr"] * 0.2 * max(update.shape) ** 0.5
                )

    def _nesterov(self, weight: Any) -> Tensor:
        state = self.state[weight]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of (count, rows, columns) near 1, by five Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    # bf16 is enough, but slow on most CPUs.
    x = (matrices.mT if is_tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if is_tall else x).to(matrices.dtype)
