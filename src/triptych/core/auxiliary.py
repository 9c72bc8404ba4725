"""Lets any module log a scalar or add a loss. Outside a training step, both do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Auxiliary:
    """Holds what the modules reported during one forward pass, as (name, mean) pairs in order.

    Each mean is taken at once: a value may be a weight, whose memory FSDP2 frees after its block.
    """

    losses: list[tuple[str, Tensor]] = field(default_factory=list)
    scalars: list[tuple[str, Tensor | float]] = field(default_factory=list)


# This is a plain list, since torch.compile can trace appending to one.
_OPEN: list[Auxiliary] = []


def add_loss(name: str, value: Tensor) -> None:
    """Adds a mean over the batch to the training loss. The calls of one name add up, and are logged as train/NAME."""
    if _OPEN:
        _OPEN[-1].losses.append((name, value.float().mean()))


def log_scalar(name: str, value: Tensor | float) -> None:
    """Logs train/NAME: the mean over its calls, and over the batches and devices of an optimiser step."""
    if _OPEN:
        _OPEN[-1].scalars.append((name, value.detach().float().mean() if isinstance(value, Tensor) else value))


@contextmanager
def collect_auxiliary() -> Iterator[Auxiliary]:
    """Collects the losses and scalars that modules report.

    It must wrap only the forward pass, since activation checkpointing repeats that pass during the backward one.
    """
    _OPEN.append(Auxiliary())
    try:
        yield _OPEN[-1]
    finally:
        _OPEN.pop()
