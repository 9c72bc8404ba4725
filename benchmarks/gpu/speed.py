"""The benchmarks of `python -m benchmarks`, on the shipped samples and with models that are wide enough for a GPU."""

import functools
import gc
import importlib
import importlib.util
import tempfile
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu.parts import Checks, Setup, Skipped
from benchmarks.speed.job import WARM_UP, Job, in_turn
from benchmarks.speed.machine import peak_megabytes
from benchmarks.speed.report import standing
from benchmarks.speed.suite import SUITE


def _core(width: int, heads: int, layers: int) -> list[str]:
    sizes = {"width": width, "heads": heads, "layers": layers, "feedforward": 4 * width}
    return [f"--model.core.{name}={size}" for name, size in sizes.items()]


_WORK = {
    "translation": ("translation_training", "numbers-en-de", [*_core(512, 8, 6), "--data.batch_tokens=4096"]),
    "documents": ("document_training", "wordnet-definitions", [*_core(768, 12, 12), "--data.batch_size=256"]),
    "vit": ("vit_training", "fashion-mnist", [*_core(384, 6, 12), "--model.patch_size=2", "--data.batch_size=256"]),
    "beam-search": ("beam_search", "numbers-en-de", []),
}
"""Transformer-base, BERT-base, ViT-S on 196 patches, and a small translator, which has to be trained first."""
_REHEARSED = [*_core(16, 2, 1), "--data.max_train=400", "--data.max_held_out=8", "--trainer.max_epochs=1"]
_SMALL_BATCHES = {"numbers-en-de": ["--data.batch_tokens=256", "--data.vocabulary_size=400"]}


def checks(setup: Setup, part: str) -> Checks:
    name, sample, changes = _WORK[part]
    if setup.is_rehearsal:
        changes = [*_REHEARSED, *_SMALL_BATCHES.get(sample, ["--data.batch_size=16"])]
    benchmark, steps = SUITE[name], WARM_UP if setup.is_rehearsal else 30

    @functools.cache
    def prepared() -> tuple[Job, dict[str, Any]]:
        job = Job(name, tempfile.mkdtemp(dir=setup.folder), f"sample:{sample}", setup.device, steps, changes=changes)
        facts = _call(benchmark.prepare, job)
        return replace(job, best=facts["best"]), facts

    def beside(contender: str) -> str:
        needed = {"vit": "timm"}.get(part) or {"CTranslate2": "ctranslate2"}.get(contender)
        if needed and not importlib.util.find_spec(needed):
            raise Skipped(f"{needed} is missing: run pip install -e '.[benchmarks]'")
        job, facts = prepared()
        runs: dict[str, list[dict[str, Any]]] = {"triptych": [], contender: []}
        for _, side in in_turn(list(runs), 1 if setup.is_rehearsal else 3):
            runs[side].append(_call(benchmark.contenders[side], job))
        ours, theirs = (standing(runs["triptych"], runs[side], facts["matmul_rate"]) for side in runs)
        label = f"{benchmark.peer} with {', '.join(map(str, job.best.values()))}" if "peer" in contender else contender
        sides = [
            f"{side}: {found['speed']:,.0f} {benchmark.unit}/s, {found['matmul_share']:.1%} of the matrix rate, "
            f"{found['megabytes']:,.0f} MB"
            for side, found in (("Triptych", ours), (label, theirs))
        ]
        lead = "lead {:.2f}× ({:.2f} to {:.2f})".format(theirs["ratio"], *theirs["spread"])
        same = [f"{theirs['same_outputs']:.1%} of outputs are the same"] if "same_outputs" in theirs else []
        rate = f"the rate is {facts['matmul_rate'] / 1e12:.3g} TFLOP/s in {facts['precision']}"
        return "; ".join(["too small to compare"] * setup.is_rehearsal + [lead, *sides, *same, rate])

    others = [contender for contender in benchmark.contenders if contender not in ("triptych", "peer as documented")]
    return {f"beside {contender}": functools.partial(beside, contender) for contender in others}


def _call(function: str, job: Job) -> dict[str, Any]:
    module, name = function.split(".")
    if job.device == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    found = getattr(importlib.import_module(f"benchmarks.speed.{module}"), name)(job)
    return found | {"megabytes": peak_megabytes(job.device)}
