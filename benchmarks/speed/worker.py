"""Runs one function of a benchmark, and prints its result with the process's peak memory."""

import importlib
import json
import sys

import torch

from benchmarks.speed.job import Job
from benchmarks.speed.machine import peak_megabytes


def main() -> None:
    (module, function), job = sys.argv[1].split("."), Job(**json.loads(sys.argv[2]))
    if job.device == "auto":
        job.device = "cuda" if torch.cuda.is_available() else "cpu"
    if job.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda needs a GPU, and torch finds none.")
    job.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    result = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(job)
    print("\n" + json.dumps(result | {"megabytes": peak_megabytes(job.device)}))


if __name__ == "__main__":
    main()
