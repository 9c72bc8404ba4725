"""The process that runs the checks. It is replaced if it crashes or hangs, or if CUDA is left unusable."""

import functools
import gc
import importlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import Checks, Failed, Setup, Skipped
from benchmarks.gpu.report import FAILED, PASSED, SKIPPED

_LONGEST_DETAIL = 400


class WorkerEnded(Exception):
    pass


class OutOfTime(WorkerEnded):
    pass


class Worker:
    """The parent's side. It starts the process when that is needed."""

    def __init__(self, setup: Setup, jobs: int = 1) -> None:
        """It shares the machine's cores with `jobs` - 1 others."""
        self.setup, self.process, self.is_stopped = setup, None, False
        cores = str(max(1, len(os.sched_getaffinity(0)) // jobs))
        self.share = {"OMP_NUM_THREADS": cores, "TORCHINDUCTOR_COMPILE_THREADS": cores} if jobs > 1 else {}

    def ask(self, request: dict[str, Any], deadline: float) -> dict[str, Any]:
        if self.is_stopped:
            raise OutOfTime("the command was stopped")
        if self.process is None:
            self._start()
        try:
            self.connection.send(request)
            if not self.connection.poll(max(0, deadline - time.monotonic())):
                self.close()
                raise OutOfTime("it was still running when the time ran out")
            answer = self.connection.recv()
        except (EOFError, OSError):
            if self.is_stopped:
                raise OutOfTime("the command was stopped") from None
            raise WorkerEnded(f"its process ended with code {self.close()}") from None
        if answer.pop("is_spent", False):
            self.close()
        return answer

    def _start(self) -> None:
        root = Path(__file__).parents[2]
        paths = [str(root), str(root / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
        offline = {"HF_HUB_OFFLINE": "1", "WANDB_ERROR_REPORTING": "false"}
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno()), self.setup.device, self.setup.folder],
                env=self.share | os.environ | offline | {"PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def stop(self) -> None:
        """Kills the process at once, from any thread, and starts no other."""
        self.is_stopped = True
        if process := self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> int | None:
        """Ends the process, with any ranks that it has started, and gives its exit code."""
        process, self.process = self.process, None
        if process is None:
            return None
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


def describe_machine(setup: Setup) -> str:
    import torch

    from triptych._support.hardware import why_gpu_is_unusable
    from triptych._support.places import provenance

    facts = provenance()
    versions = ", ".join(f"{name} {facts['versions'][name]}" for name in ("triptych", "python", "torch", "lightning"))
    versions += f"; commit {facts['commit'] or 'unknown'}."
    if setup.is_rehearsal:
        return f"**A rehearsal on the CPU at small sizes, which says nothing of a GPU.** {versions}"
    if (fault := why_gpu_is_unusable()) or not torch.cuda.is_available():
        raise Failed(fault or "torch finds no GPU. To rehearse the checks without one, add --device cpu.")
    cards = ", ".join(torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count()))
    for package in ("triton", "fla-core"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions = f"{package} {importlib.metadata.version(package)}, {versions}"
    return f"On {cards}, with CUDA {torch.version.cuda} and cuDNN {torch.backends.cudnn.version()}; {versions}"


@functools.lru_cache(maxsize=1)
def checks_of(setup: Setup, part: str, function: str) -> Checks:
    module, _, name = function.rpartition(".")
    return getattr(importlib.import_module(module, __package__), name)(setup, *part.split("/")[1:])


def answer(setup: Setup, part: str = "", function: str = "", check: str | None = None, log: str = "") -> dict[str, Any]:
    """Without a check it lists the part's, and without a part it describes the machine."""
    import torch

    if not part:
        return {"machine": describe_machine(setup)}
    with Path(log).open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if check is None:
        return {"checks": list(checks_of(setup, part, function))}
    print(f"\n== {check}")
    torch.manual_seed(0)
    detail = checks_of(setup, part, function)[check]()
    _release(setup)  # A kernel's error may only show now, and belongs to this check.
    return {"status": PASSED, "detail": detail}


def _release(setup: Setup) -> None:
    import torch

    if setup.device == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        gc.collect()
        torch.cuda.empty_cache()


def serve(connection: Connection, setup: Setup) -> None:
    while True:
        request = connection.recv()
        try:
            found = answer(setup, **request)
        except Skipped as reason:
            found = {"status": SKIPPED, "detail": str(reason)}
        except (Exception, SystemExit) as error:
            if request:
                traceback.print_exc()
            detail = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
            found = {"status": FAILED, "detail": detail[:_LONGEST_DETAIL]}
            try:
                _release(setup)
            except Exception:  # After some errors, every later call to CUDA fails.
                found["is_spent"] = True
        connection.send(found)


if __name__ == "__main__":
    with suppress(EOFError):
        serve(Connection(int(sys.argv[1])), Setup(sys.argv[2], Path(sys.argv[3])))
