"""Chooses how many processes load training batches, when data.num_workers is not set."""

import os
import shutil
from pathlib import Path

import loky
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

_SHARED_MEMORY = Path("/dev/shm")
_BATCHES_HELD = 3
"""Each worker holds this many batches: two that are ready, and one on its way."""


def spare_cores(trainer: Trainer) -> int:
    """Counts one device's cores, less the one that drives it. It heeds CPU affinity and a container's quota."""
    # A study's run does not inherit SLURM's own variables, but its job sets srun's.
    cores, allotted = loky.cpu_count(), _count("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK")
    if allotted and _ranks_are_tasks(trainer):
        return min(cores, allotted) - 1  # Each task may be bound to its own cores already.
    if allotted:
        cores = min(cores, allotted * _tasks_on_node())
    return max(0, cores // trainer.num_devices - 1)


def fitting_in_shared_memory(batch_bytes: int, trainer: Trainer) -> int:
    """Returns how many workers' batches fit in half of /dev/shm, to which Docker gives only 64 MB."""
    # The total size counts, and not the free space, since the other ranks are filling it at this moment.
    size = shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else 0
    # A task that sees only its own GPU counts as a node of one device, but shares the real node's memory.
    ranks = max(trainer.num_devices, _tasks_on_node() if _ranks_are_tasks(trainer) else 1)
    return size // (2 * ranks * _BATCHES_HELD * max(1, batch_bytes))


def _ranks_are_tasks(trainer: Trainer) -> bool:
    return isinstance(getattr(trainer.strategy, "cluster_environment", None), SLURMEnvironment)


def _tasks_on_node() -> int:
    tasks, nodes = _count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), _count("SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    return max(1, tasks // max(1, nodes))


def _count(*variables: str) -> int:
    """Returns the number in the first of these environment variables that holds one, or 0."""
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdigit()), 0)
