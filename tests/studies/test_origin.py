import hashlib
import json
import shlex
import shutil

import pytest

import triptych
from tests.support.commands import ROOT
from tests.support.commands import triptych as command
from triptych.studies.origin import Command, without_folders


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("source=/home/a b/v.1/mine.py:Mine, heads=2", "source=mine.py:Mine, heads=2"),
        ("['/a/x.py:X', '/b/y.py:Y']", "['x.py:X', 'y.py:Y']"),
        (r"C:\code\mine.py:Mine", "mine.py:Mine"),
        ("--data.path /data/a --model.loss.source /a/x.py:X", "--data.path /data/a --model.loss.source x.py:X"),
        ("examples/mine.py:Mine", "examples/mine.py:Mine"),
    ],
)
def test_only_the_absolute_folder_of_a_class_is_dropped(text, short):
    assert without_folders(text) == short


def test_a_command_names_files_from_the_working_directory_or_from_home(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(tmp_path))
    given = Command(name="bench", arguments=[f"{work}/a.py:A", f"{tmp_path}/b c.py:B"], options={"baseline": "-x"})
    assert str(given) == "triptych bench a.py:A ~/'b c.py:B' --baseline=-x"


@pytest.mark.slow
def test_the_command_of_a_call_from_python_continues_the_same_study(configs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copy(ROOT / "examples" / "sink_attention.py", tmp_path / "mine.py")
    variants = {"plain": {}, "sink": {"name": "It's mine", "model.core.attention.source": f"{source}:SinkAttention"}}
    short, study = {"trainer.max_steps": 2, "wandb.mode": "disabled"}, tmp_path / "my study"
    rows = triptych.ablate(configs["documents"], None, short, study, variants=variants, seeds=1, tune=False, jobs=1)
    stored, page = json.loads((study / "report.json").read_bytes()), (study / "report.md").read_text("utf-8")
    assert f"SinkAttention in mine.py, SHA-256 {hashlib.sha256(source.read_bytes()).hexdigest()}" in page
    assert str(tmp_path) not in page
    runs = {path: path.stat().st_mtime_ns for path in study.rglob("results.json")}
    (again,) = command(*shlex.split(stored["command"])[1:], "--json").objects
    assert [(row["name"], row["mean"]) for row in again["comparisons"]] == [(row["name"], row["mean"]) for row in rows]
    assert {path: path.stat().st_mtime_ns for path in study.rglob("results.json")} == runs
    assert (again["command"], len(runs)) == (stored["command"], 2)
