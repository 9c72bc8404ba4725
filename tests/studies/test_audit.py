"""Runs that were not what their study planned. They train in this process, from the plan that a job would read."""

import json
import shutil

import pytest

from tests.support import tiny
from tests.support.commands import ROOT, results, triptych
from tests.support.studies import arms
from triptych.storage.config_files import write_run_config
from triptych.studies.audit import departures, device_notes
from triptych.studies.process import has_diverged, write_plan


def train(run):
    run.folder.path.mkdir(parents=True)
    write_run_config(plan := run.folder.path / ".planned.yaml", run.settings)
    triptych("train", "-c", plan, "--run_dir", run.folder.path, "--trust_code")


@pytest.fixture
def study(configs, tmp_path, monkeypatch):
    """Two runs, with something that happens after the first."""

    def run(between, *flags):
        def execute(self, runs, folder):
            train(runs[0])
            between()
            train(runs[1])
            return {}

        monkeypatch.setattr("triptych.studies.executors.LocalExecutor.run", execute)
        command = "ablate", "-c", configs["documents"], "--vary", "model.core.heads=1,2", "--seeds", 1, "--tune=1"
        outcome = triptych(*command, "--run_dir", tmp_path / "study", "--trainer.max_steps", 1, *flags, check=False)
        return outcome, *((tmp_path / "study" / f"report.{kind}").read_text("utf-8") for kind in ("md", "csv"))

    return run


def test_a_run_on_data_that_was_edited_after_planning_fails(study, tmp_path):
    rows = list(tiny.documents())
    path = tiny.write_table(tmp_path / "a.csv", rows)
    outcome, markdown, table = study(lambda: tiny.write_table(path, rows[:-9]), "--data.path", path)
    assert "heads=2, seed 0: After the study was planned, the data (in train" in outcome.error
    assert "| heads=1 | 1 |" in markdown
    assert "| heads=2 | 0 |  |  | no finished run" in markdown
    assert "device" not in outcome.err + table


def test_a_fallback_to_the_cpu_is_reported(study, monkeypatch):
    def break_gpu():
        for module in ("triptych.runs.trainer", "triptych._support.hardware"):
            monkeypatch.setattr(f"{module}.why_gpu_is_unusable", lambda: "The driver is old.")

    outcome, markdown, table = study(break_gpu, "--trainer.accelerator", "auto")
    assert (outcome.code, "warning: Some runs fell back" in outcome.err) == (0, True)
    assert "heads=2: seed 0 fell back" in outcome.out
    for text in (outcome.out, markdown, table):
        assert text.count("seed 0 fell back to the CPU. The driver is old.") == 1


def planned(configs, folder, *flags):
    (arm,) = arms(configs["documents"], folder, "model.core.heads=1", overrides=flags)
    return list(map(arm.trial, range(3)))


def test_a_divergence_is_recorded_until_the_next_attempt(configs, tmp_path):
    trial = planned(configs, tmp_path, "--model.optimizer.lr=1e30")[0]
    write_plan(folder := trial.folder.path, trial.settings)
    outcome = triptych("train", "-c", folder / ".planned.yaml", "--run_dir", folder, check=False)
    assert (outcome.code, has_diverged(folder)) == (2, True)
    write_plan(folder, trial.settings)
    assert not has_diverged(folder)


@pytest.mark.parametrize("other", [{"accelerator": "cuda"}, {"precision": "16-mixed"}])
def test_different_kinds_of_device_are_named_by_seed(configs, trained, tmp_path, other):
    trials, stored = planned(configs, tmp_path, "--trainer.precision=null"), results(trained("documents"))
    for trial in trials:
        trial.folder.path.mkdir(parents=True)
        facts = stored["training"] | {"accelerator": "cpu", "precision": "32-true"} | (other if trial.seed == 1 else {})
        trial.folder.results.write_text(json.dumps(stored | {"training": facts}))
    assert device_notes({"heads=1": trials[::2]}) == {}
    usual, odd = device_notes({"heads=1": trials})["heads=1"]
    assert usual.startswith("seeds 0, 2 trained on cpu in 32-true")
    assert odd.startswith("seed 1 trained on")
    assert all(value in odd for value in other.values())


def test_a_run_of_code_that_was_edited_after_planning_fails(configs, tmp_path):
    source = shutil.copy(ROOT / "examples" / "sink_attention.py", tmp_path / "mine.py")
    flags = f"--model.core.attention.source={source}:SinkAttention", "--trainer.max_steps=1"
    trial = planned(configs, tmp_path / "study", *flags)[1]
    source.write_text(source.read_text().replace("** -0.5", "** -1"))
    train(trial)
    assert "planned, the source of model.core.attention" in departures([trial])[trial.name]


@pytest.mark.slow
def test_a_run_from_before_an_edit_to_an_imported_file_is_left_out(configs, tmp_path, monkeypatch):
    base = shutil.copy(ROOT / "examples" / "sink_attention.py", tmp_path / "audited_base.py")
    (tmp_path / "mine.py").write_text("from audited_base import SinkAttention")
    monkeypatch.syspath_prepend(tmp_path)
    flags = f"--model.core.attention.source={tmp_path}/mine.py:SinkAttention", "--trainer.max_steps=1"
    train(trial := planned(configs, tmp_path / "study", *flags)[0])
    assert departures([trial]) == {}
    base.write_text(base.read_text().replace("** -0.5", "** -1"))
    assert "a file that the source of model.core.attention" in departures([trial])[trial.name]
