"""What `attend`, `patch` and `lens` share: inputs that are typed on the command line, and files to write."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triptych.cli.messages import Parser, add_run_arguments
from triptych.errors import require

logger = logging.getLogger(__name__)

INPUT_HELP = "an image, a text file, the text itself, or - for standard input"


def add_input_arguments(parser: Parser, target: str, **inputs: str) -> None:
    add_run_arguments(parser)
    for name, purpose in inputs.items():
        parser.add_argument(name, metavar=name.upper(), help=purpose)
    parser.add_argument("--target", help=f"translation: {target}")
    parser.add_argument("--prefix", help="translation: put before the source, in place of the model's own")
    parser.add_switch("--bos", "language model: put the token that starts a document before the prompt")
    parser.add_argument("--encoding", "--data.encoding", help="of a text file; default: UTF-8, UTF-16 or Windows-1252")


def add_answer_arguments(parser: Parser, answer: str, against: str) -> None:
    parser.add_argument("--answer", help=f"the class or token to follow; default: {answer}")
    parser.add_argument("--against", help=f"the one whose logit is taken from the answer's; default: {against}")
    parser.add_argument("-o", "--output", type=Path, action="append", default=[], help="a .png or .svg figure")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def require_outputs(paths: Sequence[Path], inputs: Sequence[str], *suffixes: str) -> None:
    from triptych.views.view import require_writable

    for path in paths:
        require_writable(path, *suffixes)
        is_input = path.exists() and any(
            _is_file(given) and path.samefile(Path(given).expanduser()) for given in inputs
        )
        require(not is_input, f"{path} is also the input, and would be replaced: choose another --output.")


def read_inputs(model: Any, inputs: Sequence[str], encoding: str | None) -> list[str]:
    """Returns each input as a text or, for a model of images, as its path."""
    takes_text = model.reader_type.takes_text
    require(inputs.count("-") <= 1, "Only one input can come from standard input.")
    if encoding and not (takes_text and any(given == "-" or _is_file(given) for given in inputs)):
        logger.warning("--encoding has no effect: the input is not a text file.")
    return [_text(given, encoding) if takes_text else given for given in inputs]


def given_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {
        name: value for name in ("target", "prefix", "bos", *names) if (value := getattr(options, name)) is not None
    }


def save_figures(view: Any, paths: Sequence[Path]) -> None:
    from triptych.views.view import save_figure

    for path in paths:
        save_figure(view.figure(), path)
        logger.info(f"Figure: {path}")


def _text(given: str, encoding: str | None) -> str:
    from triptych.data.files.kinds import is_table, is_text_file
    from triptych.data.files.text import decode_lines, read_document

    if given == "-":
        return "\n".join(decode_lines(sys.stdin.buffer, "Standard input", encoding or "utf-8"))
    if not _is_file(given):
        looks_like_a_path = re.fullmatch(r"\S+\.[A-Za-z]{2,7}|\S*[/\\]\S*", given)
        require(not looks_like_a_path, f"{given} is not a file. If it is the text itself, pipe it in, and give -.")
        return given
    path = Path(given).expanduser()
    require(is_text_file(path) and not is_table(path), f"{path} is not plain text: give one text, or a file of it.")
    return read_document(path, encoding)


def _is_file(given: str) -> bool:
    # Path.is_file would raise an error for a sentence that is too long to be a file's name.
    return os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113
