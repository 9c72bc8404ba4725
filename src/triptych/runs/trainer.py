"""A Lightning Trainer from the `trainer` section of a config."""

import logging
import math
import re
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from triptych._support.hardware import stop_trusting_nvml, why_gpu_is_unusable
from triptych._support.private_api import (
    allow_unused_weights,
    cpu_has_bf16,
    default_to_gloo,
    shard_over_all_ranks,
    starts_ranks_as_commands,
)
from triptych.errors import InputError, require
from triptych.runs.checkpoints import AtomicCheckpointIO
from triptych.runs.launchers import Layout, find_layout

logger = logging.getLogger(__name__)

DEFAULTS = {
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 20,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}
"""Where Triptych's defaults differ from Lightning's."""


_LEAST = {
    **dict.fromkeys(["accumulate_grad_batches", "log_every_n_steps", "check_val_every_n_epoch", "num_nodes"], 1),
    **dict.fromkeys(["min_epochs", "min_steps", "gradient_clip_val"], 0),
    "num_sanity_val_steps": -1,
}
"""Lightning takes lower values than these, and then fails in the middle of a run or ignores them."""


def build_trainer(settings: dict[str, Any], *, has_unused_weights: bool = False) -> Trainer:
    """The run's own checkpoints, loggers and progress display are added once it has a folder."""
    settings = dict(settings)
    require(
        not settings["use_distributed_sampler"],
        "trainer.use_distributed_sampler cannot be on: the batch plan already gives each device its share.",
    )
    for name, least in _LEAST.items():
        value = settings[name]
        if isinstance(value, int | float) and not least <= value < math.inf:
            raise InputError(f"trainer.{name} must be at least {least} and finite, not {value}.")
    interval = settings["val_check_interval"]
    require(
        interval is None or (isinstance(interval, int | float) and interval > 0),
        f"trainer.val_check_interval must be a number of batches or a share of an epoch, above 0, not {interval}. "
        "To turn validation off, set --trainer.limit_val_batches 0.",
    )
    for name in ("max_epochs", "max_steps", "limit_train_batches"):
        require(settings[name] != 0, f"trainer.{name} is 0, which trains nothing.")
    require(
        not isinstance(budget := settings["max_time"], str)
        or (re.fullmatch(r"(\d{1,8}:){3}\d{1,8}", budget) and budget.strip("0:")),
        f"trainer.max_time must be days:hours:minutes:seconds and above zero, such as 00:01:30:00, not {budget}.",
    )
    stop_trusting_nvml()  # Even on a CPU, Lightning reads the random state of every GPU that seems to be there.
    layout = find_layout(settings["devices"], settings["num_nodes"], settings["accelerator"])
    fault = why_gpu_is_unusable() if settings["accelerator"] in ("auto", "gpu", "cuda") else None
    if fault and settings["accelerator"] != "auto":
        raise InputError(fault)
    accelerator = "cpu" if fault else _accelerator(settings["accelerator"], layout)
    plugins = _as_list(settings["plugins"])
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins.append(layout.environment)
    is_sharded = settings["strategy"] in ("fsdp", "fsdp2")
    settings.update(
        accelerator=accelerator,
        devices=layout.devices,
        num_nodes=layout.nodes,
        precision=settings["precision"] or _fast_precision(accelerator, is_sharded),
        plugins=[*plugins, AtomicCheckpointIO()],
        logger=settings["logger"] if not isinstance(settings["logger"], bool | None) else False,
        enable_checkpointing=any(hasattr(callback, "best_model_path") for callback in _as_list(settings["callbacks"])),
        enable_progress_bar=any(hasattr(callback, "get_metrics") for callback in _as_list(settings["callbacks"])),
    )
    del settings["max_time"]  # The run keeps its own clock, which also counts earlier attempts that had no budget.
    if batches := settings.pop("overfit_batches"):  # Lightning's own way would replace the batch plan.
        settings.update(limit_train_batches=batches, limit_val_batches=batches)
    if is_sharded:
        settings["strategy"] = _sharded_strategy(settings)
    try:
        trainer = Trainer(**settings)
    # Lightning raises many types, such as ImportError for a plugin whose library is missing.
    except Exception as error:
        raise InputError(f"In the trainer's settings: {' '.join(str(error).split())}") from error
    if isinstance(trainer.strategy, ModelParallelStrategy):
        shard_over_all_ranks(trainer.strategy)
    if has_unused_weights and isinstance(trainer.strategy, DDPStrategy):
        allow_unused_weights(trainer.strategy)
    if isinstance(trainer.strategy, DDPStrategy) and not starts_ranks_as_commands(trainer.strategy):
        raise InputError("trainer.strategy cannot spawn or fork its processes: use ddp.")
    if isinstance(trainer.strategy, DDPStrategy) and _lacks_nccl(accelerator):
        default_to_gloo(trainer.strategy)  # Lightning would ask for NCCL all the same.
    if fault and trainer.is_global_zero:
        place = "the CPU" if trainer.world_size == 1 else f"{trainer.world_size} CPU processes"
        logger.warning(f"{fault} Training on {place}; if that is meant, set --trainer.accelerator cpu.")
    return trainer


def dtype_of(trainer: Trainer) -> torch.dtype:
    """Gives the type in which a training step multiplies matrices."""
    known = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    return known.get(trainer.precision.partition("-")[0], torch.float32)


def budget_seconds(max_time: str | None) -> float | None:
    if max_time is None:
        return None
    days, hours, minutes, seconds = map(int, max_time.split(":"))
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()


def _accelerator(chosen: Any, layout: Layout) -> Any:
    if chosen != "auto":
        return "cuda" if chosen == "gpu" and torch.cuda.is_available() else chosen
    if torch.cuda.is_available():
        return "cuda"
    # A Mac has one GPU, so several processes can only be on its CPU.
    return "mps" if torch.backends.mps.is_available() and layout.devices in ("auto", 1, "1") else "cpu"


def _lacks_nccl(accelerator: Any) -> bool:
    """CUDA builds for Windows have no NCCL."""
    return (
        accelerator == "cuda" and torch.cuda.is_available() and not (dist.is_available() and dist.is_nccl_available())
    )


def _fast_precision(accelerator: Any, is_sharded: bool) -> str:
    if accelerator == "cuda" and torch.cuda.is_available():
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16-mixed"
        return "32-true" if is_sharded else "16-mixed"
    # Without the instructions for it, bf16 is far slower than fp32.
    return "bf16-mixed" if accelerator == "cpu" and cpu_has_bf16() else "32-true"


def _sharded_strategy(settings: dict[str, Any]) -> ModelParallelStrategy:
    if settings["precision"] not in ("32-true", "32", 32, "bf16-mixed", "bf16-true"):
        raise InputError(f"FSDP2 cannot serve trainer.precision {settings['precision']}: use bf16-mixed or 32-true.")
    require(not settings["sync_batchnorm"], "FSDP2 cannot serve trainer.sync_batchnorm: turn it off, or use ddp.")
    require(settings["accelerator"] != "mps", "FSDP2 cannot serve trainer.accelerator mps.")
    require(
        not _lacks_nccl(settings["accelerator"]),
        "FSDP2 cannot serve GPUs without NCCL, which this build of torch lacks, as all for Windows do: use ddp.",
    )
    # A checkpoint is one whole file, so that any number of devices can load it.
    return ModelParallelStrategy(tensor_parallel_size=1, save_distributed_checkpoint=False)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value is None else [value]
