"""What a command need not import, and that what it remembers is never out of date."""

import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.commands import ROOT, refusal, triptych
from triptych._support.places import cache_root
from triptych.cli import memo


def in_own_process(*arguments):
    """The outcome, and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "src", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", input="rain\n", check=False)
    return done, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if "import time" in line}


def test_a_mistyped_key_is_refused_alike_without_torch(configs):
    command = "train", "--config", configs["documents"], "--model.core.hedas", 3
    message = refusal(*command)
    done, modules = in_own_process(*command)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (2, message)
    assert "triptych.cli.configs" in modules
    assert "torch" not in modules


def test_prepared_data_is_shown_alike_without_torch(configs, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = "data", "--config", configs["images"], "--json"
    first = triptych(*command)
    done, modules = in_own_process(*command)
    assert done.stdout == first.out
    assert "torch" not in modules


@pytest.mark.slow
def test_predicting_does_not_import_torchs_compiler(trained):
    done, modules = in_own_process("predict", trained("documents"))
    assert done.stdout.startswith("weather")
    assert "torch" in modules
    assert not modules & {"torch._dynamo", "sympy", "lightning"}


def test_a_remembered_summary_follows_every_change(configs, tmp_path):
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


def test_a_remembered_summary_follows_a_link(configs, tmp_path):
    link, command = tmp_path / "project" / "data", ("data", "-c", configs["documents"], "--json", "--data.path")
    link.parent.mkdir()
    for count in (60, 75):
        link.symlink_to(tiny.write_table(tmp_path / "store" / str(count) / "train.csv", tiny.documents(count)).parent)
        (tmp_path / "store" / "75").mkdir(exist_ok=True)
        for _ in range(2):
            assert sum(triptych(*command, link).objects[0]["splits"].values()) == count
        link.unlink()
    assert "does not exist" in refusal(*command, link)


def test_data_with_too_many_files_to_watch_is_not_remembered(configs, monkeypatch):
    monkeypatch.setattr("triptych.cli.data._MOST_WATCHED", 20)
    monkeypatch.setattr("triptych.cli.data.remember", lambda *_: pytest.fail("It would miss a change."))
    assert triptych("data", "-c", configs["images"], "--json", "--data.batch_size=6").objects[0]["splits"]["train"]


def test_a_warning_of_an_unused_setting_is_given_every_time(configs, tmp_path):
    (tmp_path / "extra.yaml").write_text("model: {optimizer: {decay: 0.5}}")
    for _ in range(2):
        assert "has no effect" in triptych("data", "-c", configs["documents"], "-c", tmp_path / "extra.yaml").err


@pytest.mark.parametrize("change", ["code", "file"])
def test_nothing_is_recalled_once_the_code_has_changed_or_the_answer_is_damaged(tmp_path, monkeypatch, change):
    (source := tmp_path / "__init__.py").write_text("width = 1")
    monkeypatch.setattr("triptych.__file__", str(source))
    memo.remember("question", 42, memo.Watched.now())
    assert memo.recall("question") == 42
    (source if change == "code" else memo._file("question")).write_text("depth = 10")
    assert memo.recall("question") is None
