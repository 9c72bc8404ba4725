import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import OUTER_ENVIRONMENT
from tests.support.commands import HUNG, ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def sources(path):
    return "".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


def downloads(path):
    return any(owner in sources(path) for owner in ("google/", "google-t5/", "openai-community/"))


def test_notebooks_are_stored_without_outputs():
    assert len(NOTEBOOKS) == 5
    assert not any(cell.get("outputs") for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.stem, marks=[pytest.mark.hub] * downloads(path)) for path in NOTEBOOKS]
)
def test_a_notebook_runs_and_draws(path, tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if not (downloads(path) and name.startswith("HF_"))
    }
    environment |= {
        name: value for name, value in OUTER_ENVIRONMENT.items() if downloads(path) and name.startswith("HF_")
    }
    # This Python, whether or not its environment is activated.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    notebook = nbformat.read(path, 4)
    client = NotebookClient(notebook, timeout=HUNG, resources={"metadata": {"path": tmp_path}})
    client.execute(env=environment | {"PYTHONPATH": str(ROOT / "src"), "WANDB_MODE": "disabled"})
    nbformat.write(notebook, tmp_path / path.name)
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert "image/png" in shown
