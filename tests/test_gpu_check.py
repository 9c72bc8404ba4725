"""That `python -m benchmarks.gpu` runs, and that its checks can fail."""

import math
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import core, fast_kernels, layers, report
from benchmarks.gpu.parts import PARTS, Failed, Setup, within
from benchmarks.gpu.worker import Worker, checks_of
from tests.support.commands import ROOT
from tests.support.no_gpu import import_library, naive_kernels, printed_by, training_flex_attention, wrong_gradient
from triptych.core import attention

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the check uses process groups")


@pytest.mark.parametrize("errors", [[0.0, math.nan], [math.nan, 0.0], [0.0, 0.2]])
def test_an_error_over_the_limit_or_nan_never_passes(errors):
    with pytest.raises(Failed):
        within(dict(zip("ab", errors, strict=True)), 0.1)


def test_a_kernel_that_is_wrong_only_in_its_gradient_is_caught(monkeypatch, tmp_path):
    def faulty(query, *others):
        return fused(query + 0.01 * (query - query.detach()), *others)

    fused = attention.fused_attention
    monkeypatch.setattr(attention, "fused_attention", faulty)
    with pytest.raises(Failed, match=r"^fp32: \w+, the gradient of \S+query\.\w+ is off by 1\.\de-02"):
        core.compare(Setup("cpu", tmp_path), {"backend": "fused", "layers": 1, "width": 16})


@pytest.mark.slow
def test_the_check_goes_on_after_a_failure_or_a_crash_and_stops_what_hangs(monkeypatch, tmp_path):
    class Impatient(Worker):
        """The part's time runs out when the hanging check begins, however slow the machine."""

        def ask(self, request, deadline):
            if request["check"] == "hanging":
                monkeypatch.setattr(command.time, "monotonic", lambda: clock() + 600)
            return super().ask(request, deadline)

    clock = command.time.monotonic
    monkeypatch.setitem(PARTS, "mishaps", "tests.support.gpu_checks.checks")
    with closing(Impatient(Setup("cpu", tmp_path))) as worker:
        record = command.run_part(worker, "mishaps", tmp_path / "log", 600)
    text = report.report({"mishaps": record | {"machine": "A card."}})
    for line in [
        "Checks: 2 FAILED, 1 passed, 1 unfinished, 1 not run.",
        "**Parts that did not pass:** mishaps.",
        "**Parts not run:** core, kernels, ",
        "| wrong | FAILED | the output is off by 5.0e-01",
        "| crashing | FAILED | its process ended with code 7 |",
        "| right | passed |",
        "| hanging | unfinished | it was still running when the time ran out |",
        "| late | not run |",
    ]:
        assert line in text
    assert "Traceback" in (tmp_path / "log").read_text()


def test_a_kernel_that_passes_a_runs_check_and_goes_wrong_later_is_caught(as_on_a_gpu, monkeypatch, tmp_path):
    def faulty(q, *others, **named):
        return right(wrong_gradient(q) if len(q) in batches else q, *others, **named)

    right, batches = naive_kernels()["chunk_gla"], []
    monkeypatch.setattr(import_library(), "chunk_gla", faulty)
    check = fast_kernels.recurrences(Setup("cpu", tmp_path), "gla")["bf16, widths 32 and 32"]
    assert "chunk_gla" in check()
    for batch, reason in [(3, "^the gradient of the queries is off by 2.0e-01"), (2, "^a run would use the plain")]:
        batches.append(batch)
        with pytest.raises(Failed, match=reason):
            check()


@pytest.mark.slow
@pytest.mark.parametrize("part", [part for part in PARTS if part.startswith(("recurrence/", "flex/", "layers/"))])
def test_the_parts_for_kernels_pass_on_the_libraries_reference_forms(as_on_a_gpu, monkeypatch, tmp_path, part):
    for name, naive in naive_kernels().items():
        monkeypatch.setattr(import_library(), name, naive)
    with training_flex_attention():
        for name, check in checks_of(Setup("cpu", tmp_path), part, PARTS[part]).items():
            if not name.endswith(" tokens"):  # Those are timings.
                check()


@pytest.mark.slow
def test_a_class_that_refuses_the_cpu_is_checked_on_the_other_device():
    found = printed_by("gpu_only")
    assert (found["RunningMean"], found["Step"]) == (None, None)
    assert found["Leaking"].startswith("Leaking breaks:\n- causality: ")
    assert found["Forgetful"].startswith("Forgetful breaks:\n- cached decoding: ")
    assert "takes no CPU tensor" in found["cpu"]


def run(*arguments):
    start = [sys.executable, "-m", "benchmarks.gpu"]
    return subprocess.run([*start, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_is_reported(tmp_path):
    done = run("--work", tmp_path)
    assert (done.returncode, done.stderr.count("\n"), done.stderr[:7]) == (1, 1, "error: ")
    assert not (tmp_path / "report.md").exists()


@pytest.mark.slow
def test_a_stopped_command_reports_what_it_had_finished_and_blames_no_check(tmp_path):
    start = [sys.executable, "-m", "benchmarks.gpu", "core", "resume", "--device=cpu", "--work", tmp_path]
    with subprocess.Popen(start, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        assert ": passed: " in process.stderr.readline()
        process.terminate()
        process.stderr.read()
    records = report.read_records(tmp_path)
    assert (process.returncode, list(records)) == (130, ["core"])
    assert {check["status"] for check in records["core"]["checks"].values()} == {"passed", "unfinished"}


@pytest.mark.slow
def test_a_rehearsal_on_the_cpu_passes_every_kind_of_part(tmp_path):
    # These two kinds run the same code for each task, and the quick starts already try each task's flags.
    parts = [part for part in PARTS if not part.startswith(("precision/", "compile/")) or part.endswith("/vit")]
    done = run(*parts, "--device=cpu", "--seconds=1800", "--jobs=2", "--work", tmp_path)
    assert done.returncode == 0, done.stderr
    records = report.read_records(tmp_path)
    assert list(records) == parts
    parts = [part for part in parts if not part.startswith(("recurrence/", "flex/"))]  # A CPU skips these whole.
    skipped = [name for part in parts for name, check in records[part]["checks"].items() if check["status"] != "passed"]
    assert skipped == ["against the plain form"] * len(layers.SETTINGS) + ["tf32", "16-mixed", "16-true"]
    assert "says nothing of a GPU" in (tmp_path / "report.md").read_text(encoding="utf-8")
