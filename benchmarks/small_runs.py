"""Runs for a core-hour, as `triptych bench` trains them, against another version of Triptych and on its quick suite.

python -m benchmarks.small_runs [TASK ...] [--against COMMIT_OR_FOLDER] [--json]     # on an idle machine
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any

import yaml

from benchmarks.__main__ import positive
from benchmarks.speed.job import in_turn

ROOT = Path(__file__).parents[1]
SUITE = Path("configs", "bench", "quick.yaml")
MIXERS = ("softmax", "gated_delta")
SIDES = ("before", "now")
_WARM_UP = "warm_up"
_MECHANISMS = {"gated_delta": {"model.core.mixer": "gated_delta", "model.core.mixer_args.convolution": 0}}
"""Versions differ in when they turn off a mixer's own convolution."""
_RUN_ENDED = re.compile(r"\[\d+/\d+\] (?P<task>\w+), (?P<mixer>\w+), seed \d+: done")

Row = dict[str, Any]


def read_suite(checkout: Path) -> dict[str, Any]:
    return yaml.safe_load((checkout / SUITE).read_bytes())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.small_runs", description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="such as recall; default: all")
    parser.add_argument("--against", default="09b64f8", help="a commit, or a checkout's folder; default: 09b64f8")
    parser.add_argument("--rounds", type=positive, default=1, help="times that each side runs a task; default: 1")
    parser.add_argument("--jobs", type=positive, default=2, help="tasks at once, each on one core; default: 2")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="keeps small_runs.json")
    parser.add_argument("--json", action="store_true", help="print {mixer: {ratio, ...}} in place of the table")
    options = parser.parse_args()
    try:
        options.work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"error: --work takes a folder that can be written: {options.work} ({error.strerror}).\n")
    return options


def chosen_tasks(names: list[str], checkout: Path) -> list[str]:
    tasks = list(read_suite(checkout)["tasks"])
    if unknown := [name for name in names if name not in tasks]:
        sys.exit(f"error: that quick suite has no task {unknown[0]}: choose among {', '.join(tasks)}.")
    return list(dict.fromkeys(names or tasks))


def check_out(version: str, folder: Path) -> Path:
    """Returns the checkout that `version` names, or else unpacks that commit into `folder`."""
    if (Path(version) / SUITE).is_file():
        return Path(version).resolve()
    command = ["git", "archive", "--end-of-options", version]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if not archive.returncode:
        folder.mkdir()
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    if not (folder / SUITE).is_file():
        sys.exit(f"error: --against takes a commit or a checkout that has {SUITE}, and {version} is neither.")
    return folder


def one_task_suite(checkout: Path, task: str) -> dict[str, Any]:
    """Short runs come first. They pay for the imports and the compiled kernels, as a study does only once."""
    suite = read_suite(checkout)
    own = suite["tasks"][task] | {"config": str(checkout / "configs" / suite["tasks"][task]["config"])}
    short = own | {"settings": own.get("settings", {}) | {"trainer.max_steps": 20}}
    return {"seeds": 1, "tune": [], "settings": suite["settings"], "tasks": {_WARM_UP: short, task: own}}


def run_study(checkout: Path, suite: dict[str, Any], task: str, folder: Path) -> list[Row]:
    """Returns each mixer's score, and the seconds from the end of the run before it to its own end."""
    folder.mkdir()
    (folder / "suite.yaml").write_text(yaml.safe_dump(suite, sort_keys=False), "utf-8")
    (folder / "mechanisms.yaml").write_text(yaml.safe_dump(_MECHANISMS), "utf-8")
    flags = ["--suite=suite.yaml", "--run_dir=study", "--jobs=1", "--no_cost", "--trainer.accelerator=cpu"]
    with subprocess.Popen(
        [sys.executable, "-m", "triptych", "bench", "mechanisms.yaml", *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(checkout / "src"), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as study:
        lines = [(time.perf_counter(), line) for line in study.stderr]
    if study.returncode:
        sys.exit(f"{''.join(line for _, line in lines)}error: {task} failed with the code in {checkout}.")
    ends = [(moment, run) for moment, line in lines if (run := _RUN_ENDED.search(line))]
    seconds = {(run["task"], run["mixer"]): end - start for (start, _), (end, run) in pairwise(ends)}
    return [
        {"task": task, "mixer": mixer, "seconds": seconds[task, mixer], **read_score(folder / "study" / task, mixer)}
        for mixer in MIXERS
    ]


def read_score(folder: Path, mixer: str) -> Row:
    [file] = folder.glob(f"{mixer}-*/seed-*/results.json")
    results = json.loads(file.read_bytes())
    metric, score = next(iter(results["metrics"].items()))
    return {"metric": metric, "score": score, "steps": results["training"]["steps"]}


def measure_task(task: str, checkouts: dict[str, Path], rounds: int, folder: Path) -> list[Row]:
    rows, suite = [], one_task_suite(checkouts["before"], task)
    for number, side in in_turn(list(SIDES), rounds):
        for row in run_study(checkouts[side], suite, task, folder / f"{task}-{side}-{number}"):
            print(f"  round {number}, {task}, {row['mixer']}, {side}: {row['seconds']:.1f} s", file=sys.stderr)
            rows.append(row | {"side": side})
    return rows


def summarise(rows: list[Row]) -> dict[str, Any]:
    """Sums up one mixer's runs. Every task has as many runs as any other, as in a study."""

    def compare(own: list[Row]) -> dict[str, Any]:
        seconds = {side: mean(row["seconds"] for row in own if row["side"] == side) for side in SIDES}
        return {"ratio": seconds["before"] / seconds["now"], "seconds": seconds}

    tasks = {}
    for task in dict.fromkeys(row["task"] for row in rows):
        own = [row for row in rows if row["task"] == task]
        if len({(row["steps"], row["metric"]) for row in own}) > 1:
            sys.exit(f"error: the two sides differ in the steps or the metric of {task}: leave that task out.")
        tasks[task] = compare(own) | {"metric": own[0]["metric"], "score": {row["side"]: row["score"] for row in own}}
    whole = compare(rows)
    return whole | {"runs_per_core_hour": {side: 3600 / whole["seconds"][side] for side in SIDES}, "tasks": tasks}


def tables(results: dict[str, Any]) -> str:
    lines = ["| mixer | task | seconds before | now | lead | metric | before | now |", "| --- " * 8 + "|"]
    for mixer, result in results.items():
        for task, row in result["tasks"].items():
            seconds = " | ".join(f"{row['seconds'][side]:.1f}" for side in SIDES)
            scores = " | ".join(f"{row['score'][side]:.3f}" for side in SIDES)
            lines.append(f"| {mixer} | {task} | {seconds} | {row['ratio']:.2f}× | {row['metric']} | {scores} |")
    lines += ["", "| mixer | runs for a core-hour before | now | lead |", "| --- " * 4 + "|"]
    for mixer, result in results.items():
        runs = result["runs_per_core_hour"]
        lines.append(f"| {mixer} | {runs['before']:,.0f} | {runs['now']:,.0f} | {result['ratio']:.2f}× |")
    return "\n".join(lines)


def main() -> None:
    options = parse()
    with tempfile.TemporaryDirectory(dir=options.work.resolve()) as name, ThreadPoolExecutor(options.jobs) as pool:
        folder = Path(name)
        checkouts = {"before": check_out(options.against, folder / "before"), "now": ROOT}
        tasks = chosen_tasks(options.tasks, checkouts["before"])
        by_task = pool.map(lambda task: measure_task(task, checkouts, options.rounds, folder), tasks)
        rows = [row for own in by_task for row in own]
    results = {mixer: summarise([row for row in rows if row["mixer"] == mixer]) for mixer in MIXERS}
    (options.work / "small_runs.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    print(json.dumps(results) if options.json else tables(results))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
