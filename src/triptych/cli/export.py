import logging
from pathlib import Path

from triptych.cli.messages import Parser, add_run_arguments, command_line

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser("export", "Writes a run's best model to a folder that needs neither the run nor its data.")
    add_run_arguments(parser, device=False)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=["safetensors", "onnx", "transformers"],
        default="safetensors",
        help="onnx adds model.onnx, for classifiers; transformers writes a model of that library",
    )
    options = parser.parse_args(arguments)

    from triptych.inference.export import export_model

    formats = {name: options.format == name for name in ("onnx", "transformers")}
    export_model(options.run, options.folder, **formats, task=options.task, trust_code=options.trust_code)
    print(options.folder)
    if formats["transformers"]:
        logger.info(f"{options.folder / 'README.md'} shows how to use it.")
    else:
        logger.info(f"Use it with: {command_line('predict', options.folder)} INPUT")
