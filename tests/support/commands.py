"""Running the command line, in this process or in real ones."""

import contextlib
import csv
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from triptych.cli import main

ROOT = Path(__file__).parents[2]
HUNG = 600
"""Seconds after which a process counts as hung. It is no measure of speed."""


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.split("\n")[:-1]]

    @property
    def error(self):
        """The one line that a refusal prints."""
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.code != 0
        assert "Traceback" not in self.err
        return line


def triptych(*arguments, stdin="", check=True):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    given = io.TextIOWrapper(io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode()))
    code = 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch("sys.stdin", given):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    outcome = Outcome(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
    assert not check or code == 0, outcome.err
    return outcome


def refusal(*arguments, stdin=""):
    return triptych(*arguments, stdin=stdin, check=False).error


def options_in_help(command):
    entries = re.findall(r"^  (-\S.*?)(?:  |$)", triptych(command, "--help").out, re.MULTILINE)
    return {name for entry in entries for name in re.findall(r"--[\w.]+", entry)}


def start(*arguments, env=None, launcher=()):
    """`python -m src.train ...`, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, *map(str, launcher), "-m", "src.train", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    )


def finish(process, check=True):
    """The pipes close only when every rank and worker has ended, so one that hangs fails the test."""
    try:
        out, err = process.communicate(timeout=HUNG)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"It hung:\n{process.communicate()[1]}") from None
    assert not check or process.returncode == 0, err
    return Outcome(process.returncode, out, err)


def wait_until(condition):
    deadline = time.monotonic() + HUNG
    while not condition():
        assert time.monotonic() < deadline, "It hung."
        time.sleep(0.2)


def train(*arguments, env=None, check=True):
    return finish(start(*arguments, env=env), check)


def on_devices(count):
    """GPUs, and so NCCL, if there are enough."""
    return "--trainer.devices", count, "--trainer.accelerator", "cuda" if torch.cuda.device_count() >= 3 else "cpu"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def results(run):
    return json.loads((run / "results.json").read_bytes())


def logged(run):
    """metrics.csv, without the rates, which depend on time."""
    with (run / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [{k: float(v) for k, v in row.items() if v and not k.endswith(("per_second", "rate_share"))} for row in rows]


def checkpoint(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)
