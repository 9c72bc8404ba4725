"""What `deletion` and `heads` share: a model, some of its examples, and where the result goes."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.cli.configs import quieten_libraries
from triptych.cli.messages import Parser, add_run_arguments
from triptych.errors import require

if TYPE_CHECKING:
    from triptych.experiment.evaluation_data import EvaluationData


def examination_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.epilog = "New data takes the reading options of training, such as --data.label_column."
    add_run_arguments(parser)
    parser.add_argument("--data.path", dest="path", metavar="PATH", help="default: the run's validation split")
    parser.add_argument("--examples", type=int, default=200, metavar="N", help="drawn at random; default: 200")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="a .png or .svg; default: in the run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", default="auto", help="cpu, cuda, mps or auto")
    return parser


def open_examination(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, Any, "EvaluationData"]:
    options, overrides = parser.parse_known_args(arguments)
    for flag in overrides:
        require(not flag.startswith("--") or flag.startswith("--data."), f"{flag} is not an option of `{parser.prog}`.")
    require(options.examples >= 1, "--examples must be at least 1.")

    import triptych
    from triptych.experiment.evaluation_data import EvaluationData
    from triptych.runs.folder import RunFolder
    from triptych.views.view import FIGURE_SUFFIXES, require_writable

    quieten_libraries()
    folder = RunFolder(options.run)
    name = "-".join(filter(None, [parser.prog.split()[-1], options.task])) + ".png"
    options.picture = require_writable(
        options.picture or (folder.path / name if folder.config.is_file() else Path(name)), *FIGURE_SUFFIXES
    )
    predictor = triptych.load(options.run, options.device, task=options.task, trust_code=options.trust_code)
    flags = [*overrides, *([f"--data.path={options.path}"] * bool(options.path))]
    return options, predictor, EvaluationData(folder, predictor, flags, own_split="validation")
