"""An executor trains a list of planned runs, as processes on this machine or as a SLURM job array."""

import itertools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, Protocol

import loky
import torch

from triptych._support.processes import allowing_workers, worker_pool
from triptych.errors import Interrupted, require
from triptych.studies.arms import Trial
from triptych.studies.launcher import train
from triptych.studies.process import SECONDS_BETWEEN_POLLS, explain_exit, permit_training, stop_training, write_plan
from triptych.training.ranks import handling_stop_signals

logger = logging.getLogger(__name__)

_MOST_CPU_JOBS = 8


class Executor(Protocol):
    trains_here: bool
    """If this is False, this machine may lack the devices that the runs ask for."""

    def run(self, runs: Sequence[Trial], folder: Path) -> dict[str, str]:
        """Trains or resumes the unfinished runs, and returns why each that failed did so, by its name.

        The caller holds the lock of `folder`, which all the runs belong to. A failed run does not stop the rest.
        A signal raises `Interrupted`, and the same call then continues.
        """


def choose_executor(name: str = "local", jobs: int | None = None, slurm: Sequence[str] = ()) -> Executor:
    """Builds the executor. At most `jobs` runs train at once, and `slurm` holds options of sbatch as KEY=VALUE."""
    require(jobs is None or jobs >= 1, "--jobs must be at least 1.")
    require(name in ("local", "slurm"), f"executor must be local or slurm, not {name!r}.")
    if name == "slurm":
        from triptych.studies.slurm import SlurmExecutor

        return SlurmExecutor(jobs, slurm)
    require(not slurm, "--slurm has no effect on this machine's own processes: add --executor slurm.")
    return LocalExecutor(jobs)


class LocalExecutor:
    trains_here = True

    def __init__(self, jobs: int | None = None) -> None:
        self.jobs = jobs

    def run(self, runs: Sequence[Trial], folder: Path) -> dict[str, str]:
        waiting = [run for run in runs if not run.is_finished]
        trainers, total = [run.settings["trainer"] for run in runs], len(waiting)
        # Lightning starts further ranks by repeating the command, which a fork does not have.
        may_fork = not _takes_several_devices(trainers)
        free = list(map(_Slot, find_slots(self.jobs, trainers)))
        logger.info(f"{len(runs)} runs in {folder}: {total} to train, {len(free)} at a time.")
        live: dict[Future[int], tuple[Trial, _Slot]] = {}
        signals: list[int] = []
        failures = {}
        with allowing_workers(), handling_stop_signals(lambda number, _: signals.append(number)):
            while live or (waiting and not signals):
                while waiting and free and not signals:
                    run, slot = waiting.pop(0), free.pop(0)
                    live[slot.start(run, may_fork=may_fork)] = run, slot
                if signals:
                    for run, _ in live.values():
                        stop_training(run.folder.path)
                for ended in wait(live, SECONDS_BETWEEN_POLLS, FIRST_COMPLETED).done:
                    run, slot = live.pop(ended)
                    free.append(slot)
                    if why := _why_failed(run.folder.path, ended):
                        failures[run.name] = why
                    outcome = "done" if not why else "stopped" if signals else "failed"
                    logger.info(f"[{total - len(waiting) - len(live)}/{total}] {run.name}: {outcome}")
            for slot in free:
                slot.pool.shutdown()
        if signals:
            raise Interrupted(signals[0], 0)
        return failures


class _Slot:
    """A worker for one run at a time. It has its own variables, since libraries read them when they are imported."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.variables, self.pool = variables, worker_pool(1, variables)

    def start(self, run: Trial, *, may_fork: bool) -> Future[int]:
        try:
            write_plan(run.folder.path, run.settings)
            permit_training(run.folder.path)
            return self.pool.submit(train, run.folder.path, may_fork=may_fork)
        except loky.BrokenProcessPool:  # The worker was killed during an earlier run.
            self.pool = worker_pool(1, self.variables)
            return self.start(run, may_fork=may_fork)
        except OSError as error:
            (failed := Future[int]()).set_exception(error)
            return failed


def _why_failed(folder: Path, ended: Future[int]) -> str:
    if error := ended.exception():
        return f"It could not be run: {' '.join(str(error).split())}"
    stop_training(folder)
    return explain_exit(folder, code) if (code := ended.result()) else ""


def find_slots(jobs: int | None, trainers: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Returns an environment for each concurrent run, with its own GPUs and its number of threads."""
    uses_gpus = any(trainer["accelerator"] != "cpu" for trainer in trainers)
    count = torch.cuda.device_count() if uses_gpus else 0
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    if _takes_several_devices(trainers):
        return _share_gpus(gpus, jobs or 1, trainers)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    fitting = min(max(1, cores // max(1, int(chosen) if chosen.isdecimal() else 1)), _MOST_CPU_JOBS)
    jobs = jobs or len(gpus) or (1 if uses_gpus and torch.backends.mps.is_available() else fitting)
    threads = {"OMP_NUM_THREADS": chosen or str(max(1, cores // jobs))}
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} if gpus else {}) for job in range(jobs)]


def _share_gpus(gpus: list[str], jobs: int, trainers: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Gives each job its own GPUs, since Lightning takes the first that it sees. Jobs share if there are too few."""
    counts = ["1" if trainer["devices"] == "auto" else str(trainer["devices"]) for trainer in trainers]
    # A run that names its cards, or takes all, must see them as they are numbered here.
    if jobs == 1 or not all(map(str.isdecimal, counts)) or (each := max(map(int, counts))) >= len(gpus):
        return [{}] * jobs
    cards = itertools.cycle(gpus)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(itertools.islice(cards, each))} for _ in range(jobs)]


def _takes_several_devices(trainers: list[dict[str, Any]]) -> bool:
    return any(trainer["devices"] not in ("auto", 1, "1") for trainer in trainers)
