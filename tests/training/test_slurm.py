"""SLURM's variables are simulated, as sbatch, srun and salloc set them. The last tests use a real SLURM."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support import mishaps
from tests.support.commands import (
    HUNG,
    ROOT,
    finish,
    free_port,
    logged,
    refusal,
    results,
    start,
    train,
    triptych,
    wait_until,
)
from tests.support.slurm import ask, describe, queue, running_slurm, wait_for_requeue
from tests.support.wandb_server import WandbServer
from triptych import InputError
from triptych.runs.launchers import find_layout

JOB = {
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NAME": "triptych",
    "SLURM_NTASKS": "2",
    "SLURM_NNODES": "1",
    "SLURM_NODELIST": "127.0.0.1",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
SRUN = JOB | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
SHELLS = {
    "a job without srun": JOB,
    "salloc": JOB | {"SLURM_JOB_NAME": "interactive", "SLURM_STEP_ID": "4294967290"},
    "srun --pty": SRUN | {"SLURM_PTY_PORT": "40000"},
}


@pytest.fixture
def simulate(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", {**os.environ, **variables})


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_srun_starts_the_ranks(configs, tmp_path, nodes):
    shared = SRUN | {"MASTER_PORT": str(free_port()), "SLURM_NNODES": str(nodes), "SLURM_STEP_NUM_NODES": str(nodes)}
    place = "SLURM_LOCALID" if nodes == 1 else "SLURM_NODEID"
    tasks = [
        start("-c", configs["documents"], "--run_dir", tmp_path, env=shared | {"SLURM_PROCID": rank, place: rank})
        for rank in "01"
    ]
    assert ["test/accuracy" in finish(task).out for task in tasks] == [True, False]
    assert results(tmp_path)["training"]["devices"] == 2


@pytest.mark.parametrize("shell", SHELLS)
def test_without_srun_it_trains_here_and_says_so(configs, tmp_path, simulate, shell):
    simulate(SHELLS[shell])
    assert "put `srun` before it" in triptych("train", "-c", configs["documents"], "--run_dir", tmp_path).err
    assert results(tmp_path)["training"]["devices"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_without_srun_it_starts_its_own_processes(configs, tmp_path, shell):
    finish(start("-c", configs["documents"], "--run_dir", tmp_path, "--trainer.devices", 2, env=SHELLS[shell]))
    assert results(tmp_path)["training"]["devices"] == 2


def test_settings_that_would_hang_are_refused_with_the_fix(configs, simulate):
    simulate(JOB)
    assert "under srun or torchrun" in refusal("train", "-c", configs["documents"], "--trainer.num_nodes", 2)
    simulate(SRUN)
    assert "--trainer.devices auto" in refusal("train", "-c", configs["documents"], "--trainer.devices", 4)


@pytest.mark.parametrize("devices", ["auto", 1, 2])
def test_a_task_that_sees_only_its_own_gpu_uses_it(simulate, monkeypatch, devices):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    simulate(SRUN | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_GPUS_PER_TASK": "1"})
    environment, *counts = find_layout(devices, 1)
    assert (environment.local_rank(), environment.global_rank(), environment.world_size(), counts) == (0, 1, 2, [1, 2])


def test_tasks_that_would_share_a_gpu_are_told_what_to_ask_for(simulate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    simulate(SRUN | {"SLURM_GPUS_ON_NODE": "1"})
    with pytest.raises(InputError, match="ask SLURM for --gpus-per-node=2"):
        find_layout("auto", 1)
    assert find_layout("auto", 1, "cpu").devices == 2


@pytest.fixture(scope="module")
def slurm():
    with running_slurm():
        yield


@pytest.mark.slow
def test_the_sbatch_example_outlives_its_limit_and_a_preemption(slurm, configs, tmp_path, monkeypatch):
    """The first signal is SLURM's own warning. The server is slow to close a run, which rank 0 must live to see."""
    run, log = tmp_path / "run", tmp_path / "job.log"
    (tmp_path / "triptych").write_text(f'#!/bin/sh\ncd "{ROOT}" && exec "{sys.executable}" -m src "$@"\n')
    (tmp_path / "triptych").chmod(0o755)
    flags = "-c", configs["documents"], *mishaps.FLAGS
    size = "--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=2", "--cpus-per-task=2"
    with WandbServer() as server, monkeypatch.context() as patch:
        variables = server.environment | mishaps.at("4,11", "wait_for_stop")
        for name, value in (
            variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": free_port()}
        ).items():
            patch.setenv(name, str(value))
        server.delays["complete"] = 10
        script = ROOT / "examples" / "train.sbatch", *flags, "--run_dir", run, "--wandb.mode", "auto"
        job = ask("sbatch", "--parsable", f"--output={log}", *size, *script)

        def reach_next_stop():
            wait_until(lambda: mishaps.is_waiting(run) or not queue())
            assert queue(), log.read_text()
            (run / "waiting").unlink()

        reach_next_stop()
        assert "CPUs=4 " in ask("scontrol", "show", "step", job)
        ask("scontrol", "update", f"JobId={job}", "TimeLimit=5")
        wait_for_requeue(job)
        reach_next_stop()
        ask("scontrol", "requeue", job)
        wait_for_requeue(job, restarts=2)
        wait_until(lambda: not queue())
    assert describe(job)["JobState"] == "COMPLETED", log.read_text()
    assert [f"Stopped after step {step}." in log.read_text() for step in (4, 11)] == [True, True]
    (tracked,) = server.runs.values()
    # If SIGTERM ends wandb's own process first, that reports a failure, which the next entry corrects.
    assert [tracked.exits[0], *tracked.exits[-2:]] == [(138, True), (143, True), (0, False)]
    assert tracked.column("train/loss") == [row["train/loss"] for row in logged(run)]
    assert json.loads(tracked.fields["config"])["model"]["value"]["core"]["width"] == 32
    train(*flags, "--run_dir", tmp_path / "whole", "--trainer.devices", 2)
    mishaps.assert_same_run(run, tmp_path / "whole")


@pytest.mark.slow
def test_tasks_with_a_gpu_each_form_one_run(slurm, configs, tmp_path):
    """torch is made to count the GPUs that SLURM shows each task. They do not exist, so the ranks train on the CPU."""
    program = (
        "import os, torch; from triptych.cli import main; torch.cuda.is_available = lambda: False; "
        "torch.cuda.device_count = lambda: len(os.environ['CUDA_VISIBLE_DEVICES'].split(',')); main()"
    )
    command = ["srun", "--ntasks=2", "--gpus-per-task=1", sys.executable, "-c", program, "train"]
    command += ["-c", configs["documents"], "--run_dir", tmp_path, "--trainer.accelerator", "auto"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "MASTER_PORT": str(free_port())}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HUNG)
    assert (ended.returncode, ended.stderr.count("Each task sees only its own GPU")) == (0, 1), ended.stderr
    assert results(tmp_path)["training"]["devices"] == 2
