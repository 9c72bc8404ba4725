"""Which run in wandb a folder continues, and what its curves then hold. The client is a stand-in."""

import shutil
from unittest import mock

import pytest

from triptych.runs import loggers
from triptych.runs.wandb_connection import WandbConfig
from triptych.storage.run_folder import RunFolder


@pytest.fixture
def server(monkeypatch):
    """By id, the rows that each run has been sent."""
    histories = {}

    def init(**options):
        rows = histories.setdefault(options["id"], [])
        summary = {name: value for row in rows for name, value in row.items()}
        return mock.Mock(id=options["id"], resumed=bool(rows), summary=summary, log=rows.append)

    monkeypatch.setattr("wandb.init", init)
    monkeypatch.setattr("wandb.login", lambda **options: True)
    monkeypatch.setattr("wandb.setup", mock.Mock())
    monkeypatch.setattr("urllib.request.urlopen", mock.Mock())
    return histories


def attempt(path, losses, first_step=0, exit_code=0):
    """Logs the losses after `first_step`."""
    path.mkdir(exist_ok=True)
    logger = loggers.open_wandb(WandbConfig(), RunFolder(path), {}, first_step)
    for step, loss in enumerate(losses[first_step:], first_step + 1):
        logger.log_metrics({"train/loss": loss}, step)
    logger.finish(exit_code)


def curves(server):
    return [[row["train/loss"] for row in rows] for rows in server.values()]


@pytest.mark.parametrize("given_id", ["", "job"])
def test_a_copy_is_a_new_run_and_a_moved_folder_is_not(server, tmp_path, monkeypatch, given_id):
    monkeypatch.setenv("WANDB_RUN_ID", given_id)
    attempt(tmp_path / "a", [9, 8])
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    attempt(tmp_path / "copy", [9, 8, 5], 2)
    attempt(tmp_path / "copy", [9, 8, 5, 4], 3)
    attempt((tmp_path / "a").rename(tmp_path / "moved"), [9, 8, 7], 2)
    assert curves(server) == [[9, 8, 7], [5, 4]]


def test_steps_of_a_dead_attempt_are_not_sent_again(server, tmp_path):
    attempt(tmp_path, [9, 8, 7, 6], exit_code=1)
    attempt(tmp_path, [9, 8, 7, 6, 5], 2)
    assert curves(server) == [[9, 8, 7, 6, 5]]


def test_a_restart_under_a_given_id_sends_each_step_once(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "job")
    attempt(tmp_path, [9, 8], exit_code=1)
    attempt(tmp_path, [9, 8, 7])
    assert curves(server) == [[9, 8, 7]]
