"""Prepared data is never served after an edit to code that its reader imports."""

import importlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.commands import HUNG, ROOT
from triptych import InputError
from triptych._support.plugins import Plugin
from triptych.data import code_version

READER = "class Reader:\n    def read(self):\n        {}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files, and gives the version of the class in reader.py as a process that starts afterwards finds it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for folder in ("path", "site-packages"):
        monkeypatch.syspath_prepend(tmp_path / folder)

    def version(files, *, is_new_process=True):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        monkeypatch.setattr(code_version, "STARTED", float("inf") if is_new_process else 0)
        return code_version.version_of([Plugin(source=f"{tmp_path}/reader.py:Reader").find()])

    yield version
    sys.modules.pop("rules", None)


@pytest.mark.parametrize(
    ("statement", "edited", "others"),
    [
        ("import rules", "path/rules.py", {}),
        ("importlib.import_module('rules')", "path/rules.py", {}),
        ("import rules", "rules.py", {}),
        ("from rules import clean", "path/deeper.py", {"path/rules.py": "def clean():\n    import deeper"}),
        (
            "import kit",
            "path/kit/b.py",
            {"path/kit/__init__.py": "from .a import x", "path/kit/a.py": "from . import b"},
        ),
        ("from space.inner import rules", "path/space/inner/rules.py", {}),
        ("import kit", "site-packages/kit/deep/b.py", {"site-packages/kit/__init__.py": ""}),
    ],
    ids=["in a function", "by name", "beside it", "indirect", "relative", "namespace package", "installed"],
)
def test_the_version_follows_what_is_imported_and_nothing_else(project, tmp_path, statement, edited, others):
    first = project({"reader.py": f"# {tmp_path}\n" + READER.format(statement), edited: "x = 1", **others})
    assert project({"path/unrelated.py": "x = 2"}) == first
    assert project({edited: "x = 22"}) != first


def test_what_a_process_prepares_after_an_edit_is_its_own(project, tmp_path):
    files = {
        "reader.py": f"# {tmp_path}\n" + READER.format("import rules"),
        "path/rules.py": "x = 1\ndef f(): return 1",
    }
    project(files)
    rules = importlib.import_module("rules")
    stale = project({"path/rules.py": "x = 2\ndef f(): return 1"}, is_new_process=False)
    importlib.reload(rules)
    assert len({stale, project({}, is_new_process=False), project({})}) == 3
    with pytest.raises(InputError, match="edited since it was imported"):
        project({"path/rules.py": "x = 2\ndef f(): return 2"}, is_new_process=False)


@pytest.mark.slow
def test_an_edit_to_a_built_in_reader_prepares_the_data_again_and_one_to_a_mixer_does_not(tmp_path):
    clone = shutil.copytree(ROOT / "src", tmp_path / "clone" / "src", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "data.yaml").write_text("task: documents")
    table = tiny.write_table(tmp_path / "table" / "texts.csv", tiny.documents())

    def entries_after(edited):
        with (clone / "triptych" / edited).open("a") as file:
            file.write("\nEDITED = True\n")
        command = [sys.executable, "-m", "triptych", "data", "-c", "data.yaml", "--data.path", table, "--json"]
        variables = os.environ | {"PYTHONPATH": str(clone), "TRIPTYCH_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, timeout=HUNG, check=True)
        assert json.loads(done.stdout)["splits"]
        return sum(path.is_dir() for path in (tmp_path / "cache" / "prepared").iterdir())

    assert list(map(entries_after, ["version.py", "core/mixers/gla.py", "data/files/delimited.py"])) == [1, 1, 2]
