"""The devices and nodes of a run, given whoever starts its processes: torchrun, srun or the run itself."""

import logging
import os
from typing import Any, NamedTuple

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from triptych.errors import InputError, require

logger = logging.getLogger(__name__)

_INTERACTIVE_STEPS = 0xFFFFFFF0
"""SLURM gives the batch script and the shell of salloc step numbers from here up."""


class Layout(NamedTuple):
    environment: ClusterEnvironment
    devices: Any
    nodes: int


class _OwnGpuEnvironment(SLURMEnvironment):
    """SLURM shows each task only its own GPU, as number 0. So Lightning must take each for a node of one device."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`find_layout` has compared them with the real nodes."""


def find_layout(devices: Any, nodes: int, accelerator: Any = "auto") -> Layout:
    """Fills in what a launcher has already decided, and refuses settings that would wait for a rank for ever."""
    if TorchElasticEnvironment.detect():
        per_node, total = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        return _as_launched(TorchElasticEnvironment(), "torchrun", total, total // per_node, devices, nodes)
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS") or 1)
    if tasks > 1 and _is_srun_step():
        # Lightning would reject --ntasks without --ntasks-per-node, though an even spread serves as well.
        step_nodes = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1)
        os.environ.update(SLURM_NTASKS=str(tasks), SLURM_NTASKS_PER_NODE=str(tasks // step_nodes))
        gpus = torch.cuda.device_count() if accelerator in ("auto", "gpu", "cuda") else 0
        if 0 < gpus < tasks // step_nodes:
            return _with_own_gpus(gpus, tasks, step_nodes, devices, nodes)
        return _as_launched(SLURMEnvironment(auto_requeue=False), "srun", tasks, step_nodes, devices, nodes)
    require(
        nodes == 1 or ("MASTER_ADDR" in os.environ and "NODE_RANK" in os.environ),
        f"trainer.num_nodes is {nodes}, but nothing starts the other nodes: run this command under srun or torchrun.",
    )
    if tasks > 1 and "LOCAL_RANK" not in os.environ:
        logger.warning(
            f"SLURM has allotted {tasks} tasks, but srun did not start this command as one of them, so it runs on this "
            "node alone. To use every task, put `srun` before it."
        )
    return Layout(LightningEnvironment(), devices, nodes)


def _is_srun_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or ""
    is_shell = "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return step.isdigit() and int(step) < _INTERACTIVE_STEPS and not is_shell


def _with_own_gpus(visible: int, tasks: int, started_nodes: int, devices: Any, nodes: int) -> Layout:
    """Lays out tasks that see fewer GPUs than their node has tasks, as under --gpus-per-task=1."""
    per_node = tasks // started_nodes
    way_out = f"ask SLURM for --gpus-per-node={per_node}, without --gpus-per-task or --gpu-bind"
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ or int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) >= per_node
    require(
        visible == 1 and is_bound,
        f"srun started {per_node} tasks a node, and each needs its own GPU, but this one sees {visible}: {way_out}.",
    )
    environment = _OwnGpuEnvironment(auto_requeue=False)
    # The devices may be counted by task or by node.
    _as_launched(environment, "srun", tasks, started_nodes, "auto" if devices in (1, "1") else devices, nodes)
    if environment.global_rank() == 0:
        logger.warning(f"Each task sees only its own GPU. If NCCL cannot connect them, or is slow, {way_out}.")
    return Layout(environment, 1, tasks)


def _as_launched(
    environment: ClusterEnvironment, launcher: str, total: int, started_nodes: int, devices: Any, nodes: int
) -> Layout:
    if total % started_nodes != 0:
        raise InputError(f"{launcher} started {total} processes on {started_nodes} nodes: give each as many.")
    per_node = total // started_nodes
    asked = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else None
    require(
        asked in (None, per_node) and nodes in (1, started_nodes),
        f"{launcher} started {per_node} processes a node, {total} in all, but trainer.devices is {devices} "
        f"and trainer.num_nodes is {nodes}: set --trainer.devices auto and --trainer.num_nodes {started_nodes}, or "
        "start one process for each device.",
    )
    return Layout(environment, per_node if devices in ("auto", -1, "-1") else devices, started_nodes)
