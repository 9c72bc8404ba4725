import ctypes
import platform
from typing import Any

from lightning import Callback, Trainer

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_BATCHES_BETWEEN_TRIMS = 50


def reuse_memory() -> None:
    """Has glibc reuse large blocks. By default it hands each back, and each step on a CPU faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**31 - 1)


class ReuseMemory(Callback):
    """Batches of ever-changing shapes fragment such a heap, so its free pages are handed back now and then."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)

    @staticmethod
    def applies(trainer: Trainer) -> bool:
        return trainer.strategy.root_device.type == "cpu" and platform.libc_ver()[0] == "glibc"

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        reuse_memory()

    on_test_start = on_train_start  # A resumed run may have nothing left to train.

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % _BATCHES_BETWEEN_TRIMS == 0:
            self._libc.malloc_trim(0)

    def on_validation_batch_end(self, *arguments: Any, **options: Any) -> None:
        self._libc.malloc_trim(0)

    on_test_batch_end = on_validation_batch_end
