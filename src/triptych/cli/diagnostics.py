"""What `deletion` and `heads` share: a model, some of its examples, and where the result goes."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from triptych._support.ownership import write_own
from triptych._support.terminal import quieten_libraries
from triptych.cli.messages import Parser, add_run_arguments
from triptych.errors import InputError, require
from triptych.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from triptych.data.reader import Example
    from triptych.models.predictor import Predictor
    from triptych.runs.evaluation_data import EvaluationData

_EXAMPLES = 200


def diagnostics_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.epilog = "New data takes the reading options of training, such as --data.label_column."
    add_run_arguments(parser)
    parser.add_argument("--data.path", dest="path", metavar="PATH", help="default: the run's validation split")
    parser.add_argument("--examples", type=int, metavar="N", help=f"drawn at random; default: {_EXAMPLES}")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="a .png or .svg; default: in the run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def open_model(options: argparse.Namespace, command: str) -> "Predictor[Any, Any, Any]":
    import triptych
    from triptych.views.view import FIGURE_SUFFIXES, require_writable

    quieten_libraries()
    options.picture_name = "-".join(filter(None, [command, options.task])) + ".png"
    if options.picture:
        require_writable(options.picture, *FIGURE_SUFFIXES)
        require_not_data(options.picture, options.path)
    return triptych.load(options.run, options.device, task=options.task, trust_code=options.trust_code)


def open_examples(
    options: argparse.Namespace, predictor: "Predictor[Any, Any, Any]", overrides: list[str]
) -> tuple["EvaluationData", list["Example"]]:
    from triptych.runs.evaluation import sample_examples
    from triptych.runs.evaluation_data import EvaluationData

    count = _EXAMPLES if options.examples is None else options.examples
    require(count >= 1, "--examples must be at least 1.")
    data = EvaluationData(RunFolder(options.run), predictor, overrides, own_split="validation")
    return data, list(data.counting_overlap(sample_examples(data, count)))


def save_picture(figure: Any, options: argparse.Namespace) -> Path:
    """Saves to --picture, or else in the run or the working directory, where it replaces no file of the user's."""
    from triptych.views.canvas import as_bytes
    from triptych.views.view import save_figure

    if options.picture:
        save_figure(figure, options.picture)
        return options.picture
    is_run = RunFolder(options.run).config.is_file()
    return write_own(options.run if is_run else Path(), options.picture_name, as_bytes(figure), record=is_run)


def require_not_data(picture: Path, data: str | None) -> None:
    if not (data and picture.exists()):
        return
    if picture.resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise InputError(f"{picture} is among the data, and would be replaced: choose another --picture.")
    # A table may name images outside the data's folder, so only a figure from Matplotlib is replaced.
    with suppress(OSError), Image.open(picture) as image:
        is_figure = str(image.info.get("Software")).startswith("Matplotlib")
        require(is_figure, f"{picture} is no earlier figure, and may be among the data: choose another --picture.")


def source_of(facts: dict[str, Any]) -> str:
    """Says, for a table's title, where the examples are from and how many of them were also in training."""
    seen = f", {facts['overlap']:,} also in training" if facts["overlap"] else ""
    return f"{facts['path']} ({facts['split']}{seen})"
