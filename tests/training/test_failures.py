import errno
import math
import sys

import pytest

from benchmarks.kill_and_resume import kill_and_resume
from tests.support import mishaps
from tests.support.commands import checkpoint, logged, refusal, train, triptych

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")


def suffer(monkeypatch, configs, run, step, what, *flags):
    monkeypatch.setenv("MISHAP", mishaps.at(step, what)["MISHAP"])
    return refusal("train", "-c", configs["documents"], *mishaps.FLAGS, "--run_dir", run, *flags)


@pytest.mark.parametrize(("flags", "saved"), [((), 7), (("--checkpoint.every_minutes", 0), 7 + 1)])
def test_nan_stops_the_run_and_overwrites_nothing(configs, tmp_path, monkeypatch, flags, saved):
    assert "since step " + ("9" if flags else "10") in suffer(monkeypatch, configs, tmp_path, 9, "nan", *flags)
    for name, step in {"last": saved, "best": 7}.items():
        assert checkpoint(tmp_path, name)["global_step"] == step
        assert all(weight.isfinite().all() for weight in checkpoint(tmp_path, name)["state_dict"].values())


def test_a_validation_score_of_nan_does_not_stay_the_best(configs, tmp_path, monkeypatch):
    monkeypatch.setenv("MISHAP", mishaps.at(7, "spoil_validation")["MISHAP"])
    flags = *mishaps.FLAGS, "--checkpoint.monitor=loss", "--trainer.max_epochs=2"
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, *flags)
    assert math.isnan(logged(tmp_path)[6]["validation/loss"])
    assert checkpoint(tmp_path, "best")["global_step"] == 14


def test_running_out_of_memory_names_the_settings(configs, tmp_path, monkeypatch):
    assert "Out of memory. Lower --data.batch_size" in suffer(monkeypatch, configs, tmp_path, 1, "exhaust_memory")
    monkeypatch.delenv("MISHAP")
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, "--data.batch_size", 8)


@posix
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(configs, tmp_path):
    command = ("-c", configs["documents"], *mishaps.FLAGS, "--run_dir", tmp_path)
    error = train(*command, env=mishaps.at(9, "fill_disk"), check=False).error
    assert ".ckpt: File too large. The last checkpoint is whole. Continue with" in error
    assert checkpoint(tmp_path)["global_step"] == 7
    assert not list(tmp_path.rglob("*.partial"))
    triptych("train", *command)
    assert [row["step"] for row in logged(tmp_path)] == list(range(1, 22))


def test_a_folder_that_turns_read_only_leaves_the_last_checkpoint_whole(configs, tmp_path, monkeypatch):
    def refuse(path, *arguments, **options):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    # File modes would not bind a test that runs as root.
    monkeypatch.setattr(mishaps.Mishap, "lock", lambda *_: monkeypatch.setattr("pathlib.Path.replace", refuse), False)
    assert "Permission denied. The last checkpoint is whole" in suffer(monkeypatch, configs, tmp_path, 9, "lock")
    assert checkpoint(tmp_path)["global_step"] == 7


@posix
@pytest.mark.slow
def test_a_run_killed_at_random_moments_reaches_the_uninterrupted_weights(configs, tmp_path):
    outcome = kill_and_resume(["--config", str(configs["images"]), "--trainer.max_epochs=12"], tmp_path, kills=2)
    assert len(outcome.steps_at_kills) == 2
    assert outcome.differences == []
