"""Scores LAMBADA through lm-evaluation-harness, with Triptych and with transformers, and compares item by item.

python -m benchmarks.lambada test.jsonl [--model openai-community/gpt2] [--limit N] [--alone]     # on an idle machine
"""

import argparse
import json
import math
from functools import partial
from pathlib import Path
from statistics import fmean

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import triptych
from benchmarks.__main__ import positive
from benchmarks.speed.machine import timed
from triptych.evaluation.harness import HarnessModel

_PEER_BATCH = 8


def read_requests(file: Path, limit: int | None) -> list[Instance]:
    """Asks for each passage's last word, as the harness's task lambada_openai does."""
    passages = [json.loads(line)["text"] for line in file.read_bytes().splitlines()[:limit]]
    parts = (passage.rpartition(" ") for passage in passages)
    return [Instance("loglikelihood", {}, (start, f" {word}"), n) for n, (start, _, word) in enumerate(parts)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lambada", description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="OpenAI's form of the test set, with a `text` on each line")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--limit", type=positive, help="the first so many passages; default: all")
    parser.add_argument("--alone", action="store_true", help="leave out transformers")
    options = parser.parse_args()
    requests, models = read_requests(options.file, options.limit), {}
    models["Triptych"] = HarnessModel(triptych.load(options.model, "cpu"))
    if not options.alone:
        models["transformers"] = HFLM(options.model, device="cpu", dtype="float32", batch_size=_PEER_BATCH)
    print("| through | passages | accuracy | perplexity | seconds |\n| --- | --- | --- | --- | --- |")
    answers = []
    for name, model in models.items():
        model.loglikelihood(requests[:_PEER_BATCH])  # This reads the weights and compiles the kernels.
        found, seconds = timed("cpu", partial(model.loglikelihood, requests))
        scores, are_right = zip(*found, strict=True)
        print(f"| {name} | {len(found):,} | {fmean(are_right):.2%} | {math.exp(-fmean(scores)):.2f} | {seconds:.0f} |")
        answers.append(found)
    if not options.alone:
        pairs = list(zip(*answers, strict=True))
        gap, differing = max(abs(a[0] - b[0]) for a, b in pairs), sum(a[1] != b[1] for a, b in pairs)
        print(f"\nThe log-probabilities differ by at most {gap:.1e}, and {differing} passages in being right.")


if __name__ == "__main__":
    main()
