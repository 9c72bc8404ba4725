"""Windows replaces no file that another program has open. That refusal is simulated, so these run on any system."""

import csv
import errno
from pathlib import Path

import pytest

from tests.support import mishaps
from tests.support.commands import logged, triptych
from triptych._support import atomic


def hold_open(monkeypatch, name, attempts=float("inf")):
    replace, refused = Path.replace, []

    def refusing(new, old):
        if old == name and len(refused) < attempts:
            refused.append(new)
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(new, old)

    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(atomic.time, "sleep", lambda seconds: None)


def test_metrics_held_open_in_a_spreadsheet_end_no_training_and_lose_no_row(configs, tmp_path, monkeypatch):
    command, spare = ("-c", configs["documents"], *mishaps.FLAGS, "--run_dir", tmp_path), "checkpoints/metrics.csv"
    mishaps.stop_here(monkeypatch, 4, *command)
    with monkeypatch.context() as patch:
        hold_open(patch, tmp_path.resolve() / "metrics.csv")
        stopped = mishaps.stop_here(patch, 16, *command)
    assert (stopped.code, stopped.err.count("metrics.csv cannot be replaced")) == (143, 1)
    with (tmp_path / spare).open(newline="") as file:
        assert (len(logged(tmp_path)), len(list(csv.DictReader(file)))) == (4, 16)
    triptych("train", *command)
    assert [row["step"] for row in logged(tmp_path)] == list(range(1, 22))
    assert not (tmp_path / spare).exists()


def test_a_file_that_is_open_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_RETRIES", 3)
    hold_open(monkeypatch, file := tmp_path.resolve() / "file", attempts=3)
    atomic.write_text(file, "old")
    hold_open(monkeypatch, file)
    with pytest.raises(PermissionError):
        atomic.write_text(file, "new")
    assert [(path, path.read_text()) for path in file.parent.iterdir()] == [(file, "old")]
