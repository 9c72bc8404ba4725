import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.commands import logged, refusal, results, triptych
from triptych import load
from triptych.data.plan import ExamplePlan
from triptych.tasks.joint.config import MEMBERS, Sampling
from triptych.tasks.joint.data import JointPlan


@pytest.mark.slow
def test_each_task_learns_and_predicts_from_one_encoder(trained, tmp_path):
    run = trained("joint")
    metrics = results(run)["metrics"]
    assert min(metrics["test/documents/accuracy"], metrics["test/images/accuracy"]) > 0.85
    assert metrics["test/translation/loss"] < 2
    models = {task: load(run, task=task) for task in MEMBERS}
    for task in ("documents", "images"):
        torch.testing.assert_close(
            models[task].network.encoder.state_dict(),
            models["translation"].network.encoder.state_dict(),
            rtol=0,
            atol=0,
        )
    assert models["images"]([tiny.picture("red", 99)])[0]["label"] == "red"
    assert triptych("predict", run, "--task", "documents", "--json", stdin="rain snow").objects[0]["label"] == "weather"
    assert "choose among 'translation', 'documents' and 'images' with --task" in refusal("predict", run)
    for task in MEMBERS:
        (report,) = triptych("evaluate", run, "--task", task, "--json").objects
        assert report["metrics"]["test/loss"] == pytest.approx(metrics[f"test/{task}/loss"], abs=1e-5)
    triptych("export", run, tmp_path, "--task", "translation")
    assert load(tmp_path)(["one two"]) == models["translation"](["one two"])


def test_any_set_of_tasks_with_weighted_losses(configs, tmp_path):
    command = (
        "train",
        "-c",
        configs["joint"],
        "--data.tasks",
        "[images]",
        "--trainer.max_steps",
        1,
        "--wandb.mode=offline",
    )
    triptych(*command, "--run_dir", tmp_path / "plain")
    outcome = triptych(*command, "--run_dir", tmp_path / "tripled", "--model.images.loss_weight", 3)
    assert "wandb has failed" not in outcome.err
    plain, tripled = (logged(tmp_path / name)[0] for name in ("plain", "tripled"))
    assert tripled["train/loss"] == pytest.approx(3 * plain["train/loss"])
    assert not any("documents" in name for name in plain)


def test_sampling_sets_each_tasks_passes_and_carries_fractions_over():
    plans = {"documents": ExamplePlan(np.arange(20), 2), "images": ExamplePlan(np.arange(12), 3)}
    plan = JointPlan(plans, Sampling(documents=0.5, images=2))
    seen = Counter((shard.task, row) for epoch in range(2) for shard in plan.shards(0, epoch) for row in shard.rows)
    assert len(plan) == 5 + 8
    assert seen == {("documents", row): 1 for row in range(20)} | {("images", row): 4 for row in range(12)}


def test_the_command_that_started_a_run_continues_it_though_its_members_stored_no_workers(configs, trained, tmp_path):
    config = shutil.copytree(trained("joint"), tmp_path / "run") / "config.yaml"
    assert "    num_workers: null" in config.read_text()
    config.write_text(config.read_text().replace("num_workers: null", "num_workers: 0"))
    command = ("train", "--config", configs["joint"], "--run_dir", config.parent, "--trainer.max_epochs", 8)
    assert "already finished" in triptych(*command).err
