"""The plain training loop that the peers, and Triptych's bare model, are timed in."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.speed.job import WARM_UP, measurement
from benchmarks.speed.machine import DTYPES, clock

Batch = dict[str, Any]
"""Tensors, with the batch's `real` tokens or images and its `flops`."""
Loop = Callable[[list[Batch], int], dict[str, Any]]
"""Trains on the batches, of which so many are not timed."""


def train(
    model: nn.Module,
    loss: Callable[[Batch], Tensor],
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    device: str,
    precision: str = "fp32",
    warm_up: int = WARM_UP,
) -> dict[str, Any]:
    units = flops = 0
    model.train()
    for step, batch in enumerate(batches, 1):
        on_device = {k: v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for k, v in batch.items()}
        with torch.autocast(device, DTYPES["bf16"], enabled=precision == "bf16"):
            value = loss(on_device)
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == warm_up:
            started = clock(device)
        elif step > warm_up:
            units, flops = units + batch["real"], flops + batch["flops"]
    return measurement(units, flops, clock(device) - started)
