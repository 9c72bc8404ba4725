"""Runs the notebooks, and stores them with their outputs: `python notebooks/execute.py [NOTEBOOK ...]`."""

import base64
import io
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from PIL import Image

FOLDER = Path(__file__).resolve().parent
WIDEST = 760
PROGRESS = re.compile(r"\d+:\d\d:\d\d |\[\d+/\d+\] ")
PAGE_NOTE = "The interactive page shows here when you run the notebook."


def execute(path: Path, folder: Path, environment: Mapping[str, str], timeout: int | None = None) -> NotebookNode:
    """Runs it in `folder`, with this Python, whether or not its environment is activated."""
    notebook = nbformat.read(path, 4)
    own = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]]),
        "PYTHONPATH": str(FOLDER.parent / "src"),
        "WANDB_MODE": "disabled",
    }
    options = {"resources": {"metadata": {"path": folder}}, "record_timing": False, "coalesce_streams": True}
    NotebookClient(notebook, timeout=timeout, **options).execute(env={**environment, **own})
    return notebook


def shrink(notebook: NotebookNode) -> NotebookNode:
    """For git and GitHub: no progress lines, no pages, which GitHub would not run, and small figures."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        outputs, cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"], []
        for output in outputs:
            # In a notebook, rich shows each of its lines as HTML.
            if not output.get("data", {}).get("text/html", "").startswith("<pre"):
                cell.outputs.append(output)
            elif not PROGRESS.match(text := re.sub(r"\x1b\[[\d;]*m", "", output.data["text/plain"])):
                if not cell.outputs or cell.outputs[-1].output_type != "stream":
                    cell.outputs.append(nbformat.v4.new_output("stream", text=""))
                cell.outputs[-1].text += text
        for output in (output for output in cell.outputs if "data" in output):
            if "image/png" in output.data:
                output.data, output.metadata = {"image/png": _small(output.data["image/png"])}, {}
            elif output.data.get("text/html", "").startswith("<iframe"):
                output.data = {"text/plain": PAGE_NOTE}
    return notebook


def _small(png: str) -> str:
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    image.thumbnail((WIDEST, WIDEST), Image.Resampling.LANCZOS)
    image.quantize(256, dither=Image.Dither.NONE).save(file := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(FOLDER.glob("*.ipynb"))):
        with tempfile.TemporaryDirectory() as folder:
            content = nbformat.writes(shrink(execute(path, Path(folder), os.environ)))
        # The outputs name files as a reader who runs it would see them.
        path.write_text(content.replace(f"{folder}/", "") + "\n", encoding="utf-8")
        print(f"{path}: {path.stat().st_size // 1000} kB", flush=True)
