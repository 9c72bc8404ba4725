"""Acting together when a run has several processes. On one process, each of these is trivial."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy

from triptych.errors import InputError
from triptych.training.signals import handling_stop_signals

_PARENT = "TRIPTYCH_PARENT_PID"
STEPS_BETWEEN_WAITS = 10
"""Reading a number back from a GPU empties its queue of work, so that is not done at each step."""

Result = TypeVar("Result")


class AgreedError(InputError):
    """Raised on every rank at once, so that one of them is enough to report it."""


def join_ranks(trainer: Trainer, module: LightningModule) -> None:
    """Starts and connects the ranks now, as `fit` would, so that they can agree on the run folder first."""
    strategy = trainer.strategy
    if isinstance(strategy, ParallelStrategy):
        strategy.connect(module)
        if _PARENT in os.environ and os.name == "posix":
            threading.Thread(target=_exit_with_parent, args=[int(os.environ[_PARENT])], daemon=True).start()
        if strategy.launcher is not None:
            # The new ranks inherit this, and so outlive a Ctrl-C until they can stop together with rank 0.
            with handling_stop_signals(signal.SIG_IGN):
                os.environ[_PARENT] = str(os.getpid())
                strategy.launcher.launch(lambda: None, trainer=trainer)
                del os.environ[_PARENT]
        strategy.setup_environment()


def _exit_with_parent(parent: int) -> None:
    """A rank whose parent is killed would otherwise wait half an hour for it."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def on_rank_zero(trainer: Trainer, action: Callable[[], Result]) -> Result:
    """Does something once, and gives every rank its result or its refusal."""
    result: Any = None
    if trainer.is_global_zero:
        try:
            result = action()
        except InputError as error:
            result = AgreedError(str(error))
    result = trainer.strategy.broadcast(result)
    if isinstance(result, AgreedError):
        raise result
    return result


def may_confer(trainer: Trainer) -> bool:
    """Whether the ranks compare notes at this step, such as on a request to stop."""
    is_free = trainer.world_size == 1 or trainer.strategy.root_device.type == "cpu"
    return is_free or trainer.global_step % STEPS_BETWEEN_WAITS == 0


def largest(trainer: Trainer, *values: int) -> list[int]:
    """Each value's maximum over the ranks."""
    if trainer.world_size == 1:
        return list(values)
    tensor = torch.tensor(values, device=trainer.strategy.root_device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def gather_lists(trainer: Trainer, items: list[Result]) -> list[Result]:
    """Every rank's items, on every rank."""
    if trainer.world_size == 1:
        return items
    gathered: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(gathered, items)
    return [item for part in gathered for item in part]
