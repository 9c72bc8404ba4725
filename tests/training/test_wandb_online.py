"""The real client, against a stand-in for its server. The client reads its settings once, so each run is a process."""

import csv
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support import mishaps
from tests.support.commands import HUNG, ROOT, logged, results, train
from tests.support.wandb_server import WandbServer

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    with WandbServer() as server:
        yield server


@pytest.fixture
def track(configs, tmp_path, server):
    def run(*flags, env=None, check=True):
        command = "-c", configs["documents"], "--run_dir", tmp_path / "run", "--wandb.mode", "auto", *flags
        return train(*command, env=server.environment | (env or {}), check=check)

    return run


def sync(server, *arguments):
    command = [sys.executable, "-m", "wandb", "sync", *arguments]
    subprocess.run(command, env=os.environ | server.environment, stdin=subprocess.DEVNULL, check=True, timeout=HUNG)


def curve(run, name):
    return [(row["trainer/global_step"], row[name]) for row in run.history if name in row]


def curve_in_csv(folder, name):
    return [(row["step"], row[name]) for row in logged(folder) if name in row]


def test_a_slow_server_gets_the_whole_run_from_a_home_that_cannot_be_written(track, server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Not even root can make a folder under a file.
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    labels = {"WANDB_NAME": "mine", "WANDB_RUN_GROUP": "ours", "WANDB_TAGS": "a,b", "WANDB_PROJECT": "work"}
    server.delays = {"GET": 11, "UpsertBucket": 11}
    outcome = track("--wandb.log_model", "true", env=labels | {"HOME": str(tmp_path / "file" / "home")})
    assert "wandb is online" in outcome.err
    assert "It uploads samples" in outcome.err
    assert "warning: wandb" not in outcome.err
    (run,) = server.runs.values()
    sent = [run.fields[key] for key in ("displayName", "groupName", "tags", "project")]
    assert sent == ["mine", "ours", ["a", "b"], "work"]
    assert json.loads(run.fields["config"])["model"]["value"]["core"]["width"] == 32
    assert curve(run, "train/loss") == curve_in_csv(tmp_path / "run", "train/loss")
    assert run.summary["test/accuracy"] == results(tmp_path / "run")["metrics"]["test/accuracy"]
    assert {"input", "expected", "predicted"} <= run.table("test/samples")[0].keys()
    assert "model" in server.artifact_types
    assert run.exits == [(0, False)]


def test_a_stopped_run_is_preempted_and_resumes_with_its_edits_and_each_step_once(track, server, tmp_path):
    """The second attempt fails after step 11, so the third repeats those from 8."""
    flags = *mishaps.FLAGS, "--wandb.samples", "false"
    labels = {"WANDB_NAME": "mine", "WANDB_TAGS": "a"}
    stopped = track(*flags, env=labels | mishaps.at(4, "sigterm"), check=False)
    assert (stopped.code, "It uploads samples" in stopped.err) == (143, False)
    (run,) = server.runs.values()
    run.fields |= {"displayName": "renamed on the site", "tags": ["edited"]}
    track(*flags, env=labels | mishaps.at(11, "fault"), check=False)
    assert curve(run, "train/loss")[-1][0] > 7
    assert "Resuming" in track(*flags, env=labels).err
    assert len(server.runs) == 1
    assert run.exits == [(143, True), (1, False), (0, False)]
    assert (run.fields["displayName"], run.fields["tags"]) == ("renamed on the site", ["edited"])
    for name in ("train/loss", "validation/loss", "test/accuracy"):
        assert curve(run, name) == curve_in_csv(tmp_path / "run", name) != []
    track(*flags, "--trainer.max_epochs", 4, "--wandb.name", "asked for")
    assert run.fields["displayName"] == "asked for"


def test_the_last_step_reaches_the_server_though_wandbs_process_ended_first(track, server, tmp_path):
    flags = *mishaps.FLAGS, "--wandb.samples", "false"
    assert "wandb has failed" in track(*flags, env=mishaps.at(4, "sigterm_after_wandb"), check=False).err
    (run,) = server.runs.values()
    assert curve(run, "train/loss") == curve_in_csv(tmp_path / "run", "train/loss") != []
    assert run.exits[-1] == (143, True)


def test_an_abandoned_upload_is_reported_with_the_command_that_completes_it(track, server, tmp_path):
    server.delays["complete"] = HUNG
    outcome = track(env={"WANDB_FINISH_TIMEOUT": "2"})
    (folder,) = (tmp_path / "run" / "wandb").glob("run-*")
    assert "gave up its upload after 2 seconds" in outcome.err
    assert f"wandb sync --no-skip-online {folder}" in outcome.err
    (run,) = server.runs.values()
    assert not run.exits
    sync(server, "--no-skip-online", folder)
    assert run.exits == [(0, False)]
    assert curve(run, "train/loss") == curve_in_csv(tmp_path / "run", "train/loss")


@pytest.mark.parametrize("fault", ["closed", "silent", "refusing"])
def test_a_server_that_does_not_take_the_run_means_offline(track, server, tmp_path, fault):
    server.refuses_login = fault == "refusing"
    server.delays = {"RunResumeStatus": HUNG} if fault == "silent" else {}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}" if fault == "closed" else server.address
        outcome = track(env={"WANDB_BASE_URL": address, "WANDB_INIT_TIMEOUT": "2"})
    assert ("cannot be reached" if fault == "closed" else "did not accept the run") in outcome.err
    assert not server.runs
    server.refuses_login = False
    sync(server, *(tmp_path / "run" / "wandb").glob("offline-run-*"))
    (run,) = server.runs.values()
    assert curve(run, "train/loss") == curve_in_csv(tmp_path / "run", "train/loss")


def test_a_study_logs_its_report_to_its_group(configs, server, tmp_path, monkeypatch):
    for name, value in (server.environment | {"WANDB_RUN_GROUP": "ours"}).items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "src", "ablate", "-c", configs["documents"], "--vary", "model.core.heads=1,2"]
    command += ["--tune=1"]
    command += ["--seeds", "1", "--run_dir", tmp_path / "study", "--wandb.mode", "auto"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=HUNG)
    subprocess.run([*command, "--split", "test"], cwd=ROOT, check=True, timeout=HUNG)
    runs = {run.fields["displayName"]: run for run in server.runs.values()}
    assert sorted(runs) == ["documents heads=1 seed 0", "documents heads=2 seed 0", "study report"]
    assert [run.fields["groupName"] for run in server.runs.values()] == ["ours"] * 3
    for name in ("report", "test-report"):
        with (tmp_path / "study" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            saved = [(row["variant"], float(row["mean"]), row["verdict"]) for row in csv.DictReader(file)]
        assert [(row["variant"], row["mean"], row["verdict"]) for row in runs["study report"].table(name)] == saved
