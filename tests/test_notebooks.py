import os

import nbformat
import pytest

from notebooks.execute import execute, shrink
from tests.conftest import OUTER_ENVIRONMENT
from tests.support.commands import HUNG, ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def sources(path):
    return "".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


def downloads(path):
    return any(owner in sources(path) for owner in ("distilbert/", "google/", "google-t5/", "openai-community/"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_as_run_from_top_to_bottom_and_small(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
    assert path.stat().st_size < 400_000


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
    notebook = shrink(execute(path, tmp_path, environment, HUNG))
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert "image/png" in shown
