"""Triptych beside the libraries that one would pick instead. See docs/speed.md for the method.

python -m benchmarks [NAME ...] [--data FOLDER] [--json]      # Linux or macOS, after pip install -e '.[benchmarks]'
"""

# This process imports no torch: a child's peak memory starts from its parent's.
import argparse
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.speed import start_up
from benchmarks.speed.job import Job, in_turn
from benchmarks.speed.report import summarise, summarise_compiled, tables
from benchmarks.speed.suite import SUITE, TRAINING

NAMES = [*SUITE, start_up.NAME]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; default: all")
    parser.add_argument(
        "--data", type=Path, help="a folder that holds multi30k/, imdb/ and clinc150/; default: from the hub"
    )
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--threads", type=positive, help="for every contender; default: torch's choice")
    parser.add_argument("--rounds", type=positive, default=3, help="times that each contender runs; default: 3")
    parser.add_argument("--steps", type=positive, help="timed training steps, in fives; default: 10 to 40")
    parser.add_argument("--compile", action="store_true", help="measure what torch.compile gains in training instead")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="keeps weights and each NAME.json")
    parser.add_argument("--json", action="store_true", help="print {name: {ratio, ...}} in place of the table")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.exit(2, f"error: there is no benchmark {unknown[0]}: choose among {', '.join(NAMES)}.\n")
    if missing := [name for name in ("transformers", "timm", "ctranslate2") if not importlib.util.find_spec(name)]:
        parser.exit(2, f"error: {missing[0]} is missing: run pip install -e '.[benchmarks]'.\n")
    options.names = options.names or (TRAINING if options.compile else NAMES)
    if options.compile and (others := [name for name in options.names if name not in TRAINING]):
        parser.exit(2, f"error: --compile is for training, and {others[0]} trains nothing: leave one out.\n")
    for name in SUITE.keys() & options.names:
        if options.data and (data := SUITE[name].data) and not (options.data / data).is_dir():
            parser.exit(2, f"error: {options.data} has no folder {data}/, which {name} needs.\n")
    try:
        options.work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"error: --work takes a folder that can be written: {options.work} ({error.strerror}).\n")
    return options


def in_own_process(function: str, job: Job, threads: int | None) -> dict[str, Any]:
    root = Path(__file__).parents[1]
    paths = [str(root), str(root / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [sys.executable, "-m", "benchmarks.speed.worker", function, json.dumps(asdict(job))]
    done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        refusals = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
        sys.exit(refusals[-1] if refusals else f"{done.stderr}\nerror: {job.name} failed in {function}.")
    return json.loads(done.stdout.splitlines()[-1])


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    if name == start_up.NAME:
        return start_up.measure((options.work / name).resolve(), options.rounds)
    benchmark = SUITE[name]
    data = str((options.data / benchmark.data).resolve()) if options.data and benchmark.data else None
    job = Job(name, str((options.work / name).resolve()), data, options.device, options.steps or benchmark.steps)
    print(f"{name}: {benchmark.preparation}", file=sys.stderr)
    facts = in_own_process(benchmark.prepare, job, options.threads)
    job.device, job.best, job.rounds = facts["device"], facts["best"], options.rounds
    if options.compile:
        print("  compiling both sides, which takes minutes", file=sys.stderr)
        return summarise_compiled(benchmark, facts, in_own_process("compiled.measure", job, options.threads))
    runs: dict[str, list[dict[str, Any]]] = {contender: [] for contender in benchmark.contenders}
    for number, contender in in_turn(list(runs), options.rounds):
        runs[contender].append(run := in_own_process(benchmark.contenders[contender], job, options.threads))
        rate = f"{run['units'] / run['seconds']:,.1f} {benchmark.unit}/s, {run['megabytes']:,.0f} MB"
        print(f"  round {number}, {contender}: {rate}", file=sys.stderr)
    return summarise(benchmark, facts, runs)


def main() -> None:
    options = parse()
    results = {}
    try:
        for name in options.names:
            results[name] = measure(name, options)
            kept = options.work / f"{name}{'-compiled' * options.compile}.json"
            kept.write_text(json.dumps(results[name], indent=2) + "\n", encoding="utf-8")
    finally:  # A benchmark that fails leaves the results of those before it.
        if results:
            print(json.dumps(results) if options.json else tables(results))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
