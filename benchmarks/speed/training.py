"""Triptych's side of the training benchmarks, and the batches that all sides share."""

import csv
import itertools
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.speed import operations
from benchmarks.speed.job import WARM_UP, Job, measurement
from benchmarks.speed.loop import Batch, Loop, train
from benchmarks.speed.machine import precisions
from triptych import cli
from triptych._support.allocator import keep_all_freed_memory
from triptych._support.hardware import tf32
from triptych.training.micro_batches import split_batch


def build_task(job: Job) -> tuple[Any, Any]:
    """The module, and its data."""
    from triptych.cli.messages import reporting_errors
    from triptych.runs.config import parse_config
    from triptych.storage.config_files import read_config

    with reporting_errors():
        config = parse_config([read_config(job.config)], job.flags)
        task = config.build_module(data := config.build_data())
    task.configure_model()
    return task, data


def shape_of(config: Any, source: Any) -> dict[str, Any]:
    """`source` is a DataModule or a predictor."""
    data = source.description
    shape = {name: getattr(config.core, name) for name in ("width", "heads", "layers", "feedforward", "dropout")}
    if source.task == "images":
        shape |= {"patch": config.patch_size, "size": data.image.size, "channels": data.image.channels}
    else:
        shape |= {"vocabulary": data.vocabulary_size, "max_length": data.max_length}
    if "glu" in config.core.activation:
        shape["gated"] = True
    if getattr(config, "pretrained", None):
        shape["pretrained"] = config.pretrained
    return shape | {"task": source.task, "classes": len(getattr(data, "classes", []))}


def prepare(job: Job) -> dict[str, Any]:
    """Saves the batches that the command will train on, and as many examples in random order."""
    from benchmarks.speed import training_peers

    task, data = build_task(job)
    shape = shape_of(task.config, data)
    steps = min(WARM_UP + math.ceil(job.steps / WARM_UP) * WARM_UP, len(data.plan) // WARM_UP * WARM_UP)
    planned = list(itertools.islice(data.train_dataloader(), steps))
    size = round(np.mean([len(batch["rows"]) for batch in planned]))
    rows = np.random.default_rng(0).permutation(data.plan.rows)[: size * steps]
    shuffled = [_counted(data.collate(part), shape) for part in np.array_split(rows, steps)]
    if shape["task"] == "images":
        for batch, part in zip(shuffled, np.array_split(rows, steps), strict=True):
            batch["inputs"] = torch.from_numpy(np.stack([example.input for example in data.examples(part)]))
    planned = [_counted(batch, shape) for batch in planned]
    torch.save(planned, job.folder / "planned.pt")
    torch.save(shuffled, job.folder / "shuffled.pt")
    counts = [{key: batch[key] for key in ("units", "real", "flops")} for batch in planned]
    (job.folder / "counts.json").write_text(json.dumps(counts), encoding="utf-8")
    (job.folder / "shape.json").write_text(json.dumps(shape), encoding="utf-8")
    return training_peers.find_best(job) | {"parameters": sum(weight.numel() for weight in task.network.parameters())}


def _counted(batch: Batch, shape: dict[str, Any]) -> Batch:
    if shape["task"] == "translation":
        sources, targets = (batch[side].count_nonzero(1).tolist() for side in ("source", "expected"))
        real, forward = sum(targets), operations.translator(shape, zip(sources, targets, strict=True))
    elif shape["task"] == "documents":
        # A pretrained model's inputs already hold the CLS token.
        lengths = (batch["inputs"].count_nonzero(1) + ("pretrained" not in shape)).tolist()
        real, forward = sum(lengths), operations.classifier(shape, lengths)
    elif shape["task"] == "language_model":
        rows, length = batch["inputs"].shape
        real, forward = rows * length, rows * operations.language_model(shape, length)
    else:
        real = len(batch["inputs"])
        forward = operations.classifier(shape, [1 + (shape["size"] // shape["patch"]) ** 2] * real)
    return batch | {"real": real, "flops": 3 * forward}


def command(job: Job) -> dict[str, Any]:
    """`triptych train`, timed by the throughput that it logs: all that happens from one step's end to the next."""
    counts = json.loads((job.folder / "counts.json").read_bytes())
    with tempfile.TemporaryDirectory() as run:
        cli.main(
            [
                *("train", "--config", str(job.config), "--run_dir", run, *job.flags, "--wandb.mode=offline"),
                *(f"--trainer.max_steps={len(counts)}", f"--trainer.log_every_n_steps={WARM_UP}"),
                *("--trainer.devices=1", "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"),
            ]
        )
        with (Path(run) / "metrics.csv").open(newline="", encoding="utf-8") as file:
            rates = {int(row["step"]): row[key] for row in csv.DictReader(file) for key in row if "per_second" in key}
    seconds = sum(
        sum(count["units"] for count in counts[end - WARM_UP : end]) / float(rates[end])
        for end in range(2 * WARM_UP, len(counts) + 1, WARM_UP)
    )
    return measurement(*(sum(count[key] for count in counts[WARM_UP:]) for key in ("real", "flops")), seconds)


def bare_loop(job: Job) -> dict[str, Any]:
    return bare(job)(torch.load(job.folder / "planned.pt"), WARM_UP)


def bare(job: Job) -> Loop:
    """The same model, arithmetic and allocator settings, without Lightning, loading or logging."""
    task = build_task(job)[0].to(job.device)
    optimizer = torch.optim.AdamW(task.network.parameters(), 1e-4, fused=True)
    keep_all_freed_memory()

    def loss(batch: Batch) -> torch.Tensor:
        *earlier, last = (
            split_batch(batch, task.tokens_in(batch), task.config.core.width) if job.device == "cpu" else [batch]
        )
        for micro_batch in earlier:
            value = task.summed_loss(micro_batch) * batch["scale"]
            with torch.autocast("cpu", enabled=False):
                value.backward()
        return task.summed_loss(last) * batch["scale"]

    def loop(batches: list[Batch], warm_up: int) -> dict[str, Any]:
        with tf32(job.device == "cuda"):
            return train(task, loss, optimizer, batches, job.device, precisions(job.device)[-1], warm_up)

    return loop
