"""Runs a planned run as a process of its own, which saves a checkpoint when it is asked to stop.

The run goes on for as long as a file exists. A signal would not do, since on Windows a process cannot handle the one
that ends it, and deleting a file works even on a full disk.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from triptych._support import atomic
from triptych.storage.config_files import write_run_config

LOG_FILE = "train.log"
SECONDS_BETWEEN_POLLS = 0.1
_PLAN_FILE, _PERMIT_FILE = ".planned.yaml", ".may-train"
_PERMIT_VARIABLE = "TRIPTYCH_PERMIT_FILE"
_DIVERGED_FILE, _CPU_FALLBACK_FILE = ".diverged", ".cpu-fallback"
"""A planned run leaves these files in its folder, to tell its study what happened."""


def write_plan(folder: Path, settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _DIVERGED_FILE).unlink(missing_ok=True)
    write_run_config(folder / _PLAN_FILE, settings)


def python_path() -> str:
    """Returns a PYTHONPATH with which another process imports Triptych and a user's modules as this one does."""
    return os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])


def run_arguments(folder: Path) -> list[str]:
    return ["train", f"--config={folder / _PLAN_FILE}", f"--run_dir={folder}", "--trust_code"]


def run_environment(folder: Path) -> dict[str, str]:
    # With these, the runs of one study would be taken for ranks of one run, or for one run in wandb.
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(("SLURM_", "WANDB_RUN_ID"))}
    return {**inherited, "PYTHONPATH": python_path(), _PERMIT_VARIABLE: str(folder / _PERMIT_FILE)}


def start_run(folder: Path) -> subprocess.Popen[bytes]:
    """Trains or resumes the run whose plan is in `folder`. Call `permit_training` first."""
    command = [sys.executable, "-m", "triptych", *run_arguments(folder)]
    with (folder / LOG_FILE).open("ab") as log:
        return subprocess.Popen(command, env=run_environment(folder), stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def permit_training(folder: Path) -> None:
    (folder / _PERMIT_FILE).touch()


def stop_training(folder: Path) -> None:
    with suppress(OSError):
        (folder / _PERMIT_FILE).unlink()


def watch_for_stop() -> None:
    """In a planned run, turns `stop_training` into a SIGTERM."""

    def watch(permit: Path) -> None:
        while permit.exists():
            time.sleep(SECONDS_BETWEEN_POLLS)
        signal.raise_signal(signal.SIGTERM)

    # Further ranks do not inherit the variable: rank 0 tells them.
    if name := os.environ.pop(_PERMIT_VARIABLE, None):
        threading.Thread(target=watch, args=[Path(name)], daemon=True).start()


def is_planned(folder: Path) -> bool:
    """Tells whether a study planned the run in `folder`."""
    return (folder / _PLAN_FILE).is_file()


def record_cpu_fallback(folder: Path, cause: str) -> None:
    atomic.write_text(folder / _CPU_FALLBACK_FILE, cause)


def why_on_cpu(folder: Path) -> str | None:
    """Says why a run fell back from its machine's GPU in any of its attempts. results.json knows only the last one."""
    record = folder / _CPU_FALLBACK_FILE
    return record.read_text(encoding="utf-8") if record.is_file() else None


def record_divergence(folder: Path) -> None:
    (folder / _DIVERGED_FILE).touch()


def has_diverged(folder: Path) -> bool:
    """Tells whether the run's latest attempt ended because its loss or weights were no longer finite."""
    return (folder / _DIVERGED_FILE).is_file()


def explain_exit(folder: Path, code: int) -> str:
    """Says why a run has failed, and where its log is."""
    log = folder / LOG_FILE
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() or [""]
    return f"{lines[-1].removeprefix('error: ')} (exit {code}; see {log})"
