"""Acting together when a run has several processes, and stopping together on a signal."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy

from triptych._support.processes import STOP_SIGNALS, exit_with_parent
from triptych.errors import InputError

_PARENT = "TRIPTYCH_PARENT_PID"
_FAILED = "triptych/failed"
STEPS_BETWEEN_WAITS = 10
"""Reading a number back from a GPU empties its queue of work, so that is not done at each step."""

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class AgreedError(InputError):
    """Raised on every rank at once, so that one of them is enough to report it."""


def join_ranks(trainer: Trainer, module: LightningModule) -> None:
    """Starts and connects the ranks now, as `fit` would, so that they can agree on the run folder first."""
    strategy = trainer.strategy
    if isinstance(strategy, ParallelStrategy):
        strategy.connect(module)
        if _PARENT in os.environ:
            exit_with_parent(int(os.environ[_PARENT]))
        if strategy.launcher is not None:
            # The new ranks inherit this, and so outlive a Ctrl-C until they can stop together with rank 0.
            with handling_stop_signals(signal.SIG_IGN):
                os.environ[_PARENT] = str(os.getpid())
                strategy.launcher.launch(lambda: None, trainer=trainer)
                del os.environ[_PARENT]
        strategy.setup_environment()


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


def may_synchronise(trainer: Trainer) -> bool:
    """Whether the ranks exchange their state at this step, such as a request to stop."""
    is_free = trainer.world_size == 1 or trainer.strategy.root_device.type == "cpu"
    return is_free or trainer.global_step % STEPS_BETWEEN_WAITS == 0


def all_reduce_max(trainer: Trainer, *values: int) -> list[int]:
    """Gives each value's maximum over the ranks."""
    if trainer.world_size == 1:
        return list(values)
    tensor = torch.tensor(values, device=trainer.strategy.root_device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def gather_lists(trainer: Trainer, items: list[Result]) -> list[Result]:
    """Gives every rank the items of all ranks."""
    if trainer.world_size == 1:
        return items
    gathered: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(gathered, items)
    return [item for part in gathered for item in part]


def announce_failure() -> None:
    """Tells the other ranks that this one is about to end, so that they do not report its lost connection."""
    with suppress(dist.DistError):
        if dist.is_initialized() and dist.group.WORLD:
            dist.group.WORLD.get_group_store().set(_FAILED, "")


def has_lost_a_rank(trainer: Trainer) -> bool:
    """Tells whether another rank has announced its failure, or is gone and was this one's child or held the store."""
    for child in getattr(trainer.strategy.launcher, "procs", []):
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.2)  # A killed process loses its connections a moment before it ends.
            return True
    try:
        return bool(dist.is_initialized() and dist.group.WORLD and dist.group.WORLD.get_group_store().check([_FAILED]))
    except dist.DistError:
        return True


def set_stop_handler(handler: Any) -> dict[int, Any]:
    """Returns the earlier handlers. Only the main thread is told of signals, so any other sets none."""
    is_main = threading.current_thread() is threading.main_thread()
    return {number: signal.signal(number, handler) for number in STOP_SIGNALS if is_main}


@contextmanager
def handling_stop_signals(handler: Any) -> Iterator[None]:
    earlier = set_stop_handler(handler)
    try:
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)


class StopRequest:
    """A signal handler that only sets a flag. The ranks agree on it before a step, and save there."""

    def __init__(self) -> None:
        self.signal_number, self._received_at = 0, 0.0

    def __call__(self, number: int, _frame: Any) -> None:
        # Launchers pass on a signal that the terminal has already sent, so only a later Ctrl-C counts as a second.
        if not self.signal_number:
            self.signal_number, self._received_at = number, time.monotonic()
            if logger.isEnabledFor(logging.INFO):
                os.write(2, b"\nStopping as soon as the run can be saved. Ctrl-C stops at once.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt
