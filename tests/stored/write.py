"""Writes one tiny run of each task in today's format, for later versions to open.

python -m tests.stored.write

Run it when FORMAT rises or a task is added. A run that is there is never written again.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support import tiny
from tests.support.commands import results, triptych
from tests.support.stored import STORED, predictions, resume
from triptych.registry import TASKS
from triptych.storage.run_folder import FORMAT


def write(task, config):
    settings, run = yaml.safe_load(config.read_bytes()), Path(task)
    # Nothing is drawn at random in a step, so a later version may draw differently and still agree.
    settings["model"]["core"] |= {"width": 8, "feedforward": 16, "dropout": 0.0}
    for options in (settings["data"], *(part for part in settings["data"].values() if isinstance(part, dict))):
        options.pop("token_dropout", None)
        options.pop("augmentation", None)
    if task in ("translation", "images"):
        settings["model"]["optimizer"] |= {"name": "muon", "average_decay": 0.9}
    config.write_text(yaml.safe_dump(settings))
    triptych("train", "--config", config, "--run_dir", run)
    (run / ".lock").unlink(missing_ok=True)
    for file in (run / "config.yaml", run / "results.json"):
        file.write_text(file.read_text(encoding="utf-8").replace(f"{Path.cwd()}{os.sep}", ""), encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        resumed = resume(shutil.copytree(run, Path(scratch, task)))
    return {"predictions": predictions(run), "steps": results(run)["training"]["steps"], "resumed_losses": resumed}


def main():
    folder = STORED / f"format-{FORMAT}"
    missing = [task for task in TASKS if not (folder / task).exists()]
    if not missing:
        sys.exit(f"error: {folder} has a run of every task, and stored runs are never written again.")
    # Earlier runs resume on the data that they had.
    data = Path(f"data-{missing[0]}" if folder.exists() else "data")
    (folder / data).mkdir(parents=True)
    os.chdir(folder)
    record = Path("expected.json")
    expected = json.loads(record.read_bytes()) if record.exists() else {}
    for task, config in tiny.write_configs(data).items():
        if task in missing:
            expected[task] = write(task, config)
        config.unlink()
    record.write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
