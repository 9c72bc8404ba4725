import argparse
import itertools
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych._support.places import SAMPLES
from triptych.cli.messages import Parser, add_run_arguments, command_line
from triptych.errors import InputError, require

if TYPE_CHECKING:
    from triptych.models.predictor import Predictor

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser("export", "Writes a run's best model to a folder that needs neither the run nor its data.")
    add_run_arguments(parser, device=False)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=["safetensors", "onnx", "ctranslate2", "transformers"],
        default="safetensors",
        help="onnx adds model.onnx, for classifiers; ctranslate2 is a fast engine for translators and language "
        "models; transformers writes a model of that library",
    )
    parser.add_switch("--int8", "with ctranslate2 or onnx: 8-bit weights: smaller, faster on a CPU, and less exact")
    parser.add_argument(
        "--compare_on",
        metavar="INPUT",
        help="with ctranslate2 or --int8: compare with the original on these inputs, as predict reads them; "
        "default: the run's own data, or else a shipped sample",
    )
    options = parser.parse_args(arguments)
    require(not options.int8 or options.format in ("onnx", "ctranslate2"), "--int8 needs --format ctranslate2 or onnx.")
    is_for_engine = options.int8 or options.format == "ctranslate2"
    require(is_for_engine or options.compare_on is None, "--compare_on needs --format ctranslate2, or --int8.")

    from triptych.export.exporting import export_model

    flags = {"int8": bool(options.int8), "task": options.task, "trust_code": options.trust_code}
    export_model(options.run, options.folder, options.format, partial(_compared_inputs, options), **flags)
    print(options.folder)
    if options.format == "transformers":
        logger.info(f"{options.folder / 'README.md'} shows how to use it.")
    else:
        logger.info(f"Use it with: {command_line('predict', options.folder)} INPUT")


def _compared_inputs(options: argparse.Namespace, model: "Predictor[Any, Any, Any]") -> tuple[list[Any], str]:
    from triptych.models.engines import COMPARED
    from triptych.storage.run_folder import RunFolder

    def read(path: object, column: str | None = None) -> list[Any]:
        items = model.reader_type(model.description, lambda _: None, column).open([str(path)]).items
        filled = (value for value, *_ in items if (value.strip() if isinstance(value, str) else value is not None))
        return list(itertools.islice(filled, COMPARED))

    if options.compare_on is not None:
        try:
            return read(options.compare_on), "the given inputs"
        except InputError as error:
            raise InputError(f"--compare_on takes no reading options, and cannot read this file: {error}") from error
    if (run := RunFolder(options.run)).config.is_file():
        from triptych.runs.evaluation import sample_examples
        from triptych.runs.evaluation_data import EvaluationData

        for split, name in {"validation": "validation data", "train": "training data"}.items():
            with suppress(InputError):
                examples = sample_examples(EvaluationData(run, model, [], own_split=split), COMPARED)
                return [example.input for example in examples], name
    try:
        inputs = read(SAMPLES / model.sample[0], model.sample[1])
    except InputError as error:
        raise InputError("The export is compared with the original: give some inputs as --compare_on.") from error
    logger.info("The model has no data here, so a shipped sample stands in: give your own as --compare_on.")
    return inputs, "a shipped sample"
