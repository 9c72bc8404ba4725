import contextlib
import os
import stat
import sys
from pathlib import Path

import pytest

from triptych._support import atomic

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX modes, links and pipes")


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path, mode):
    (file := tmp_path / "file").write_text("old")
    file.chmod(mode)
    (link := tmp_path / "link").symlink_to("file")
    atomic.write_text(link, "new")
    assert (link.is_symlink(), file.read_text(), stat.S_IMODE(file.stat().st_mode)) == (True, "new", mode)


def test_a_new_file_gets_the_usual_permissions_even_with_the_longest_name(tmp_path):
    (usual := tmp_path / "usual").touch()
    atomic.write_text(new := tmp_path / ("n" * 255), "new")
    assert new.stat().st_mode == usual.stat().st_mode


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        atomic.write_text(pipe, "new")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


def test_standard_output_keeps_what_it_holds(capfd):
    os.write(1, b"old ")
    atomic.write_text(Path("/dev/stdout"), "new")
    assert capfd.readouterr().out == "old new"


def test_writers_touch_neither_each_other_nor_a_file_beside_them(tmp_path):
    (tmp_path / ".file.partial").write_text("mine")
    with contextlib.suppress(KeyError), atomic.replacing(tmp_path / "file") as failing:
        atomic.write_text(tmp_path / "file", "whole")
        failing.write(b"half")
        raise KeyError
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {".file.partial": "mine", "file": "whole"}
