import heapq
import itertools
import json
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from triptych._support import atomic
from triptych._support.ownership import write_own
from triptych._support.terminal import output, print_table, printable
from triptych.api.evaluation import prepare_evaluation
from triptych.cli import harness
from triptych.cli.diagnostics import require_not_data, source_of
from triptych.cli.messages import Parser, describe
from triptych.cli.predict import add_model_options, chosen_options
from triptych.errors import require

logger = logging.getLogger(__name__)

_BASELINES = {"majority": "majority class", "tfidf_linear": "TF-IDF + linear", "linear_probe": "linear probe"}
_BASELINES |= {"mean": "training mean"}
_MOST_CLASSES_SHOWN = 50
_SCORER_OPTIONS = ("stride", "separate_documents", "no_baseline")


def evaluate_parser() -> Parser:
    parser = Parser("evaluate", "Scores a model on its run's test split, or on new data given with --data.path.")
    parser.epilog = (
        "--data.max_length sets how many tokens a text model reads at once. "
        "New data takes the reading options of training, such as --data.label_column. "
        "With --model.core.* settings, such as --model.core.window 64, the model is compared with its unchanged self."
    )
    add_model_options(parser)
    parser.add_argument("--data.path", dest="path", metavar="PATH", help="its test split if it has one, else all of it")
    parser.add_argument("--json", action="store_true", help="print one object in the shape of results.json")
    parser.add_argument(
        "--picture", type=Path, metavar="PNG", help="for the confusion matrix or scatter plot; default: in the run"
    )
    parser.add_switch("--no_baseline", "skip a classifier's TF-IDF and linear probe")
    parser.add_argument(
        "--stride", type=int, metavar="N", help="for running text: start a window every N tokens; default: its length"
    )
    parser.add_switch("--separate_documents", "for running text: read each document alone")
    harness.add_harness_options(parser)
    return parser


def main(arguments: list[str]) -> None:
    options, overrides = evaluate_parser().parse_with_data_options(arguments, "--model.core.")
    if options.harness is not None:
        harness.run(options, overrides, list(chosen_options(options, *_SCORER_OPTIONS, "picture", "task")))
        return
    for name in harness.OPTIONS:
        require(getattr(options, name) is None, f"--{name} is for the harness: give --harness TASKS too.")
    if options.picture:
        require(options.picture.suffix.lower() == ".png", f"--picture {options.picture}: its name must end in .png.")
        require_not_data(options.picture, options.path)
    scorer, data = prepare_evaluation(
        options.run,
        overrides,
        chosen_options(options, *_SCORER_OPTIONS),
        task=options.task,
        device=options.device,
        batch_size=options.batch_size,
        trust_code=options.trust_code,
    )

    from triptych.evaluation.scorer import format_score
    from triptych.runs.evaluation import evaluate_model

    require(
        not options.picture or scorer.has_picture,
        "--picture is for a regressor's scatter plot, or the confusion matrix of one label an example.",
    )
    report = evaluate_model(scorer, data)
    if options.json:
        print(json.dumps(report, ensure_ascii=False))
    else:
        _print(report, partial(format_score, scorer.metrics_for(data.description)))
    if scorer.has_picture and (options.picture or (options.run.is_dir() and not data.changes)):
        kind = "scatter" if "scatter" in report else "confusion"
        source = Path((options.path or "").replace(":", "-")).stem
        name = "-".join(filter(None, [kind, options.task, source, *report.get("options", ())]))
        _draw(report, options.picture, options.run, f"{name}.png")


def _print(report: dict[str, Any], format_score: Callable[[str, float], str]) -> None:
    from triptych.evaluation.scorer import interval_text

    baselines, data = report.get("baselines", {}), report["data"]
    rows = []
    for name, value in report["metrics"].items():
        show, interval = partial(format_score, name), report["intervals"].get(name)
        others = [show(scores[name]) if name in scores else "" for scores in baselines.values()]
        rows.append([name, show(value), interval and interval_text(interval, show), *others])
    unit = "tokens" if "tokens" in data else "examples"
    title = f"{data[unit]:,} {unit} of {source_of(data)}"
    title += "".join(f", --{name}{'' if on is True else f' {on}'}" for name, on in report.get("options", {}).items())
    print_table(["metric", "model", "95% interval", *(_BASELINES.get(name, name) for name in baselines)], rows, title)
    if differences := report.get("differences"):
        rows = []
        for name, found in differences.items():
            show, interval = partial(format_score, name), found["interval"]
            change = "+" * (found["difference"] > 0) + show(found["difference"])
            scores = show(report["unchanged"][name]), show(report["metrics"][name])
            rows.append([name, *scores, change, interval and interval_text(interval, show)])
        print_table(
            ["metric", "unchanged", "changed", "difference", "95% interval"], rows, "Paired, on the same examples"
        )
    for name, signature in report.get("signatures", {}).items():
        output.print(f"{name}: {signature}")
    if positions := report.get("loss_by_position"):
        title = f"By position in a window of {data['max_length']:,} tokens, at a stride of {data['stride']:,}"
        print_table(["positions", "loss", "tokens"], _doubling_ranges(positions), title)
    if classes := report.get("per_class"):
        title = "By class"
        if len(classes) > _MOST_CLASSES_SHOWN:
            classes = heapq.nsmallest(_MOST_CLASSES_SHOWN, (c for c in classes if c["examples"]), lambda c: c["f1"])
            title = f"The {len(classes)} weakest classes (--json has all)"
        names = ("precision", "recall", "f1")
        figures = [
            [c["label"], *(f"{c[k]:.3f}" if c["examples"] else "" for k in names), c["examples"]] for c in classes
        ]
        print_table(["class", "precision", "recall", "F1", "examples"], figures, title)
    if mistakes := report.get("mistakes"):
        rows = list(map(_mistake_cells, mistakes))
        last, title = ("error", "largest errors") if "scatter" in report else ("probability", "most confident mistakes")
        print_table(["example", "expected", "predicted", last], rows, f"The {title}")


def _doubling_ranges(positions: list[dict[str, Any]]) -> Iterator[list[str]]:
    """Gives one row each for positions 1-8, 9-16, 17-32 and so on."""
    for _, group in itertools.groupby(positions, lambda row: max(7, row["position"] - 1).bit_length()):
        rows = list(group)
        tokens = sum(row["tokens"] for row in rows)
        loss = sum(row["loss"] * row["tokens"] for row in rows) / tokens
        yield [f"{rows[0]['position']:,} to {rows[-1]['position']:,}", f"{loss:.4f}", f"{tokens:,}"]


def _mistake_cells(mistake: dict[str, Any]) -> list[str]:
    place, labels = Path(mistake["place"]), (", ".join(map(str, mistake[side])) for side in ("expected", "predicted"))
    # The folders of different classes often number their images alike.
    name = f"{place.name}: {printable(mistake['text'], 70)}" if mistake["text"] else str(Path(*place.parts[-2:]))
    return [name, *labels, f"{mistake['error']:+.4g}" if "error" in mistake else f"{mistake['probability']:.3f}"]


def _draw(report: dict[str, Any], path: Path | None, run: Path, name: str) -> None:
    from triptych.views.reports import answers_png

    png = answers_png(report, f"{report['data']['examples']:,} examples")
    kind = "scatter plot" if "scatter" in report else "confusion matrix"
    try:
        if path:
            with atomic.replacing(path) as file:
                file.write(png)
        logger.info(f"{kind.capitalize()}: {path or write_own(run, name, png)}")
    except OSError as error:
        logger.warning(f"The {kind} is not saved. {describe(error)} Choose another place with --picture.")
