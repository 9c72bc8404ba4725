"""Runs a planned run as a process of its own, which saves a checkpoint when it is asked to stop.

The request is a file and not a signal, since on Windows a process cannot handle the signal that ends it.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triptych._support import atomic
from triptych.storage.config_files import write_run_config
from triptych.studies.launcher import Launcher

LOG_FILE = "train.log"
SECONDS_BETWEEN_POLLS = 0.1
_PLAN_FILE = ".planned.yaml"
_STOP_VARIABLE = "TRIPTYCH_STOP_FILE"
_DIVERGED_FILE, _CPU_FALLBACK_FILE = ".diverged", ".cpu-fallback"
"""A planned run leaves these files in its folder, to tell its study what happened."""


def write_plan(folder: Path, settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _DIVERGED_FILE).unlink(missing_ok=True)
    write_run_config(folder / _PLAN_FILE, settings)


def python_path() -> str:
    """Returns a PYTHONPATH with which another process imports Triptych and a user's modules as this one does."""
    return os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])


class RunProcess:
    """Trains or resumes the run whose plan is in `folder`."""

    def __init__(self, folder: Path, variables: Mapping[str, str], launcher: Launcher | None = None) -> None:
        self._stop_file = folder / f".stop-{secrets.token_hex(4)}"
        # With these, the runs of one study would be taken for ranks of one run, or for one run in wandb.
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(("SLURM_", "WANDB_RUN_ID"))}
        environment = {**inherited, **variables, "PYTHONPATH": python_path(), _STOP_VARIABLE: str(self._stop_file)}
        arguments = ["train", f"--config={folder / _PLAN_FILE}", f"--run_dir={folder}", "--trust_code"]
        self._process: Launcher | subprocess.Popen[bytes]
        with (folder / LOG_FILE).open("ab") as log:
            if launcher:
                launcher.start(arguments, environment, folder / LOG_FILE)
            command, no_input = [sys.executable, "-m", "triptych", *arguments], subprocess.DEVNULL
            self._process = launcher or subprocess.Popen(
                command, env=environment, stdin=no_input, stdout=log, stderr=log
            )

    def stop(self) -> None:
        try:
            self._stop_file.touch()
        except OSError:  # The run could not save there either.
            self._process.terminate()

    def poll(self) -> int | None:
        """Returns the exit code, or None while the run goes on."""
        if (code := self._process.poll()) is not None:
            self._stop_file.unlink(missing_ok=True)
        return code


def watch_for_stop() -> None:
    """In a process that `RunProcess` has started, turns its request to stop into a SIGTERM."""

    def watch(stop_file: Path) -> None:
        while not stop_file.exists():
            time.sleep(SECONDS_BETWEEN_POLLS)
        signal.raise_signal(signal.SIGTERM)

    # Further ranks do not inherit the variable: rank 0 tells them.
    if name := os.environ.pop(_STOP_VARIABLE, None):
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
