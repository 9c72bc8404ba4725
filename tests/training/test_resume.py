import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support import mishaps, tiny
from tests.support.commands import checkpoint, finish, logged, refusal, results, start, train, triptych
from tests.support.mishaps import assert_same_run, stop_here
from triptych.storage.run_folder import RunFolder

STATEFUL = (*mishaps.FLAGS, "--model.optimizer.average_decay", 0.9, "--checkpoint.patience", 2)
posix = pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("translation", ()),
        pytest.param("language_model", (), marks=pytest.mark.slow),
        ("documents", ("--model.optimizer.name", "muon", "--model.core.stochastic_depth", 0.2)),
        pytest.param(
            "joint", ("--data.sampling.translation", 0.6, "--data.sampling.images", 1.5), marks=pytest.mark.slow
        ),
        pytest.param("images", ("--data.num_workers", 2), marks=pytest.mark.slow),
        ("images", ("--trainer.accumulate_grad_batches", 2, "--trainer.val_check_interval", 3)),
        pytest.param(
            "documents", ("--trainer.max_steps", 17, "--trainer.check_val_every_n_epoch", 2), marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_a_run_stopped_again_and_again_ends_where_the_uninterrupted_one_does(
    configs, tmp_path, monkeypatch, task, flags
):
    command = ("-c", configs[task], *STATEFUL, *flags, "--run_dir")
    triptych("train", *command, tmp_path / "whole")
    steps = results(tmp_path / "whole")["training"]["steps"]
    epoch = next(row["step"] for row in logged(tmp_path / "whole") if row["epoch"] == 1) - 1
    # In mid-epoch, on both sides of an epoch's end, and just before the run's.
    for step in sorted({2, int(epoch), int(epoch) + 1, steps - 1}):
        stopped = stop_here(monkeypatch, step, *command, tmp_path / "parts")
        assert stopped.code == 143
        assert f"Stopped after step {step}. Continue with: " in stopped.err
    triptych("train", "--resume", tmp_path / "parts", "--trust_code")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_early_stopping_counts_across_a_resume(configs, tmp_path, monkeypatch):
    command = ("-c", configs["documents"], *STATEFUL, "--model.optimizer.lr", 0, "--trainer.max_epochs", 9, "--run_dir")
    stop_here(monkeypatch, 16, *command, tmp_path)
    triptych("train", *command, tmp_path)
    training = results(tmp_path)["training"]
    assert (training["epochs"], training["best_step"], training["stopped_early"]) == (3, 7, True)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("task", [*tiny.TASKS, "joint", "probes"])
def test_a_preempted_job_resumes_bit_for_bit(configs, tmp_path, task, devices, workers):
    command = ("-c", configs[task], *STATEFUL, "--trainer.devices", devices, "--data.num_workers", workers, "--run_dir")
    train(*command, tmp_path / "whole")
    stopped = train(*command, tmp_path / "parts", env=mishaps.at(10, "preempt"), check=False)
    assert (stopped.code, stopped.err.count("Stopped after step 10")) == (143, 1), stopped.err
    train(*command, tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@posix
@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_moves_to_other_devices(configs, tmp_path):
    command = ("-c", configs["documents"], *mishaps.FLAGS, "--run_dir", tmp_path, "--data.num_workers", 1)
    stopped = train(*command, "--trainer.devices", 2, env=mishaps.at(3, "ctrl_c", rank=1), check=False)
    assert (stopped.code, checkpoint(tmp_path)["global_step"]) == (130, 3), stopped.err
    assert "Traceback" not in stopped.err
    assert "not bit-exact" in triptych("train", *command).err
    assert [row["step"] for row in logged(tmp_path)] == list(range(1, 22))


def test_a_finished_run_is_left_alone_or_trained_further(trained, tmp_path):
    run = shutil.copytree(trained("documents"), tmp_path / "moved")
    before = (run / "results.json").read_bytes()
    assert "already finished" in triptych("train", "--resume", run).err
    assert (run / "results.json").read_bytes() == before
    assert "already reached 8" in refusal("train", "--resume", run, "--trainer.max_epochs", 2)
    assert "trainer.max_epochs 8 → 9" in triptych("train", "--resume", run, "--trainer.max_epochs", 9).err
    assert [row["step"] for row in logged(run)] == list(range(1, 64))
    assert ["test/loss" in row for row in logged(run)].count(True) == 1


def test_a_time_budget_ends_with_a_tested_model_and_can_be_raised(configs, tmp_path):
    endless = ("--trainer.max_epochs", 10**6, "--trainer.max_time", "{seconds: 1}")
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, *endless)
    steps = results(tmp_path)["training"]["steps"]
    assert {"validation/accuracy", "test/accuracy"} <= set(logged(tmp_path)[-1])
    assert triptych("predict", tmp_path, "--json", stdin="rain\n").objects[0]["label"] in tiny.TOPICS
    triptych("train", "--resume", tmp_path, "--trainer.max_time", "01:00:00:00", "--trainer.max_steps", steps + 9)
    assert [row["step"] for row in logged(tmp_path)] == list(range(1, steps + 10))


def test_a_budget_that_is_added_later_counts_the_time_already_spent(trained, tmp_path):
    run = shutil.copytree(trained("documents"), tmp_path / "run")
    saved = checkpoint(run)
    saved["callbacks"]["Checkpoints"]["seconds"] = 7200.0
    torch.save(saved, run / "checkpoints/last.ckpt")
    outcome = triptych("train", "--resume", run, "--trainer.max_epochs", 20, "--trainer.max_time", "00:01:00:00")
    assert "The time budget has run out at step 56" in outcome.err
    assert results(run)["training"]["steps"] == 56


@pytest.mark.parametrize("step", [21, "test"])
def test_a_signal_in_the_last_step_or_later_leaves_only_the_test_to_do(configs, tmp_path, monkeypatch, step):
    command = ("-c", configs["documents"], *mishaps.FLAGS, "--run_dir", tmp_path)
    assert "--trust_code" in stop_here(monkeypatch, step, *command).err
    assert not (tmp_path / "results.json").exists()
    triptych("train", *command)
    assert results(tmp_path)["training"]["steps"] == len(logged(tmp_path)) == 21


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the other rank in /proc")
@pytest.mark.parametrize(
    ("send", "name", "code"), [("kill", "SIGTERM", 143), ("killpg", "SIGINT", 130), ("kill", "SIGKILL", -9)]
)
def test_a_signal_while_the_ranks_are_starting_leaves_none_behind(configs, tmp_path, send, name, code):
    process = start("-c", configs["documents"], "--trainer.devices", 2, "--run_dir", tmp_path)
    assert process.stderr.readline()
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    while not any(
        b"libtorch" in Path(f"/proc/{pid}/maps").read_bytes()
        and b"LOCAL_RANK=1" in Path(f"/proc/{pid}/environ").read_bytes()
        for pid in children.read_text().split()
    ):
        time.sleep(0.2)
    getattr(os, send)(process.pid, getattr(signal, name))
    assert finish(process, check=False).code == code


def test_another_config_other_data_and_a_live_run_are_refused(trained, configs, tmp_path):
    run = shutil.copytree(trained("documents"), tmp_path / "run")
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert "model.optimizer.lr 0.01 → 0.5" in refusal("train", "--resume", run, "--model.optimizer.lr", 0.5)
    assert "task documents → images" in refusal("train", "-c", configs["images"], "--run_dir", run)
    other = tiny.write_table(tmp_path / "other.csv", tiny.documents(91))
    assert "data has changed" in refusal("train", "--resume", run, "--data.path", other)
    with RunFolder(run).lock():
        assert "in use by a live run" in refusal("train", "--resume", run)
    assert {file: file.read_bytes() for file in before} == before
    same = tiny.write_table(tmp_path / "same.tsv", tiny.documents(), delimiter="\t")
    assert "already finished" in triptych("train", "--resume", run, "--data.path", same).err


def test_a_users_own_config_is_not_replaced(configs, tmp_path):
    shutil.copy(configs["documents"], tmp_path / "config.yaml")
    assert "is not a run's" in refusal("train", "-c", tmp_path / "config.yaml", "--run_dir", tmp_path)


def test_resuming_runs_no_stored_code_unless_allowed(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained("documents"), tmp_path / "run")
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    config = (run / "config.yaml").read_text(encoding="utf-8")
    for planted in ("[planted.Callback]", "{class_path: planted.Callback}", "'[planted.Callback, a/b]'"):
        (run / "config.yaml").write_text(
            config.partition("\n")[2].replace("callbacks: null", f"callbacks: {planted}"), encoding="utf-8"
        )
        assert "--trust_code" in refusal("train", "--resume", run)
        assert "--trust_code" in refusal("train", "--config", run / "config.yaml")
    triptych("evaluate", run, "--no_baseline")
    assert not (tmp_path / "ran").exists()

    (run / "config.yaml").write_text(config, encoding="utf-8")
    torch.save({**checkpoint(run), "object": RunFolder(run)}, run / "checkpoints/last.ckpt")
    assert "more than tensors and plain values" in refusal("train", "--resume", run)
