"""How long a command takes from start to end, as a multiple of `python -c "import torch"`."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

NAME = "start_up"
_ROOT = Path(__file__).parents[2]
_TRIPTYCH = ("-m", "src")


def measure(folder: Path, rounds: int) -> dict[str, Any]:
    """Times each command after one untimed run. The overall `ratio` is that of the slowest command."""
    folder.mkdir(parents=True, exist_ok=True)
    run, text, config = folder / "run", folder / "input.txt", "--config=documents.yaml"
    text.write_text("a large bird of prey\n", encoding="utf-8")
    _seconds([*_TRIPTYCH, "train", config, f"--run_dir={run}", "--trainer.max_steps=1", "--wandb.mode=disabled"])
    commands = {
        "a mistyped model key, refused": ([*_TRIPTYCH, "train", config, "--model.core.hedas=2"], 2),
        "a mistyped data key, refused": ([*_TRIPTYCH, "train", config, "--data.max_lenght=2"], 2),
        "`predict` on one input": ([*_TRIPTYCH, "predict", str(run), str(text), "--device=cpu"], 0),
        "`data`, from the cache": ([*_TRIPTYCH, "data", config], 0),
    }
    found = {}
    for name, command in commands.items():
        _seconds(*command)
        pairs = [(_seconds(*command), _seconds(["-c", "import torch"])) for _ in range(rounds)]
        ratios = [ours.wall / torch.wall for ours, torch in pairs]
        found[name] = {
            "seconds": median(ours.wall for ours, _ in pairs),
            "ratio": median(ratios),
            "spread": [min(ratios), max(ratios)],
        }
        if all(torch.cpu for _, torch in pairs):  # Windows does not report the CPU time of child processes.
            found[name]["cpu_ratio"] = median(ours.cpu / torch.cpu for ours, torch in pairs)
    return {"ratio": max(each["ratio"] for each in found.values()), "commands": found}


class _Seconds(NamedTuple):
    wall: float
    cpu: float
    """Other work on the machine hardly changes this one."""


def _now() -> _Seconds:
    times = os.times()
    return _Seconds(time.perf_counter(), times.children_user + times.children_system)


def _seconds(arguments: list[str], expected: int = 0) -> _Seconds:
    started = _now()
    done = subprocess.run([sys.executable, *arguments], cwd=_ROOT, capture_output=True, encoding="utf-8", check=False)
    if done.returncode != expected:
        sys.exit(f"{done.stderr}\nerror: {NAME} failed in {' '.join(arguments)}.")
    ended = _now()
    return _Seconds(ended.wall - started.wall, ended.cpu - started.cpu)


def rows(result: dict[str, Any]) -> list[list[str]]:
    return [
        ["command", "seconds", "times `import torch`", "spread"],
        *(
            [name, f"{found['seconds']:.2f}", f"{found['ratio']:.2f}×", "{:.2f} to {:.2f}".format(*found["spread"])]
            for name, found in result["commands"].items()
        ),
    ]
