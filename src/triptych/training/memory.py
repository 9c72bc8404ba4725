from typing import Any

from lightning import Callback, Trainer

from triptych.allocator import keep_all_freed_memory, release_freed_memory

_BATCHES_BETWEEN_RELEASES = 50


class ReuseMemory(Callback):
    """For a CPU. Batches of ever-changing shapes fragment the heap, so its free pages are handed back now and then."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        keep_all_freed_memory()

    def on_test_start(self, trainer: Trainer, module: Any) -> None:
        keep_all_freed_memory()  # A resumed run may have had nothing left to train.

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % _BATCHES_BETWEEN_RELEASES == 0:
            release_freed_memory()

    def on_validation_batch_end(self, *arguments: Any, **options: Any) -> None:
        release_freed_memory()

    on_test_batch_end = on_validation_batch_end
