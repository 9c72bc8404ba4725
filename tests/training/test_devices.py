import shutil

import pytest
from torch.testing import assert_close

from tests.support import mishaps, tiny
from tests.support.commands import (
    checkpoint,
    finish,
    free_port,
    logged,
    on_devices,
    refusal,
    results,
    start,
    train,
    triptych,
)

slow = pytest.mark.slow
WITHOUT_CHANCE = {
    "translation": (),
    "language_model": (),
    "documents": ("--data.token_dropout", 0, "--data.batch_size", 71),  # The last batch has one example.
    "images": ("--data.augmentation", "{flip: false, crop_padding: 0, mixup: 0, erasing: 0}"),
    "joint": ("--data.documents.token_dropout", 0, "--data.tasks", "[translation,documents]"),
}


def exact(configs, task):
    flags = ("--model.core.dropout", 0, "--trainer.max_epochs", 2, "--model.optimizer.lr", 0.002)
    # At its default epsilon, AdamW scales a gradient that is only rounding error up to a whole step.
    flags += ("--model.optimizer.epsilon", 1e-4)
    accumulate = 1 if task == "documents" else 2
    return "-c", configs[task], *WITHOUT_CHANCE[task], *flags, "--trainer.accumulate_grad_batches", accumulate


def assert_same_to_rounding(run, reference):
    for ours, theirs in zip(logged(run), logged(reference), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert_close(checkpoint(run)["state_dict"], checkpoint(reference)["state_dict"], rtol=0, atol=5e-6)


@pytest.mark.parametrize(
    ("task", "devices", "strategy"),
    [
        ("translation", 2, "ddp"),
        pytest.param("translation", 3, "ddp", marks=slow),
        pytest.param("documents", 2, "auto", marks=slow),
        pytest.param("documents", 3, "auto", marks=slow),
        pytest.param("images", 2, "auto", marks=slow),
        pytest.param("images", 3, "auto", marks=slow),
        pytest.param("joint", 2, "auto", marks=slow),
        pytest.param("language_model", 2, "ddp", marks=slow),
        pytest.param("documents", 2, "fsdp2", marks=slow),
        pytest.param("images", 3, "fsdp2", marks=slow),
    ],
)
def test_several_processes_match_one(configs, tmp_path, task, devices, strategy):
    """The test splits are one batch, and with these flags two examples: fewer than some runs have processes."""
    command = (*exact(configs, task), *(("--data.max_held_out", 2) if (task, devices) == ("translation", 3) else ()))
    triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "one")
    outcome = train(*command, *on_devices(devices), "--trainer.strategy", strategy, "--run_dir", tmp_path / "many")
    assert "UserWarning" not in outcome.err
    assert results(tmp_path / "many")["training"]["devices"] == devices
    assert_same_to_rounding(tmp_path / "many", tmp_path / "one")


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("flag", ["--model.optimizer.layer_decay=0.5", "--model.lora.rank=2"])
def test_fine_tuning_with_frozen_layers_matches_one_process(configs, published, tmp_path, monkeypatch, strategy, flag):
    origin = ("--model.pretrained", published("gpt2"), "--model.frozen_layers", 1, flag)
    command = (*exact(configs, "language_model"), *origin, *mishaps.FLAGS)
    triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "one")
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", mishaps.at(2, "sigterm")["MISHAP"])
        assert triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "many", check=False).code == 143
    train(*command, *on_devices(2), "--trainer.strategy", strategy, "--run_dir", tmp_path / "many")
    assert_same_to_rounding(tmp_path / "many", tmp_path / "one")


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("flag", ["--model.frozen_layers=all", "--model.lora.rank=2"])
def test_a_start_from_a_probe_matches_one_process(configs, published, tmp_path, strategy, flag):
    command = (
        *exact(configs, "documents"),
        "--model.pretrained",
        published("bert-mlm"),
        "--data.token_dropout=0",
        flag,
    )
    triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "one")
    train(*command, *on_devices(2), "--trainer.strategy", strategy, "--run_dir", tmp_path / "many")
    assert_same_to_rounding(tmp_path / "many", tmp_path / "one")


@slow
@pytest.mark.parametrize("devices", [2, 3])
def test_test_metrics_are_the_same_for_a_split_of_several_uneven_batches(configs, tmp_path, devices):
    rows = tiny.documents(90 + 401)
    tiny.write_table(tmp_path / "data" / "train.csv", rows[:90])
    tiny.write_table(tmp_path / "data" / "test.csv", rows[90:])
    command = ("-c", configs["documents"], "--data.path", tmp_path / "data", "--trainer.max_steps", 3)
    train(*command, *on_devices(devices), "--run_dir", tmp_path / "run")
    (alone,) = triptych("evaluate", tmp_path / "run", "--json", "--no_baseline").objects
    together = results(tmp_path / "run")
    assert {name: together["metrics"][name] for name in alone["metrics"]} == pytest.approx(alone["metrics"], abs=1e-6)
    assert together["confusion_matrix"] == alone["confusion_matrix"]
    assert sum(map(sum, together["confusion_matrix"]["counts"])) == 401


@slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fsdp2_matches_one_process_and_shares_checkpoints_with_it(configs, tmp_path, monkeypatch, optimizer):
    command = (*exact(configs, "translation"), *mishaps.FLAGS, "--model.optimizer.average_decay", 0.9)
    command += ("--model.optimizer.name", optimizer)
    sharded = (*on_devices(2), "--trainer.strategy", "fsdp2", "--model.activation_checkpointing", "true")
    triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "one")
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", mishaps.at(2, "sigterm")["MISHAP"])
        assert triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "mixed", check=False).code == 143
    stopped = train(*command, *sharded, "--run_dir", tmp_path / "mixed", env=mishaps.at(6, "sigterm"), check=False)
    assert stopped.code == 143, stopped.err
    triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "mixed")
    assert_same_to_rounding(tmp_path / "mixed", tmp_path / "one")


def test_what_fsdp2_cannot_serve_is_refused_by_name(configs):
    flags = ("--trainer.strategy", "fsdp2", "--trainer.precision", "16-mixed")
    assert "FSDP2 cannot serve trainer.precision 16-mixed" in refusal("train", "-c", configs["images"], *flags)


@pytest.mark.parametrize(
    ("task", "flags", "name"), [("documents", ["--model.adversarial_noise=0.1"], "noise"), ("joint", [], "joint")]
)
def test_fsdp2_refuses_adversarial_noise_and_joint_training(configs, task, flags, name):
    error = refusal("train", "-c", configs[task], "--trainer.strategy", "fsdp2", *flags)
    assert "FSDP2 cannot serve" in error
    assert name in error


@pytest.mark.slow
def test_two_torchrun_nodes_prepare_once_and_share_one_run(configs, tmp_path):
    port = free_port()
    environment = {"TRIPTYCH_CACHE": str(tmp_path / "cache"), "MISHAP_RECORD": str(tmp_path)}
    command = ("-c", configs["documents"], *mishaps.FLAGS, "--wandb.mode", "offline", "--trainer.devices", "auto")
    launcher = ("-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}")
    nodes = [
        start(
            *command,
            "--trainer.default_root_dir",
            tmp_path / "runs",
            env=environment,
            launcher=(*launcher, f"--node_rank={n}"),
        )
        for n in range(2)
    ]
    first, second = map(finish, nodes)
    (run,) = (tmp_path / "runs").iterdir()
    assert results(run)["training"]["devices"] == 2
    assert (
        len(list(run.glob("wandb/offline-run-*"))) == len(list(tmp_path.glob("cache/prepared/*/tokenizer.json"))) == 1
    )
    assert (first.err + second.err).count("Preparing") <= 1
    assert "test/accuracy" in first.out
    assert second.out == ""
    ranks = [[line.split() for line in (tmp_path / f"rank{rank}.txt").read_text().splitlines()] for rank in range(2)]
    for (seed, draw, *rows), (other_seed, other_draw, *other_rows) in zip(*ranks, strict=True):
        assert seed != other_seed
        assert draw != other_draw
        assert not set(rows) & set(other_rows)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=slow), 1])
@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_with_that_error(configs, tmp_path, rank):
    command = ("-c", configs["documents"], *mishaps.FLAGS, *on_devices(2), "--run_dir", tmp_path)
    outcome = train(*command, env=mishaps.at(2, "fault", rank), check=False)
    assert outcome.code != 0
    assert f"error: rank {rank}: RuntimeError('a fault that the test has planted')" in outcome.err
    assert outcome.err.count("Traceback") == 1


@slow
def test_a_killed_rank_gets_one_line(configs, tmp_path):
    command = "-c", configs["documents"], *mishaps.FLAGS, *on_devices(2), "--run_dir", tmp_path
    outcome = train(*command, env=mishaps.at(2, "kill", 1), check=False)
    # Lightning's own watcher may end rank 0 first, and then names the rank itself.
    assert "Another rank has ended" in outcome.err or "terminated with code -9" in outcome.err
    assert outcome.code != 0
    assert "Traceback" not in outcome.err


@slow
def test_a_refusal_ends_all_ranks_with_one_line(trained, tmp_path):
    run = shutil.copytree(trained("documents"), tmp_path / "run")
    assert "seed_everything 0 → 1" in train("--resume", run, *on_devices(2), "--seed_everything", 1, check=False).error


@slow
def test_spawned_workers_give_the_same_run(configs, tmp_path):
    for task in tiny.TASKS:
        triptych("train", "-c", configs[task], "--run_dir", tmp_path / task)
        train("-c", configs[task], "--run_dir", tmp_path / f"{task}-spawned", "--data.num_workers", 1)
        assert logged(tmp_path / f"{task}-spawned") == logged(tmp_path / task)
