"""What reaches sbatch, with the real submitit and stand-ins for SLURM's commands."""

import os
import sys
from types import SimpleNamespace

import pytest

from tests.support.studies import arms
from triptych.errors import InputError, Interrupted
from triptych.studies.executors import choose_executor

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="SLURM's jobs need POSIX signals.")

COMMANDS = {
    "sbatch": 'cat "$1" >> scripts; printf "7|PENDING|Priority\\n7_0|PENDING|Priority" > queue; cat answer',
    # A study asks once before it submits. When it asks again it is waiting, and gets a Ctrl-C.
    "squeue": "cat queue; if [ -e asked ]; then rm asked; kill -INT $PPID; else touch asked; fi",
    "scontrol": "",
    "srun": "",
}


@pytest.fixture
def cluster(configs, tmp_path, monkeypatch, caplog):
    """`submit` gives the options of every script that sbatch was given, and the warnings."""
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ncd '{tmp_path}'\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "queue").touch()
    (tmp_path / "answer").write_text("Submitted batch job 7")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in [name for name in os.environ if name.startswith("SBATCH_")]:
        monkeypatch.delenv(name)
    (arm,) = arms(configs["documents"], tmp_path / "study", "model.core.heads=1")

    def submit(*options, jobs=None):
        caplog.clear()
        with pytest.raises(Interrupted):
            choose_executor("slurm", jobs, options).run([arm.trial(0)], tmp_path / "study")
        lines = (tmp_path / "scripts").read_text().splitlines()
        warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
        return [line.removeprefix("#SBATCH --") for line in lines], " ".join(warnings)

    return SimpleNamespace(submit=submit, answer=tmp_path / "answer")


def test_variables_replace_defaults_and_options_replace_both(cluster, monkeypatch):
    for name, text in {"TIMELIMIT": "600", "GRES": "gpu:1", "MEM_PER_CPU": "1G", "QOS": "a", "HINT": "b"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", text)
    script, warnings = cluster.submit("no-requeue", "mem=8G", "qos=b")
    assert {"time=600", "gres=gpu:1", "mem=8G", "qos=b", "no-requeue"} <= set(script)
    assert not {"requeue", "mem-per-cpu=1G", "qos=a"} & set(script)
    assert "do not get 'SBATCH_HINT'." in warnings


def test_options_that_queued_jobs_lack_are_warned_of(cluster):
    assert "requeue" in cluster.submit("time=30")[0]
    assert cluster.submit("time=30")[1] == ""
    script, warnings = cluster.submit("time=600", jobs=2)
    assert "with --slurm time=30 and without --jobs 2 --slurm time=600" in warnings
    assert [line for line in script if line.startswith("time=")] == ["time=30"]


def test_an_answer_that_names_no_job_is_one_line(cluster):
    cluster.answer.write_text("7")
    with pytest.raises(InputError, match=r"^sbatch named no job .* scancel --name \S+$"):
        cluster.submit()
