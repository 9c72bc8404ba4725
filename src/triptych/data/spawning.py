"""Spawns a loader's workers as new processes, since a fork may hang on a lock that a parent's thread held."""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

import torch
from torch.utils.data import Dataset

from triptych._support.pickling import pickled
from triptych._support.processes import STOP_SIGNALS

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")


def loader_arguments(dataset: Dataset[Any], workers: int) -> dict[str, Any]:
    """Returns the DataLoader arguments that make batches in this process, or in `workers` spawned ones."""
    if not workers:
        return {"dataset": dataset}
    return {
        "dataset": _SharedDataset(dataset),
        "num_workers": workers,
        "multiprocessing_context": _Context(),
        "persistent_workers": True,
        "worker_init_fn": partial(_leave_signals_to_trainer, _exit_flag()),
    }


class _SharedDataset(Dataset[Any]):
    """Hands a dataset over through shared memory. Through a pipe, each worker would wait for the one before it."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        vars(self)["dataset"] = dataset

    @cached_property
    def dataset(self) -> Dataset[Any]:
        """A worker unpickles it on first use."""
        return pickle.loads(self._shared.numpy().tobytes())

    @cached_property
    def _shared(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(pickled(self.dataset)), dtype=torch.uint8).share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        return {"_shared": self._shared}

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]


class _Worker(SpawnProcess):
    def start(self) -> None:
        # multiprocessing would run the user's script again in the worker, and most scripts start training at once.
        script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            with _stop_signals_blocked():  # The worker inherits this, and so outlives a Ctrl-C during its imports.
                super().start()
        finally:
            sys.modules["__main__"] = script


class _Context(SpawnContext):
    """Spawns workers directly. Under a fork server, torch's workers would not notice that the trainer was killed."""

    Process = _Worker

    def __init__(self) -> None:
        if _CAN_BLOCK:
            with _stop_signals_blocked():  # The process that cleans up semaphores would end on SLURM's SIGUSR1.
                resource_tracker.ensure_running()


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _CAN_BLOCK else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


@cache
def _exit_flag() -> Any:
    """Returns a flag in shared memory, which is set as this process exits, before its children are terminated."""
    flag = multiprocessing.RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)
    return flag


def _leave_signals_to_trainer(parent_exits: Any, _worker: int) -> None:
    """Makes a worker outlive Ctrl-C and a scheduler's signals, which reach every process, until the trainer saves."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # An exiting parent sends SIGTERM too, and would wait for ever for a worker that ignored it.
    signal.signal(signal.SIGTERM, lambda *_: parent_exits.value and os._exit(0))
    if _CAN_BLOCK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    parent = multiprocessing.parent_process()
    if parent_exits.value or (parent and not parent.is_alive()):  # The parent ended during this worker's imports.
        os._exit(0)
