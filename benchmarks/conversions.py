"""Converts published models, and keeps each outcome in docs/results/conversions.json. Repeat it to continue.

python -m benchmarks.conversions DATA [STUDY ...] [--rows ROW ...]

DATA holds the folders that docs/results.md lists. `python -m benchmarks.conversion_tables` then rewrites the docs.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import triptych
from triptych._support import atomic
from triptych.api.conversion import LAYER_STEPS
from triptych.studies.origin import processor

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "docs" / "results" / "conversions.json"
OWN, EVERY = "own", "every"
"""These rows fit the original's own layers again, and put `gated_delta` in every layer. Others name their mixer."""
_OWN_LAYERS = f"{ROOT}/benchmarks/own_layers.py:OwnLayers"


class Study(NamedTuple):
    title: str
    model: str
    data: str
    settings: dict[str, Any]
    layer_steps: int = LAYER_STEPS
    rows: tuple[str, ...] = ("gated_delta", OWN, "none")
    seeds: int = 1
    keep: int | None = None
    """So many layers stay, chosen by their damage under `gated_delta`. Without it, every other layer stays."""
    reads_lambada: bool = False
    fine_tuning: str | None = None
    """Names the preset that trains `model` on the data first."""


def _steps(steps: int) -> dict[str, Any]:
    return {"trainer.max_steps": steps, "trainer.val_check_interval": steps}


STUDIES = {
    "distilgpt2": Study("DistilGPT-2", "distilbert/distilgpt2", "novels", _steps(300), 600, keep=3, reads_lambada=True),
    "smollm2": Study(
        "SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M", "novels", _steps(200), 400, keep=15, reads_lambada=True
    ),
    "minilm": Study(
        "MiniLM, fine-tuned on CLINC150",
        "sentence-transformers/all-MiniLM-L6-v2",
        "clinc150/full",
        {},
        rows=("gated_delta", EVERY, OWN, "none"),
        fine_tuning="finetune-documents.yaml",
    ),
    "dinov2": Study(
        "DINOv2-small",
        "facebook/dinov2-small",
        "cifar10",
        _steps(400) | {"data.max_train": 2300, "data.max_test": 2000},
        400,
        keep=6,
    ),
    "mixers": Study(
        "DistilGPT-2",
        "distilbert/distilgpt2",
        "novels",
        _steps(30),
        layer_steps=100,
        rows=(OWN, "gated_delta", "gla", "delta", "mamba2", "linear", "none"),
        seeds=3,
    ),
}


def read_records(file: Path = RECORDS) -> dict[str, dict[str, Any]]:
    """Gives each record by STUDY/ROW/SEED."""
    return json.loads(file.read_bytes()) if file.is_file() else {}


def layers_of(name: str, row: str, records: dict[str, dict[str, Any]]) -> tuple[list[str], int | None]:
    """Gives a row's mixers and its `keep`. A control replaces the layers that `gated_delta` did."""
    mixer, keep = {OWN: _OWN_LAYERS}.get(row, row), STUDIES[name].keep
    if row == EVERY:
        return ["gated_delta"], None
    if keep is None:
        return [mixer, "softmax"], None
    if row == "gated_delta":
        return [mixer], keep
    if not (chosen := records.get(f"{name}/gated_delta/0")):
        raise SystemExit(f"Measure {name}'s row gated_delta first, since it chooses the layers.")
    return ["softmax" if layer["mixer"] == "softmax" else mixer for layer in chosen["layers"]], None


def measure(name: str, row: str, seed: int, data: Path, folder: Path) -> dict[str, Any]:
    """Converts in `folder`, beside which the study's rows share a fine-tuned model."""
    study, (mixers, keep) = STUDIES[name], layers_of(name, row, read_records())
    settings = {"data.path": str(data / study.data), "wandb.mode": "disabled"}
    original = study.model
    if study.fine_tuning:
        original = str(folder.with_name("original"))
        triptych.train(study.fine_tuning, settings | {"model.pretrained": study.model}, run_dir=original)
    settings |= study.settings | {"model.core.mixer": mixers, "seed_everything": seed}
    is_resumed, started = folder.exists(), time.perf_counter()
    report = triptych.convert(original, settings, folder, keep=keep, layer_steps=study.layer_steps)
    minutes = None if is_resumed else round((time.perf_counter() - started) / 60, 1)
    if study.reads_lambada:
        passages = {"data.path": str(data / "lambada" / "test.jsonl"), "data.max_test": 300, "data.max_length": 256}
        for side, place in {"original": original, "converted": folder}.items():
            scores = triptych.evaluate(place, passages, trust_code=True, separate_documents=True)["metrics"]
            report["models"][side]["metrics"]["lambada"] = scores["test/perplexity"]
    results = json.loads((folder / "results.json").read_bytes())
    facts = {"minutes": minutes, "threads": torch.get_num_threads(), "processor": processor()}
    return report | facts | {"original": study.model, "commit": results["commit"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"of {', '.join(STUDIES)}; default: all")
    parser.add_argument("--rows", nargs="+", metavar="ROW", help="default: all of a study's")
    parser.add_argument("--run_dir", type=Path, default=Path("runs", "conversions"))
    options = parser.parse_args()
    if unknown := set(options.studies) - set(STUDIES):
        parser.error(f"{min(unknown)} is none of {', '.join(STUDIES)}.")
    studies = {name: STUDIES[name] for name in options.studies or STUDIES}
    if unknown := set(options.rows or ()) - {row for study in studies.values() for row in study.rows}:
        parser.error(f"These studies have no row {min(unknown)}.")
    for name, study in studies.items():
        for seed in range(study.seeds):
            for row in (row for row in study.rows if row in (options.rows or study.rows)):
                if (key := f"{name}/{row}/{seed}") not in read_records():
                    record = measure(name, row, seed, options.data, options.run_dir / name / f"{row}-{seed}")
                    atomic.write_text(RECORDS, json.dumps(read_records() | {key: record}, indent=1) + "\n")


if __name__ == "__main__":
    main()
