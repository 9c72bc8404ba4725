"""The commands as functions, called again and again in one process."""

import csv
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import warnings

import pytest
import torch

import triptych
from tests.support import commands, tiny
from tests.support.commands import ROOT, results
from triptych.registry import TASKS

SHORT = {"trainer.max_epochs": 1}
SCRIPT = """
import sys, torch, triptych
from triptych.core import attend

SHARPNESS = 0.5

class Sharp(torch.nn.Module):
    def __init__(self, core):
        super().__init__()
    def forward(self, query, key, value, visibility):
        return attend(query, key, value, visibility, scale=SHARPNESS)

for run, SHARPNESS in (("a", 0.5), ("b", 2.0)):
    triptych.train(sys.argv[1], {"trainer.max_epochs": 1, "model.core.attention": Sharp}, run)
"""


def test_train_gives_what_the_command_writes_and_repeats_itself(configs, tmp_path):
    state = lambda: (signal.getsignal(signal.SIGINT), list(warnings.filters), torch.get_default_dtype())  # noqa: E731
    commands.triptych("train", "-c", configs["documents"], "--run_dir", tmp_path / "cli", "--trainer.max_epochs", 1)
    before = state()
    first = triptych.train(configs["documents"], SHORT, run_dir=tmp_path / "first")
    triptych.train(configs["images"], {"trainer": {"max_epochs": 1, "precision": "bf16-true"}}, tmp_path / "other")
    second = triptych.train([configs["documents"], SHORT], run_dir=tmp_path / "second")
    assert first == results(tmp_path / "first") == triptych.train(configs["documents"], SHORT, tmp_path / "first")
    assert first["metrics"] == second["metrics"] == results(tmp_path / "cli")["metrics"]
    assert state() == before


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model.core.heads": 5}, "must divide"),
        ({"model.core.head": 2}, "Did you mean"),
        ({"data.path": "absent.csv"}, "does not exist"),
        ({"model.loss": torch.nn.CrossEntropyLoss()}, "plain values and classes"),
        ({"model.optimizer.lr": 1e30}, "diverged"),
    ],
)
def test_bad_input_raises_and_leaves_the_folder_free(configs, tmp_path, overrides, cause):
    with pytest.raises(triptych.InputError, match=cause):
        triptych.train(configs["documents"], SHORT | overrides, tmp_path)
    assert triptych.train(configs["documents"], SHORT, tmp_path)["metrics"]


def test_evaluate_gives_what_the_command_prints(trained):
    run = trained("language_model")
    (printed,) = commands.triptych("evaluate", run, "--json", "--data.max_length", 8, "--stride", 4).objects
    assert triptych.evaluate(run, {"data.max_length": 8}, stride=4) == printed
    with pytest.raises(triptych.InputError, match="does not apply"):
        triptych.evaluate(run, beam_size=2)


@pytest.mark.slow
def test_ablate_takes_classes_and_gives_the_rows_of_its_report(configs, tmp_path):
    arguments = configs["documents"], {"model.optimizer": [None, torch.optim.SGD]}, SHORT, tmp_path
    rows = triptych.ablate(*arguments, seeds=1, tune=False, metric="loss")
    with (tmp_path / "report.csv").open() as file:
        assert [float(row["mean"]) for row in csv.DictReader(file)] == [row["mean"] for row in rows]
    assert rows[0]["mean"] < rows[1]["mean"]
    assert triptych.ablate(*arguments, seeds=1, tune=False, metric="loss") == rows


@pytest.mark.slow
def test_a_class_from_a_script_is_copied_into_the_run_with_what_it_refers_to(configs, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    subprocess.run([sys.executable, "script.py", configs["documents"]], cwd=tmp_path, env=environment, check=True)
    (tmp_path / "script.py").unlink()
    assert results(tmp_path / "a")["metrics"] != results(tmp_path / "b")["metrics"]
    for run in (tmp_path / "a", tmp_path / "b"):
        scored = triptych.evaluate(run, trust_code=True, no_baseline=True)["metrics"]["test/loss"]
        assert scored == pytest.approx(results(run)["metrics"]["test/loss"])


@pytest.mark.slow
@pytest.mark.parametrize("removed", TASKS)
def test_without_one_tasks_folder_and_line_the_others_still_work(configs, tmp_path, removed):
    package = shutil.copytree(ROOT / "src" / "triptych", tmp_path / "src" / "triptych")
    shutil.rmtree(package / "tasks" / removed)
    lines = (package / "registry.py").read_text().splitlines(keepends=True)
    (package / "registry.py").write_text("".join(line for line in lines if f"tasks.{removed}." not in line))
    program = [
        "import triptych",
        f"assert triptych.__file__.startswith({str(package)!r})",
        "from triptych.cli import main",
    ]
    for task in [task for task in tiny.TASKS if task != removed]:
        program += [f"main(['train', '-c', {str(configs[task])!r}, '--run_dir={task}', '--trainer.max_steps=1'])"]
        program += [f"main(['evaluate', '{task}'])", f"main(['export', '{task}', '{task}-model'])"]
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=tmp_path, env=environment, check=True)
    assert len(list(tmp_path.glob("*-model/model.safetensors"))) == len(set(tiny.TASKS) - {removed})


@pytest.mark.slow
def test_a_study_runs_in_a_pools_worker(configs, tmp_path):
    arguments = configs["documents"], {"model.core.norm": ["layer", "rms"]}, {"trainer.max_steps": 1}, tmp_path / "a"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        rows = pool.apply(triptych.ablate, arguments, {"seeds": 1, "jobs": 1, "tune": False})
    assert len(rows) == len(list(tmp_path.rglob("results.json"))) == 2
