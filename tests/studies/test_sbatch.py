"""What reaches sbatch, with the real submitit and stand-ins for SLURM's commands."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from triptych.errors import InputError
from triptych.storage.run_folder import RunFolder
from triptych.studies import slurm

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="SLURM's jobs need POSIX signals.")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """`submit` gives the options of the last script that sbatch was given, and the warnings."""
    state = SimpleNamespace(scripts=[], answer="Submitted batch job 7")

    def sbatch(command):
        state.scripts.append(
            {line.removeprefix("#SBATCH --") for line in Path(command.command[1]).read_text().split("\n")}
        )
        return state.answer

    def submit(*options, jobs=None):
        state.warnings = []
        settings = {"trainer": {"accelerator": "cpu"}}
        run = SimpleNamespace(name="a", folder=RunFolder(tmp_path / "a"), settings=settings, is_finished=False)
        slurm.SlurmExecutor(jobs, options).run([run], tmp_path)
        return state.scripts[-1], " ".join(state.warnings)

    for name in [name for name in os.environ if name.startswith("SBATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("logging.Logger.warning", lambda self, text: state.warnings.append(text))
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setattr("submitit.core.utils.CommandFunction.__call__", sbatch)
    monkeypatch.setattr(slurm, "write_plan", lambda folder, settings: folder.mkdir(exist_ok=True))
    monkeypatch.setattr(slurm, "_ask", lambda *command: "7|PENDING|Priority\n7_0|PENDING|Priority" * len(state.scripts))
    monkeypatch.setattr(slurm, "_collect", lambda *arguments: {})
    state.submit = submit
    return state


def test_variables_replace_defaults_and_options_replace_both(cluster, monkeypatch):
    for name, text in {"TIMELIMIT": "600", "GRES": "gpu:1", "MEM_PER_CPU": "1G", "QOS": "a", "HINT": "b"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", text)
    script, warnings = cluster.submit("no-requeue", "mem=8G", "qos=b")
    assert {"time=600", "gres=gpu:1", "mem=8G", "qos=b", "no-requeue"} <= script
    assert not {"requeue", "mem-per-cpu=1G", "qos=a"} & script
    assert "do not get 'SBATCH_HINT'." in warnings


def test_options_that_queued_jobs_lack_are_warned_of(cluster):
    assert "requeue" in cluster.submit("time=30")[0]
    assert cluster.submit("time=30")[1] == ""
    assert "with --slurm time=30 and without --jobs 2 --slurm time=600" in cluster.submit("time=600", jobs=2)[1]
    assert len(cluster.scripts) == 1


def test_an_answer_that_names_no_job_is_one_line(cluster):
    cluster.answer = "7"
    with pytest.raises(InputError, match=r"^sbatch named no job .* scancel --name \S+$"):
        cluster.submit()


@pytest.mark.parametrize("may_requeue", [True, False])
def test_a_job_at_its_limit_is_requeued_only_if_it_may_be(tmp_path, monkeypatch, may_requeue):
    def save_and_stop():
        RunFolder(tmp_path).last_checkpoint.parent.mkdir()
        RunFolder(tmp_path).last_checkpoint.touch()
        signal.raise_signal(signal.SIGUSR2)
        return 143

    (tmp_path / "train.log").touch()
    monkeypatch.setattr(slurm, "RunProcess", lambda *arguments: SimpleNamespace(poll=save_and_stop))
    requeues = []
    before = signal.signal(signal.SIGUSR2, lambda *_: requeues.append(1)), signal.getsignal(signal.SIGTERM)
    try:
        slurm._Job(may_requeue=may_requeue)(tmp_path)
    finally:
        signal.signal(signal.SIGUSR2, before[0])
        signal.signal(signal.SIGTERM, before[1])
    assert len(requeues) == may_requeue
    assert may_requeue or "repeat the command" in (tmp_path / ".slurm-exit").read_text()
