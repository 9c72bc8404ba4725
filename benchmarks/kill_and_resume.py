"""Kills training at random moments, repeats the command each time, and compares the end with an uninterrupted run.

    python -m benchmarks.kill_and_resume --kills 50 [training options]

A checkpoint is written before every step, so that many of the kills land inside a write.
"""

import argparse
import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
SMALL_RUN = [
    "--config=documents.yaml",
    "--model.core.width=32",
    "--model.core.feedforward=64",
    "--model.optimizer.average_decay=0.99",
    "--data.vocabulary_size=2000",
    "--data.token_dropout=0.2",
    "--data.batch_size=128",
    "--data.max_held_out=200",
    "--trainer.max_epochs=5",
    "--trainer.accelerator=cpu",
    "--wandb.mode=disabled",
]


class Outcome(NamedTuple):
    steps_at_kills: list[int]
    kills_inside_a_write: int
    differences: list[str]


def kill_and_resume(options: list[str], folder: Path, kills: int, seed: int = 0) -> Outcome:
    whole, killed = folder / "whole", folder / "killed"
    chance, steps, inside_a_write = random.Random(seed), [], 0
    _wait(_start(options, whole))
    total = _saved_step(whole)
    for remaining in range(kills, 0, -1):
        # Spread over the run by its progress and not by the clock, so that any machine takes every kill.
        done, started = _saved_step(killed), time.time()
        target = done + chance.randint(1, max(1, 2 * (total - done) // (remaining + 3)))
        process = _start([*options, "--checkpoint.every_minutes=0"], killed)
        while process.poll() is None and _saved_step(killed) < target:
            time.sleep(0.02)
        time.sleep(chance.uniform(0, 0.08))
        if process.poll() is not None:
            _wait(process)
            break
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        steps.append(_saved_step(killed))
        inside_a_write += any(file.stat().st_mtime > started for file in killed.rglob("*.partial"))
    _wait(_start(options, killed))
    return Outcome(steps, inside_a_write, _differences(whole, killed))


def _start(options: list[str], run: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "src.train", *options, "--run_dir", str(run)]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def _wait(process: subprocess.Popen[str]) -> None:
    errors = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(f"Training failed:\n{errors}")


def _saved_step(run: Path) -> int:
    """Reads the whole checkpoint, and so fails if it is ever not whole."""
    path = run / "checkpoints" / "last.ckpt"
    return torch.load(path, weights_only=True)["global_step"] if path.exists() else 0


def _differences(whole: Path, killed: Path) -> list[str]:
    def facts(run: Path) -> dict[str, object]:
        weights = torch.load(run / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"]
        with (run / "metrics.csv").open(newline="") as file:
            timed = ("per_second", "rate_share")
            rows = [{k: v for k, v in row.items() if not k.endswith(timed)} for row in csv.DictReader(file)]
        return {
            **{name: weight.tolist() for name, weight in weights.items()},
            "the best model": (run / "model" / "model.safetensors").read_bytes(),
            "metrics.csv": rows,
        }

    expected, found = facts(whole), facts(killed)
    return [name for name in expected if expected[name] != found[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = kill_and_resume(options or SMALL_RUN, Path(folder), arguments.kills, arguments.seed)
    print(f"Killed {len(outcome.steps_at_kills)} times, {outcome.kills_inside_a_write} of them inside a write.")
    print(f"Saved steps at the kills: {outcome.steps_at_kills}")
    print(
        f"Differs in: {outcome.differences}"
        if outcome.differences
        else "The run ended bit for bit as the uninterrupted one."
    )
    sys.exit(bool(outcome.differences) or len(outcome.steps_at_kills) < arguments.kills)


if __name__ == "__main__":
    main()
