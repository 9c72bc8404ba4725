"""Trains planned runs as a SLURM job array, through submitit.

The jobs outlive the command. Each run's folder names its job, so the next command waits for it and submits no second.
Every job imports this module to watch over its run, so torch is imported only where the command needs it.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych._support import atomic
from triptych.errors import InputError, Interrupted, require
from triptych.storage.run_folder import RunFolder
from triptych.studies.process import (
    SECONDS_BETWEEN_POLLS,
    explain_exit,
    permit_training,
    python_path,
    start_run,
    stop_training,
    write_plan,
)
from triptych.studies.sbatch import job_options

if TYPE_CHECKING:
    from triptych.studies.arms import Trial

try:
    import submitit
except ImportError as error:
    raise InputError("--executor slurm needs submitit: pip install submitit") from error

logger = logging.getLogger(__name__)

JOBS_FOLDER = "slurm-jobs"
_JOB_FILE, _EXIT_FILE = ".slurm-job.json", ".slurm-exit"
_MOST_SECONDS_BETWEEN_QUERIES = 30
_SECONDS_FOR_SHARED_FILES = 15
"""On a network file system, what a job wrote may show only after the job has left the queue."""


class SlurmExecutor:
    trains_here = False

    def __init__(self, jobs: int | None = None, options: Sequence[str] = ()) -> None:
        self.jobs = jobs
        self.options: dict[str, Any] = job_options(options)
        for program in ("sbatch", "srun", "squeue", "scontrol"):
            require(shutil.which(program), f"--executor slurm needs {program}: run this on a cluster's login node.")

    def run(self, runs: Sequence[Trial], folder: Path) -> dict[str, str]:
        from triptych.training.ranks import handling_stop_signals

        name = _job_name(folder)
        queue = _queue(name)
        live = {job: run for run in runs if (job := _live_job(run, queue, name)) and not run.is_finished}
        queued = {run.name for run in live.values()}
        waiting = [run for run in runs if not run.is_finished and run.name not in queued]
        logger.info(f"{len(runs)} runs in {folder}: {len(waiting)} to submit, {len(live)} already in the queue.")
        self._warn_of_other_options(list(live.values()), name)
        signals: list[int] = []
        with handling_stop_signals(lambda number, _: signals.append(number)):
            live |= self._submit(waiting, folder, name, list(queue))
            if live:
                logger.info(f"Waiting. The jobs go on if this command ends. To stop them: scancel --name {name}")
            failures = _collect(live, folder, name, signals)
        if signals:
            logger.info(f"The jobs go on. To stop them: scancel --name {name}")
            raise Interrupted(signals[0], 0)
        return failures

    @property
    def _flags(self) -> list[str]:
        flags = [f"--slurm {key}" + f"={value}" * (value is not True) for key, value in self.options.items()]
        return flags + [f"--jobs {self.jobs}"] * bool(self.jobs)

    def _warn_of_other_options(self, queued: list[Trial], name: str) -> None:
        asked = set(self._flags)
        others = [had for run in queued if (had := set(_job_record(run).get("flags", asked))) != asked]
        if others:
            lacking, extra = (" ".join(sorted(flags)) for flags in (asked - others[0], others[0] - asked))
            how = " and ".join([f"with {extra}"] * bool(extra) + [f"without {lacking}"] * bool(lacking))
            logger.warning(
                f"Jobs in the queue keep their options: {len(others)} went in {how}. To change that, run scancel "
                f"--name {name} and repeat the command."
            )

    def _submit(self, runs: list[Trial], folder: Path, name: str, ahead: list[str]) -> dict[str, Trial]:
        """Submits the runs, and returns them by job. `ahead` lists the study's jobs that are already in the queue."""
        if not runs:
            return {}
        wants_gpu = any(run.settings["trainer"]["accelerator"] != "cpu" for run in runs)
        if wants_gpu and not any(key.startswith(("gpus", "gres")) for key in self.options):
            logger.warning("The jobs ask for no GPU. To give each one, add --slurm gpus-per-node=1.")
        size = re.search(r"MaxArraySize\s*=\s*(\d+)", _ask("scontrol", "show", "config"))
        most = max(1, int(size[1])) if size else len(runs)
        submitted: dict[str, Trial] = {}
        for first in range(0, len(runs), most):
            part, options = runs[first : first + most], dict(self.options)
            # SLURM limits each array by itself, so under --jobs one waits for those before it.
            if self.jobs and (arrays := sorted({job.partition("_")[0] for job in [*ahead, *submitted]})):
                after = f"afterany:{':'.join(arrays)}"
                options["dependency"] = ",".join(filter(None, [options.get("dependency"), after]))
            for run in part:
                write_plan(run.folder.path, run.settings)
                (run.folder.path / _EXIT_FILE).unlink(missing_ok=True)
            jobs = _submit_array(part, folder, name, self.jobs or len(part), options)
            for job, run in zip(jobs, part, strict=True):
                record = {"job": job, "settings": _digest(run), "flags": self._flags}
                atomic.write_text(run.folder.path / _JOB_FILE, json.dumps(record))
                submitted[job] = run
            logger.info(f"Submitted {len(part)} as job {jobs[0].partition('_')[0]}.")
        return submitted


def _submit_array(runs: list[Trial], folder: Path, name: str, at_once: int, options: dict[str, Any]) -> list[str]:
    # A job is requeued for as long as it makes progress, so submitit's own count is lifted.
    executor = submitit.SlurmExecutor(folder / JOBS_FOLDER, max_num_timeout=sys.maxsize)
    setup = [
        f"export PYTHONPATH={shlex.quote(python_path())}",
        # Since SLURM 22.05, srun does not inherit --cpus-per-task.
        '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK',
    ]
    executor.update_parameters(
        job_name=name,
        ntasks_per_node=1,
        array_parallelism=at_once,
        wckey=None,
        stderr_to_stdout=True,
        setup=setup,
        # An option must be spelt as submitit spells its own, to replace that.
        additional_parameters={key.replace("-", "_"): value for key, value in options.items()},
    )
    cluster = {key: text for key, text in os.environ.items() if key.startswith("SLURM_CONF")}
    work = _Job(may_requeue="no-requeue" not in options)
    try:
        # The variables of a job that this command runs in must not reach the new jobs.
        with submitit.helpers.clean_env(), contextlib.redirect_stderr(io.StringIO()):
            os.environ.update(cluster)
            return [job.job_id for job in executor.map_array(work, [run.folder.path.absolute() for run in runs])]
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"SLURM refused the jobs ({' '.join(str(error).split())}). Check --slurm.") from error
    except submitit.core.utils.FailedSubmissionError as error:
        raise InputError(
            f"sbatch named no job ({str(error).splitlines()[0]}). Check --slurm, and before repeating the command, "
            f"stop any job that it did queue: scancel --name {name}"
        ) from error


def _collect(live: dict[str, Trial], folder: Path, name: str, signals: list[int]) -> dict[str, str]:
    """Waits until the jobs have left the queue, or until there is a signal."""
    failures: dict[str, str] = {}
    total, pause, said = len(live), 1.0, ""
    last_seen = dict.fromkeys(live, time.monotonic())
    while live and not signals:
        try:
            queue = _queue(name)
        except InputError as error:  # A busy controller times out now and then.
            queue = dict.fromkeys(live, f"unknown ({error})")
        last_seen |= dict.fromkeys(queue, time.monotonic())
        for job in [job for job in live if job not in queue]:
            path = live[job].folder.path
            if (path / _EXIT_FILE).is_file():
                why = (path / _EXIT_FILE).read_text(encoding="utf-8")
            elif time.monotonic() - last_seen[job] > _SECONDS_FOR_SHARED_FILES + pause:
                why = f"SLURM cancelled or killed job {job} (see {folder / JOBS_FOLDER})"
            else:
                continue
            run = live.pop(job)
            if why:
                failures[run.name] = why
            logger.info(f"[{total - len(live)}/{total}] {run.name}: {'failed' if why else 'done'}")
        states = Counter(queue[job] for job in live if job in queue)
        if (status := ", ".join(f"{count} {state}" for state, count in sorted(states.items()))) not in ("", said):
            logger.info(said := status)
        next_query, pause = time.monotonic() + pause, min(1.05 * pause, _MOST_SECONDS_BETWEEN_QUERIES)
        while live and not signals and time.monotonic() < next_query:
            time.sleep(SECONDS_BETWEEN_POLLS)
    return failures


def _job_name(folder: Path) -> str:
    path = folder.resolve()
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', path.name).strip('-')}-{hashlib.sha256(bytes(path)).hexdigest()[:6]}"


def _queue(name: str) -> dict[str, str]:
    """Returns the state of each live job. submitit would ask sacct, which needs an accounting database."""
    lines = _ask("squeue", "--noheader", "--all", "--array", f"--name={name}", "--format=%i|%T|%r").splitlines()
    rows = [line.split("|", 2) for line in lines]
    return {job: f"pending ({why})" if state == "PENDING" else state.lower() for job, state, why in rows}


def _ask(*command: str) -> str:
    # The user's SQUEUE_STATES and the like would hide jobs.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    require(answer.returncode == 0, f"{command[0]} failed: {' '.join(answer.stderr.split())}")
    return answer.stdout


def _job_record(run: Trial) -> dict[str, Any]:
    path = run.folder.path / _JOB_FILE
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _live_job(run: Trial, queue: dict[str, str], name: str) -> str | None:
    record = _job_record(run)
    if record.get("job") not in queue:
        return None
    require(
        record["settings"] == _digest(run),
        f"{run.name} is in the queue with other settings: wait for it, or stop the study with scancel --name {name}",
    )
    return record["job"]


def _digest(run: Trial) -> str:
    return hashlib.sha256(json.dumps(run.settings, sort_keys=True).encode()).hexdigest()


class _Job(submitit.helpers.Checkpointable):
    """Trains one run on a node, and writes the cause of its failure to a file, which is empty after a success."""

    def __init__(self, *, may_requeue: bool) -> None:
        self.may_requeue = may_requeue

    def __call__(self, folder: Path) -> None:
        (folder / _EXIT_FILE).unlink(missing_ok=True)
        signals: list[int] = []

        def stop(number: int, _frame: object) -> None:
            signals.append(number)
            stop_training(folder)

        permit_training(folder)
        requeue, saved_before = signal.signal(signal.SIGUSR2, stop), _saved_at(folder)
        signal.signal(signal.SIGTERM, stop)
        # Some clusters signal every process of a job. The run inherits this mask, so that SIGUSR2 cannot kill it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        process = start_run(folder)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
        code = process.wait()
        stop_training(folder)
        why = explain_exit(folder, code) if code else ""
        if code and signal.SIGUSR2 in signals:
            has_saved = _saved_at(folder) != saved_before
            if has_saved and self.may_requeue and callable(requeue):
                requeue(signal.SIGUSR2, None)  # submitit's handler puts the job back in the queue, and exits.
            if has_saved:
                why = f"The job's time ran out, and it may not be requeued: repeat the command to continue. {why}"
            else:
                why = f"The job's time ran out before the run had saved a step: raise --slurm time. {why}"
        atomic.write_text(folder / _EXIT_FILE, why)


def _saved_at(folder: Path) -> int | None:
    checkpoint = RunFolder(folder).last_checkpoint
    return checkpoint.stat().st_mtime_ns if checkpoint.is_file() else None
