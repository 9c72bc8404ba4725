"""How long a command takes from start to end, as a multiple of `python -c "import torch"`."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

NAME = "start_up"
_ROOT = Path(__file__).parents[2]
_TRIPTYCH = ("-m", "src")


def measure(folder: Path, rounds: int) -> dict[str, Any]:
    """Each command is run once beforehand, which fills the cache. `ratio` is that of the slowest."""
    folder.mkdir(parents=True, exist_ok=True)
    run, text, config = folder / "run", folder / "input.txt", "--config=documents.yaml"
    text.write_text("a large bird of prey\n", encoding="utf-8")
    _seconds([*_TRIPTYCH, "train", config, f"--run_dir={run}", "--trainer.max_steps=1", "--wandb.mode=disabled"])
    commands = {
        "a mistyped key, refused": ([*_TRIPTYCH, "train", config, "--model.core.hedas=2"], 2),
        "`predict` on one input": ([*_TRIPTYCH, "predict", str(run), str(text), "--device=cpu"], 0),
        "`data`, from the cache": ([*_TRIPTYCH, "data", config], 0),
    }
    found = {}
    for name, command in commands.items():
        _seconds(*command)
        pairs = [(_seconds(*command), _seconds(["-c", "import torch"])) for _ in range(rounds)]
        ratios = [ours / torch for ours, torch in pairs]
        seconds = median(ours for ours, _ in pairs)
        found[name] = {"seconds": seconds, "ratio": median(ratios), "spread": [min(ratios), max(ratios)]}
    return {"ratio": max(each["ratio"] for each in found.values()), "commands": found}


def _seconds(arguments: list[str], expected: int = 0) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=_ROOT, capture_output=True, encoding="utf-8", check=False)
    if done.returncode != expected:
        sys.exit(f"{done.stderr}\nerror: {NAME} failed in {' '.join(arguments)}.")
    return time.perf_counter() - started


def rows(result: dict[str, Any]) -> list[list[str]]:
    return [
        ["command", "seconds", "times `import torch`", "spread"],
        *(
            [name, f"{found['seconds']:.2f}", f"{found['ratio']:.2f}×", "{:.2f} to {:.2f}".format(*found["spread"])]
            for name, found in result["commands"].items()
        ),
    ]
