"""What a command need not import, and that what it takes from the cache is never out of date."""

import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.commands import ROOT, refusal, triptych
from triptych._support.places import cache_root
from triptych.registry import TASKS, find_task
from triptych.runs.keys import OFTEN_MISPLACED, dotted_keys
from triptych.runs.parser import build_parser

HEAVY = {"lightning", "torchmetrics", "torchvision", "datasets", "pyarrow", "wandb", "jsonargparse", "torch._dynamo"}
SINGLE_TASKS = [task for task in TASKS if task != "joint"]


def in_own_process(*arguments):
    """The outcome, and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "src", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", input="rain\n", check=False)
    return done, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if "import time" in line}


@pytest.mark.parametrize(
    ("command", "flags", "text", "hint"),
    [
        ("train", ["--model.core.hedas", 3], "{}", "model.core.heads"),
        ("data", [], "data: {max_lenght: 9}", "data.max_length"),
    ],
)
def test_a_mistyped_key_is_refused_without_lightning(configs, tmp_path, monkeypatch, command, flags, text, hint):
    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path / "empty"))
    (tmp_path / "extra.yaml").write_text(text)
    done, modules = in_own_process(command, "-c", configs["documents"], "-c", tmp_path / "extra.yaml", *flags)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].endswith(f"is not a setting of the documents task. Did you mean {hint}?")
    assert "triptych.cli.configs" in modules
    assert not modules & HEAVY


def test_no_tasks_settings_import_anything_heavy():
    script = f"""
import sys
from triptych.registry import find_task
for spec in map(find_task, {list(TASKS)}):
    spec.config_type, spec.options_type
print(*sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "src", capture_output=True, text=True, check=True)
    assert not set(done.stdout.split()) & HEAVY


@pytest.mark.parametrize("task", TASKS)
def test_the_early_check_knows_the_keys_that_the_parser_does(task):
    spec = find_task(task)
    known = set(build_parser(spec).get_defaults().keys())
    early = {*dotted_keys(spec.config_type, "model."), *dotted_keys(spec.options_type, "data.")}
    assert early == {key for key in known if key.startswith(("model.", "data."))}
    assert set(OFTEN_MISPLACED) <= known


def test_a_key_in_the_wrong_section_is_pointed_to_its_own(configs):
    assert "Did you mean trainer.max_epochs?" in refusal("train", "-c", configs["images"], "--model.epochs", 3)


@pytest.mark.parametrize("task", SINGLE_TASKS)
def test_a_spec_names_the_classes_that_its_parts_use(task):
    spec = find_task(task)
    assert spec.config_type is spec.module_type.config_type
    assert spec.options_type is spec.data_type.options_type
    assert spec.network_type is spec.predictor_type.network_type
    assert spec.network_config_type is spec.predictor_type.config_type
    assert spec.description_type is spec.predictor_type.description_type


@pytest.mark.slow
def test_predicting_does_not_import_torchs_compiler(trained):
    done, modules = in_own_process("predict", trained("documents"))
    assert done.stdout.startswith("weather")
    assert "torch" in modules
    assert not modules & {"torch._dynamo", "sympy", "lightning"}


@pytest.mark.slow
def test_the_summary_follows_every_change(configs, tmp_path):
    rows, folder, extra = tiny.documents(), tmp_path / "data", tmp_path / "extra.yaml"
    tiny.write_table(folder / "train.csv", rows[:60])
    extra.write_text("data: {}")

    def show():
        return triptych("data", "-c", configs["documents"], "-c", extra, "--data.path", folder, "--json")

    def sizes():
        found = show().objects
        assert show().objects == found
        return found[0]["splits"]

    assert sum(sizes().values()) == 60
    tiny.write_table(folder / "train.csv", rows[:75])
    assert sum(sizes().values()) == 75
    tiny.write_table(folder / "test.csv", rows[75:])
    assert sizes()["test"] == 15
    extra.write_text("data: {max_test: 9}")
    assert sizes()["test"] == 9
    max((cache_root() / "prepared").glob("*/summary.json"), key=lambda file: file.stat().st_mtime_ns).write_text("{")
    assert "is damaged, so it is made again" in show().err


def test_the_summary_follows_a_link(configs, tmp_path):
    link, command = tmp_path / "project" / "data", ("data", "-c", configs["documents"], "--json", "--data.path")
    link.parent.mkdir()
    for count in (60, 75):
        link.symlink_to(tiny.write_table(tmp_path / "store" / str(count) / "train.csv", tiny.documents(count)).parent)
        (tmp_path / "store" / "75").mkdir(exist_ok=True)
        for _ in range(2):
            assert sum(triptych(*command, link).objects[0]["splits"].values()) == count
        link.unlink()
    assert "does not exist" in refusal(*command, link)


def test_a_warning_of_an_unused_setting_is_given_every_time(configs, tmp_path):
    (tmp_path / "extra.yaml").write_text("model: {optimizer: {decay: 0.5}}")
    for _ in range(2):
        assert "has no effect" in triptych("data", "-c", configs["documents"], "-c", tmp_path / "extra.yaml").err
