"""What a run logs of its work: the examples or tokens seen, their operations, and the share of the matrix rate."""

import csv

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.commands import logged, results, triptych
from tests.support.tasks import task_from
from triptych.training.operations import count_operations, matrix_rate


def test_a_language_models_operations_are_those_of_the_formula(configs):
    task = task_from(configs["language_model"], "--model.core.dropout=0", "--model.core.activation=gelu").train()
    core, length = task.config.core, task.description.max_length
    weights = sum(weight.numel() for name, weight in task.named_parameters() if "blocks" in name and weight.ndim == 2)
    forward = 2 * weights + 4 * core.layers * length * core.width + 2 * core.width * task.description.vocabulary_size
    assert task.operations_per_unit(task.data) == pytest.approx(3 * forward)


@pytest.mark.parametrize("name", ["documents", "translation"])
def test_the_estimate_is_near_the_count_over_every_example(configs, name):
    task = task_from(configs[name]).train()
    plan = task.data.plan

    def counted(row):
        return count_operations(lambda: task.batch_loss(task.data.collate(np.array([row]))).backward())

    by_length = {(length, units): row for row, length, units in zip(plan.rows, plan.lengths, plan.units, strict=True)}
    counts = {shape: counted(row) for shape, row in by_length.items()}
    total = sum(counts[shape] for shape in zip(plan.lengths, plan.units, strict=True))
    assert task.operations_per_unit(task.data) * plan.units.sum() == pytest.approx(total, rel=0.1)


def test_measuring_draws_no_random_number(configs):
    task = task_from(configs["images"], "--model.core.dropout=0.5").train()
    before = torch.get_rng_state()
    assert task.operations_per_unit(task.data) > 0 < matrix_rate(torch.device("cpu"), torch.float32)
    assert torch.equal(before, torch.get_rng_state())


def test_a_runs_totals_do_not_depend_on_accumulation_or_resuming(trained, configs, tmp_path):
    whole = results(trained("documents"))
    examples = whole["data"]["splits"]["train"]
    assert whole["training"]["examples"] == 8 * examples
    command = "train", "-c", configs["documents"], "--run_dir", tmp_path, "--trainer.accumulate_grad_batches", 2
    for epochs in (1, 2):
        triptych(*command, "--trainer.max_epochs", epochs)
    last = logged(tmp_path)[-1]
    assert last["train/examples"] == 2 * examples
    assert 4 * last["train/operations"] == pytest.approx(whole["training"]["operations"])


@pytest.mark.parametrize(("name", "unit"), [("documents", "examples"), ("joint", "batches")])
@pytest.mark.slow
def test_the_share_is_the_runs_rate_over_the_devices(trained, name, unit):
    training = results(trained(name))["training"]
    with (trained(name) / "metrics.csv").open(newline="") as file:
        row = next(csv.DictReader(file))
    rate = float(row[f"train/{unit}_per_second"]) * training["operations"] / training[unit]
    assert float(row["train/matrix_rate_share"]) == pytest.approx(rate / training["matrix_rate"])


@pytest.mark.parametrize("flag", ["--data.train_crop=24", "--data.max_length=24"])
def test_the_estimate_follows_the_lengths_that_training_reads(configs, tmp_path, flag):
    rows = [(f"{text} " * (40 if n % 8 == 0 else 1), label) for n, (text, label) in enumerate(tiny.documents())]
    path = tiny.write_table(tmp_path / "a.csv", rows)
    task = task_from(configs["documents"], f"--data.path={path}", "--data.max_length=512", flag).train()
    batches = [task.data.collate(np.array([row])) for row in task.data.plan.rows]
    by_shape = {batch["inputs"].shape: batch for batch in batches}
    counts = {shape: count_operations(lambda b=b: task.batch_loss(b).backward()) for shape, b in by_shape.items()}
    mean = np.mean([counts[batch["inputs"].shape] for batch in batches])
    assert task.operations_per_unit(task.data) == pytest.approx(mean, rel=0.1)


def test_a_run_that_ends_between_logging_steps_logs_its_last_step(configs, tmp_path):
    flags = "--trainer.max_steps=3", "--trainer.log_every_n_steps=2"
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, *flags)
    assert [row["step"] for row in logged(tmp_path) if "train/loss" in row] == [2, 3]
