"""A launcher imports Triptych once and then forks for each run, since importing takes longer than a small run."""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

CAN_FORK = sys.platform == "linux"
"""On macOS, a fork of a process that has loaded torch may crash."""
_LAZILY_IMPORTED = ("triptych.cli.train", "triptych.runs.run", "triptych.views.reports")
_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")


class Launcher:
    """Serves one run at a time. After it is closed or the study has gone, it exits once its run has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0

    def start(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        """Starts a run. Libraries read the environment at import, so the first run's variables hold for all runs."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-c", f"import triptych.cli, {__name__}; {__name__}.serve(triptych.cli.main)"]
            # Asking the driver whether there is a GPU would leave CUDA unusable in the forks.
            variables = {**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
            with log.open("ab") as errors:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                self._process = subprocess.Popen(command, env=variables, stderr=errors, bufsize=0, **pipes)  # type: ignore[call-overload]
        assert self._process and self._process.stdin
        self._pid = 0
        self._process.stdin.write(json.dumps([arguments, dict(environment), str(log)]).encode() + b"\n")

    def poll(self) -> int | None:
        """Returns the run's exit code, or None while it is running."""
        assert self._process and self._process.stdout
        while select.select([self._process.stdout], [], [], 0)[0]:
            match self._process.stdout.readline().split():
                case [b"started", pid]:
                    self._pid = int(pid)
                case [b"ended", code]:
                    return int(code)
                case []:
                    return self._process.wait() or 1
        return None

    def terminate(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._pid:
                os.kill(self._pid, signal.SIGTERM)

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None


def serve(command: Callable[[list[str]], None]) -> None:
    """Forks for each request on standard input.

    Only a fork returns, after its run, and then exits as any command does.
    """
    # Ctrl-C reaches every process of the study, and this one has yet to report how its run has ended.
    handlers = {name: signal.signal(getattr(signal, name), signal.SIG_IGN) for name in _SIGNALS}
    replies = os.dup(1)
    os.dup2(2, 1)
    gc.disable()
    from triptych._support.hardware import stop_trusting_nvml
    from triptych._support.private_api import IMPORTED_BY_OPTIMIZERS
    from triptych.registry import built_in_tasks
    from triptych.runs.config import default_settings

    for name in (*_LAZILY_IMPORTED, IMPORTED_BY_OPTIMIZERS):
        importlib.import_module(name)
    for spec in built_in_tasks():
        default_settings(spec)  # It imports the task, and builds its parser.
    gc.freeze()
    gc.enable()
    for line in sys.stdin.buffer:
        arguments, environment, log = json.loads(line)
        if not (pid := os.fork()):
            os.close(replies)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output := os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), 1)
            os.dup2(output, 2)
            os.environ.update(environment)
            stop_trusting_nvml()
            for name, handler in handlers.items():
                signal.signal(getattr(signal, name), handler)
            sys.argv = ["triptych", *arguments]
            return command(arguments)
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, b"started %d\n" % pid)
            os.write(replies, b"ended %d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)
