"""A large batch on a CPU, a few examples at a time. It takes about as long, and memory stops growing with the batch."""

from collections.abc import Callable, Sequence

import torch
from lightning import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from triptych.data.loading import Batch

_TOKENS_FOR_A_THREAD = 1024
"""With fewer in a piece, matrix products lose speed."""


def takes_pieces(trainer: Trainer) -> bool:
    """A GPU wants the whole batch, and ranks that exchange gradients expect one backward pass."""
    return isinstance(trainer.strategy, SingleDeviceStrategy) and trainer.strategy.root_device.type == "cpu"


def split_batch(batch: Batch, tokens: int) -> list[Batch]:
    tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
    fewest = _TOKENS_FOR_A_THREAD * max(2, torch.get_num_threads())
    count = max(1, min(len(batch["rows"]), tokens // fewest))
    pieces = zip(*(tensor.tensor_split(count) for tensor in tensors.values()), strict=True)
    return [batch | dict(zip(tensors, piece, strict=True)) for piece in pieces]


def loss_over_pieces(loss_of: Callable[[Batch], Tensor], pieces: Sequence[Batch]) -> Tensor:
    """The sum of their losses. All but the last have had their backward pass, so its own completes the gradient."""
    earlier: Tensor | float = 0.0
    for piece in pieces[:-1]:
        loss = loss_of(piece)
        with torch.autocast("cpu", enabled=False):
            loss.backward()
        earlier = earlier + loss.detach()
    return earlier + loss_of(pieces[-1])
