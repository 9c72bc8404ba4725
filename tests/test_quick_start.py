"""The README's commands and the presets, whole, from the checkout and from installed packages."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.commands import HUNG, ROOT, results, train

SAMPLES = [folder for folder in (ROOT / "data").iterdir() if folder.is_dir()]


def test_the_samples_are_small_and_credited():
    assert sum(file.stat().st_size for file in (ROOT / "data").rglob("*")) < 10_000_000
    for folder in SAMPLES:
        assert {"README.md", "LICENSE", "make.py"} <= {file.name for file in folder.iterdir()}


def test_ci_runs_the_readmes_test_command():
    (command,) = [line for line in (ROOT / "README.md").read_text(encoding="utf-8").splitlines() if "[dev]" in line]
    for step in command.split(" && "):
        assert step in (ROOT / ".ci" / "run").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "metric", "floor"),
    [
        ("vit.yaml", "accuracy", 0.75),
        ("documents.yaml", "accuracy", 0.8),
        ("translation.yaml", "bleu", 90),
        ("joint.yaml", "score", 0.8),
    ],
)
def test_a_quick_start_clearly_learns(tmp_path, preset, metric, floor):
    outcome = train("--config", preset, "--run_dir", tmp_path)
    assert results(tmp_path)["metrics"][f"test/{metric}"] >= floor
    following = outcome.out.splitlines()[-1].removeprefix("Next: ")
    assert len(subprocess.check_output(following, shell=True, cwd=ROOT).splitlines()) == 4


@pytest.mark.slow
def test_the_language_quick_start_clearly_learns(tmp_path):
    outcome = train("--config", "language-model.yaml", "--run_dir", tmp_path)
    assert results(tmp_path)["metrics"]["test/perplexity"] < 100  # Guessing gives 2,000.
    following = outcome.out.splitlines()[-1].removeprefix("Next: ")
    assert len(subprocess.check_output(following, shell=True, cwd=ROOT).splitlines()) == 4


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_trains_outside_the_checkout(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=HUNG).stdout

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    # The new environment borrows this one's libraries, but not its link to the checkout.
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "env", "platbase": tmp_path / "env"})
    python = Path(paths["scripts"], "python.exe" if os.name == "nt" else "python")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", target)
    Path(paths["purelib"], "libraries.pth").write_text("\n".join(site.getsitepackages()))
    assert str(tmp_path) in run(python, "-c", "import triptych; print(triptych.__file__)")
    assert "test/accuracy" in run(
        python.with_name("triptych"), "train", "--config", "vit.yaml", "--trainer.max_steps=5"
    )
