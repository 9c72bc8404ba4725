import json
import shutil

import pytest

from tests.support.commands import logged, results, triptych
from tests.support.stored import STORED, predictions, resume
from triptych.registry import TASKS
from triptych.storage.run_folder import FORMAT

RUNS = sorted(config.parent for config in STORED.glob("format-*/*/config.yaml"))


@pytest.fixture(params=RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def stored(request, tmp_path, monkeypatch):
    """A copy of a run, and what the version that wrote it made of it."""
    folder = shutil.copytree(request.param.parent, tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder / request.param.name, json.loads((folder / "expected.json").read_bytes())[request.param.name]


def test_every_task_has_a_run_in_todays_format():
    assert {run.name for run in RUNS if run.parent.name == f"format-{FORMAT}"} == set(TASKS)


def test_a_stored_run_loads_and_predicts_what_it_did(stored):
    run, expected = stored
    assert expected["predictions"]
    assert predictions(run) == [pytest.approx(prediction, abs=1e-4) for prediction in expected["predictions"]]


def test_a_stored_run_resumes_with_the_losses_that_it_would_have_had(stored):
    run, expected = stored
    earlier = logged(run)
    assert "already finished" in triptych("train", "--resume", run).err
    assert resume(run) == pytest.approx(expected["resumed_losses"], abs=2e-3)
    assert results(run)["training"]["steps"] == expected["steps"] + len(expected["resumed_losses"]) > expected["steps"]
    assert next(row for row in logged(run) if "train/loss" in row) == earlier[0]
