"""Holds every use of Lightning's and torch's private APIs. tests/test_private_api.py fails when one changes."""

from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from torch import Tensor

_UNTYPED_ALLOCATORS = ("DefaultCPUAllocator", "MPS backend out of memory")
IMPORTED_BY_OPTIMIZERS = "torch._dynamo"
"""An optimiser imports this module on first use, which takes seconds."""
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
"""These are the operators behind fused attention on a CPU."""


def next_batch(trainer: Trainer) -> tuple[int, int]:
    """Returns the epoch and index of the next batch to train on. `current_epoch` lags while a checkpoint loads."""
    loop: Any = trainer.fit_loop
    if loop.epoch_loop.batch_progress.is_last_batch:
        return loop.epoch_progress.current.started, 0
    return trainer.current_epoch, loop.epoch_loop.batch_progress.current.processed


def place_loop(checkpoint: dict[str, Any], epoch: int, batch: int, batches_per_epoch: int) -> None:
    """Edits a checkpoint so that `fit` resumes at `batch` of `epoch`, with any earlier validation counted as done.

    Lightning restores its counters differently for each hook that may have saved them, and mid-epoch it repeats or
    skips work. So a run's checkpoint stores only how many batches are done, and the counters are written from that.
    """

    def batch_progress(total: int, current: int) -> dict[str, Any]:
        stages = ("ready", "started", "processed", "completed")
        counts = {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}
        return counts | {"is_last_batch": False}

    loop, begun = checkpoint["loops"]["fit_loop"], epoch + (batch > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loop["epoch_loop.batch_progress"] = batch_progress(epoch * batches_per_epoch + batch, batch)
    loop["epoch_loop.val_loop.batch_progress"] = batch_progress(0, 0)
    checkpoint["epoch"] = epoch


def is_accumulating(trainer: Trainer) -> bool:
    """Tells whether another batch follows the current one before the optimiser steps."""
    return trainer.fit_loop._should_accumulate()


def set_max_epochs(trainer: Trainer, epochs: int) -> None:
    trainer.fit_loop.max_epochs = epochs


def logging_interval(trainer: Trainer) -> int:
    return trainer.log_every_n_steps or 1  # type: ignore[attr-defined]


class _ByFinishedSteps(_LoggerConnector):
    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        # This count decides which steps are logged, and resuming can leave it off by one.
        if self.trainer.training and self.trainer.lightning_module.automatic_optimization:
            self.trainer.fit_loop.epoch_loop._batches_that_stepped = self.trainer.global_step
        super().on_batch_start(batch, dataloader_idx)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if metrics and step is None and "step" not in metrics:
            metrics, step = {"epoch": self.trainer.current_epoch, **metrics}, self.trainer.global_step
        super().log_metrics(metrics, step)


def number_logs_by_finished_steps(trainer: Trainer) -> None:
    """Puts what `self.log` sends under `global_step`, as checkpoints are. Lightning numbers it one lower."""
    trainer._logger_connector = _ByFinishedSteps(trainer)


def add_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    trainer.callbacks += callbacks  # type: ignore[attr-defined]


def shard_over_all_ranks(strategy: ModelParallelStrategy) -> None:
    """Shards the weights over every rank. By default the strategy makes only one shard for each node."""
    strategy._data_parallel_size = strategy.world_size


def allow_unused_weights(strategy: DDPStrategy) -> None:
    strategy._ddp_kwargs["find_unused_parameters"] = True


def default_to_gloo(strategy: DDPStrategy) -> None:
    strategy._process_group_backend = strategy.process_group_backend or "gloo"


def starts_ranks_as_commands(strategy: DDPStrategy) -> bool:
    """Tells whether the strategy starts its ranks as new commands, rather than spawning or forking them."""
    return strategy._start_method == "popen"


def is_out_of_memory(error: BaseException) -> bool:
    """torch has an exception class for a GPU's memory only. Its other allocators raise a plain RuntimeError."""
    is_from_allocator = isinstance(error, RuntimeError) and any(name in str(error) for name in _UNTYPED_ALLOCATORS)
    return is_from_allocator or isinstance(error, MemoryError | torch.OutOfMemoryError)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Applies `lerp_` to all the tensors in a few fused kernels."""
    torch._foreach_lerp_(tensors, ends, weight)


def norm_of_all(tensors: list[Tensor]) -> Tensor:
    """Returns the norm of tensors on one device. `get_total_norm` takes twice as long, since it moves each one's."""
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
