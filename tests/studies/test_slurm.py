"""Studies as job arrays on a real SLURM."""

import csv
import json
import signal
import subprocess
import sys

import pytest

import triptych as api
from tests.support import mishaps
from tests.support.commands import ROOT, finish, refusal, results, triptych, wait_until
from tests.support.slurm import ask, describe, queue, running_slurm, wait_for_requeue
from tests.support.studies import arms


@pytest.fixture(scope="module")
def slurm():
    with running_slurm():
        yield


def study(configs, folder, *flags, vary="model.core.heads=1,2"):
    return ["ablate", "-c", configs["documents"], "--vary", vary, "--seeds", 1, "--tune=1", "--run_dir", folder, *flags]


def launch(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([sys.executable, "-m", "src", *map(str, command)], cwd=ROOT, **pipes)


def job_of(run):
    return json.loads((run / ".slurm-job.json").read_bytes())["job"]


def seeds_in_report(folder):
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        return [int(row["seeds"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slurm", "time=5"], "add --executor slurm"),
        (["--executor", "slurm", "--slurm", "ntasks_per_node=2"], "cannot set ntasks-per-node"),
        (["--executor", "slurm", "--slurm", "signal=TERM@5"], "must be USR2@SECONDS"),
        (["--executor", "slurm", "--slurm", "p gpu"], "takes a long option of sbatch"),
        (["--executor", "slurm", "--slurm", "tasks-per-node=2"], "cannot set tasks-per-node"),
        (["--executor", "slurm", "--slurm", "test-only"], "no job that it can follow"),
        (["--executor", "slurm", "--slurm", "parsable"], "no job that it can follow"),
        (["--executor", "slurm", "--slurm", "pars"], "may be 'parsable'"),
        (["--executor", "slurm", "--slurm", "requeue", "--slurm", "no-requeue"], "not both"),
        (["--executor", "slurm"], "needs sbatch"),
    ],
)
def test_what_cannot_be_submitted_is_refused_before_planning(configs, tmp_path, monkeypatch, flags, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert message in refusal(*study(configs, tmp_path / "study", *flags))
    assert not (tmp_path / "study").exists()


def test_a_login_node_plans_runs_for_gpus_that_it_lacks(configs, tmp_path):
    flags = ["--trainer.accelerator=cuda", "--trainer.devices=64"]
    (arm,) = arms(configs["documents"], tmp_path, "model.core.heads=1", overrides=flags, trains_here=False)
    trial = arm.trial(0)
    assert (trial.settings["trainer"]["accelerator"], trial.settings["trainer"]["devices"]) == ("cuda", "64")


@pytest.mark.slow
def test_the_same_command_waits_for_its_jobs_collects_them_and_retries(slurm, configs, tmp_path):
    """The cluster's arrays hold two jobs, so three runs need two arrays."""
    command = study(configs, tmp_path, "--executor", "slurm", "--jobs", 1, vary="model.core.heads=1,2,4")
    assert "nowhere" in refusal(*command, "--slurm", "partition=nowhere")
    runs = [tmp_path / "documents" / f"heads={heads}" / "seed-0" for heads in (1, 2, 4)]
    options = ("hold", "partition=other", "cpus-per-task=2", "time=30")
    first = launch(*command, *(f"--slurm={option}" for option in options))
    wait_until(lambda: first.poll() is not None or (runs[2] / ".slurm-job.json").exists())
    first.send_signal(signal.SIGINT)
    stopped = finish(first, check=False)
    jobs = list(map(job_of, runs))
    assert (stopped.code, "The jobs go on" in stopped.err, sorted(queue())) == (130, True, sorted(jobs))
    asked = {"Partition": "other", "CPUs/Task": "2", "TimeLimit": "00:30:00", "ArrayTaskThrottle": "1"}
    assert asked.items() <= describe(jobs[0]).items()
    assert describe(jobs[2])["Dependency"].startswith(f"afterany:{jobs[0].partition('_')[0]}")
    assert "in the queue with other settings" in refusal(*command, "--model.optimizer.lr", 0.5)

    (runs[1] / ".lock").write_text("A file of the user's where the run's lock must go.")
    second = launch(*command)
    assert "0 to submit, 3 already in the queue" in next(line for line in second.stderr if "runs in" in line)
    ask("scancel", jobs[2])
    ask("scontrol", "release", ",".join(jobs[:2]))
    collected = finish(second, check=False)
    assert (collected.code, seeds_in_report(tmp_path)) == (1, [1, 0, 0])
    assert ".lock is not a run's" in collected.err
    assert f"SLURM cancelled or killed job {jobs[2]}" in collected.err

    (runs[1] / ".lock").unlink()
    arguments = configs["documents"], {"model.core.heads": [1, 2, 4]}, {}, tmp_path
    rows = api.ablate(*arguments, seeds=1, tune=False, executor="slurm", slurm={"partition": "other"})
    assert [job_of(run) == job for run, job in zip(runs, jobs, strict=True)] == [True, False, False]
    assert [row["mean"] for row in rows] == [results(run)["metrics"]["validation/macro_f1"] for run in runs]


@pytest.mark.slow
def test_a_job_near_its_limit_saves_is_requeued_and_ends_as_a_local_run_does(slurm, configs, tmp_path, monkeypatch):
    """The signal is SLURM's own, and comes at its first look at a job that is within ten minutes of its limit."""
    requeued, whole = (tmp_path / name / "documents" / "heads=2" / "seed-0" for name in ("slurm", "local"))
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", mishaps.at(4, "wait_for_stop")["MISHAP"])
        flags = (*mishaps.FLAGS, "--executor", "slurm", "--slurm", "signal=USR2@600")
        process = launch(*study(configs, tmp_path / "slurm", *flags, vary="model.core.heads=2"))
    wait_until(lambda: process.poll() is not None or mishaps.is_waiting(requeued))
    ask("scontrol", "update", f"JobId={job_of(requeued)}", "TimeLimit=10")
    wait_for_requeue(job_of(requeued))
    finish(process)
    triptych(*study(configs, tmp_path / "local", *mishaps.FLAGS, vary="model.core.heads=2"))
    assert "Stopped after step 4" in (requeued / "train.log").read_text(encoding="utf-8")
    mishaps.assert_same_run(requeued, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--trainer.enable_checkpointing=false", "raise --slurm time"), ("--slurm=no-requeue", "repeat the command")],
)
def test_a_job_is_requeued_only_if_it_has_saved_and_may_be(slurm, configs, tmp_path, monkeypatch, flag, advice):
    run = tmp_path / "documents" / "heads=2" / "seed-0"
    monkeypatch.setenv("MISHAP", mishaps.at(4, "wait_for_stop")["MISHAP"])
    flags = (*mishaps.FLAGS, "--executor", "slurm", flag)
    process = launch(*study(configs, tmp_path, *flags, vary="model.core.heads=2"))
    wait_until(lambda: process.poll() is not None or mishaps.is_waiting(run))
    ask("scancel", "--signal=USR2", job_of(run))
    assert advice in finish(process, check=False).error
