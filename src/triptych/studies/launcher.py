"""Forks each run from a worker that has imported Triptych, since importing takes longer than a small run.

The worker itself never trains, so no run sees what another has left in memory, and a crash ends only one.
"""

import atexit
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
from functools import cache
from pathlib import Path

from triptych._support.processes import STOP_SIGNALS
from triptych.studies.process import LOG_FILE, run_arguments, run_environment, start_run

_LAZILY_IMPORTED = (
    "datasets",
    "llvmlite.binding",
    "triptych.cli.train",
    "triptych.runs.run",
    "triptych.tasks.images.augmentation",
    "triptych.views.reports",
)


def train(folder: Path, *, may_fork: bool) -> int:
    """Trains the run that is planned in `folder`, and returns its exit code. Only a pool's worker may call it."""
    if not may_fork or sys.platform != "linux":  # On macOS, a fork of a process that has loaded torch may crash.
        return start_run(folder).wait()
    _import_once()
    run = multiprocessing.get_context("fork").Process(target=_act_as_command, args=[folder])
    run.start()
    run.join()
    assert run.exitcode is not None
    return run.exitcode


@cache
def _import_once() -> None:
    # Asking the driver whether there is a GPU would leave CUDA unusable in the forks.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    from triptych._support.hardware import stop_trusting_nvml
    from triptych._support.private_api import IMPORTED_BY_OPTIMIZERS
    from triptych.data.code_version import version_of
    from triptych.registry import built_in_tasks
    from triptych.runs.parser import default_settings

    for name in (*_LAZILY_IMPORTED, IMPORTED_BY_OPTIMIZERS):
        importlib.import_module(name)
    for spec in built_in_tasks():
        default_settings(spec)  # It imports the task, and builds its parser.
        version_of([spec.data_type])  # It parses the task's imports, and remembers them.
        _ = spec.scorer_type
    stop_trusting_nvml()
    gc.freeze()
    gc.enable()


def _act_as_command(folder: Path) -> None:
    """Does in a fork what `start_run` does in a new process."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with (folder / LOG_FILE).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    environment = run_environment(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    sys.argv[1:] = run_arguments(folder)
    try:
        runpy.run_module("triptych", run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # A fork would skip them, and so leave a loader's workers and wandb's service behind.
