"""Records a recipe's run under docs/results/, and writes the results page's table, its plot and the README's copy anew.

python -m benchmarks.recipes [--add PRESET RUN --hardware "two cores of ..."]
"""

import argparse
import csv
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from scipy.stats import binomtest

from benchmarks.pages import rewritten
from triptych.storage.run_folder import RunFolder
from triptych.views.canvas import Picture, as_bytes

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "docs" / "results"
_COLOUR, _MUTED = "#1b7f5c", "0.4"


class Unit(NamedTuple):
    scale: int
    suffix: str
    axis: str
    decimals: int
    """Of a headline figure and an interval. The full table gives a score one more."""


_UNITS = {
    "accuracy": Unit(100, "%", "accuracy, %", 1),
    "bleu": Unit(1, " BLEU", "BLEU", 1),
    "loss": Unit(1, " nats", "loss, nats a character", 2),
}


class Recipe(NamedTuple):
    data: str
    metric: str
    references: dict[str, float]


RECIPES = {
    "multi30k": Recipe("Multi30k, English to German", "bleu", {"Transformer-Tiny": 41.02}),
    "fashion-mnist": Recipe("Fashion-MNIST", "accuracy", {"a small ViT": 92.3, "ResNet-18": 94.9}),
    "cifar10": Recipe("CIFAR-10, a JPEG copy", "accuracy", {"Lightning's ViT tutorial": 75.6, "CCT-2": 89.2}),
    "imdb": Recipe("IMDB", "accuracy", {"Keras's transformer": 87.5, "TF-IDF + SVM": 90.7, "NB-SVM": 91.6}),
    "20newsgroups": Recipe("20 Newsgroups, by date", "accuracy", {"TF-IDF + SVM": 86.3}),
    "shakespeare-quick": Recipe("Shakespeare, 1.54M characters", "loss", {"nanoGPT on a CPU": 1.88}),
    "shakespeare": Recipe("Shakespeare", "loss", {"nanoGPT on an A100": 1.4697}),
}


class Record(NamedTuple):
    preset: str
    results: dict[str, Any]
    curve: list[dict[str, str]]

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.preset]

    @property
    def unit(self) -> Unit:
        return _UNITS[self.recipe.metric]

    @property
    def score(self) -> float:
        return self.unit.scale * self.results["metrics"][f"test/{self.recipe.metric}"]

    @property
    def interval(self) -> list[float]:
        return [self.unit.scale * end for end in self.results["intervals"][f"test/{self.recipe.metric}"]]

    @property
    def references(self) -> str:
        return "; ".join(f"{score} ({name})" for name, score in self.recipe.references.items())


def add(preset: str, run: RunFolder, hardware: str, records: Path = RECORDS) -> None:
    """Keeps results.json, with its interval and hardware, and the validation rows of metrics.csv."""
    results = run.read_results()
    results |= {"intervals": _intervals(run, results), "hardware": hardware}
    results["data"]["path"] = Path(results["data"]["path"]).name
    (folder := records / preset).mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    rows = [row for row in _read_csv(run.metrics) if row["validation/loss"]]
    steps_per_epoch = results["training"]["steps"] / results["training"]["epochs"]
    names = [name for name in rows[0] if name.startswith("validation/")]
    with (folder / "curve.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["epochs", *names])
        for row in rows:
            writer.writerow(f"{x:.5g}" for x in (int(row["step"]) / steps_per_epoch, *(float(row[n]) for n in names)))


def _intervals(run: RunFolder, results: dict[str, Any]) -> dict[str, list[float]]:
    if "test/accuracy" not in results["metrics"]:  # The others have no closed form, and are resampled.
        command = [sys.executable, "-m", "src", "evaluate", str(run.path.resolve()), "--json"]
        found = json.loads(subprocess.check_output(command, cwd=ROOT))["intervals"]
        return found | ({"test/loss": list(map(math.log, ends))} if (ends := found.get("test/perplexity")) else {})
    count = results["data"]["splits"]["test"]
    right = round(results["metrics"]["test/accuracy"] * count)
    return {"test/accuracy": list(binomtest(right, count).proportion_ci(method="wilson"))}


def read_records(records: Path = RECORDS) -> list[Record]:
    return [
        Record(preset, json.loads((folder / "results.json").read_bytes()), _read_csv(folder / "curve.csv"))
        for preset in RECIPES
        if (folder := records / preset).is_dir()
    ]


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def full_table(records: list[Record]) -> str:
    header = "data", "test", "95% interval", "reference", "parameters", "epochs", "minutes", "hardware", "preset"
    rows = [
        (
            f"[{record.recipe.data}](results/{record.preset})",
            f"**{record.score:.{record.unit.decimals + 1}f}{record.unit.suffix}**",
            " to ".join(f"{end:.{record.unit.decimals}f}" for end in record.interval),
            record.references,
            f"{(training := record.results['training'])['parameters'] / 1e6:.2f}M",
            f"{training['epochs']:.3g}",
            f"{training['seconds'] / 60:.0f}",
            record.results["hardware"],
            f"`{record.preset}.yaml`",
        )
        for record in records
    ]
    return _markdown(header, rows)


def headline_table(records: list[Record]) -> str:
    rows = [
        (
            f"`{record.preset}.yaml`",
            record.recipe.data,
            f"**{record.score:.{record.unit.decimals}f}{record.unit.suffix}**",
            record.references,
        )
        for record in records
    ]
    return _markdown(("`--config`", "data", "test", "reference"), rows)


def _markdown(header: tuple[str, ...], rows: list[Any]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def pages(records: list[Record]) -> dict[Path, str]:
    """Each page as it should be."""
    tables = {ROOT / "docs" / "results.md": full_table(records), ROOT / "README.md": headline_table(records)}
    return {page: rewritten(page, __file__, table) for page, table in tables.items()}


def plot(records: list[Record]) -> bytes:
    figure = Picture(figsize=(12, 5.6), layout="constrained")
    *panels, spare = figure.subplots(2, 4).flat
    for axes in (*panels[len(records) :], spare):
        axes.axis("off")
    for axes, record in zip(panels, records, strict=False):
        _draw(axes, record)
    spare.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    return as_bytes(figure)


def _draw(axes: Axes, record: Record) -> None:
    epochs = [float(row["epochs"]) for row in record.curve]
    scores = [record.unit.scale * float(row[f"validation/{record.recipe.metric}"]) for row in record.curve]
    axes.plot(epochs, scores, ".-", color=_COLOUR, label="validation; greedy for BLEU")
    training, (low, high) = record.results["training"], record.interval
    tested_at = training["epochs"] * training["best_step"] / training["steps"]
    error = [[record.score - low], [high - record.score]]
    axes.errorbar(tested_at, record.score, error, fmt="D", color="black", capsize=3, label="test, with its interval")
    for name, score in record.recipe.references.items():
        axes.axhline(score, color=_MUTED, linewidth=0.8, linestyle=":", label="reference, on test")
        axes.annotate(name, (0.02, score), xycoords=axes.get_yaxis_transform(), va="bottom", color=_MUTED, fontsize=8)
    axes.set(xlabel="epochs", ylabel=record.unit.axis, xlim=(0, None))
    axes.set_title(record.recipe.data, loc="left", fontweight="bold", fontsize=10)
    axes.locator_params(axis="x", integer=True, nbins=6)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", nargs=2, metavar=("PRESET", "RUN"), help=f"PRESET is one of {', '.join(RECIPES)}")
    parser.add_argument("--hardware", help="what the run trained on")
    options = parser.parse_args()
    if options.add:
        preset, run = options.add[0], RunFolder(Path(options.add[1]))
        if preset not in RECIPES or not options.hardware or not run.results.is_file():
            parser.error(f"--add takes one of {', '.join(RECIPES)} and a finished run, and needs --hardware.")
        add(preset, run, options.hardware)
    records = read_records()
    for page, text in pages(records).items():
        page.write_text(text, encoding="utf-8")
    (ROOT / "docs" / "images" / "recipes.png").write_bytes(plot(records))


if __name__ == "__main__":
    main()
