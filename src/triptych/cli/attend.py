import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from triptych.cli.messages import Parser, add_run_arguments
from triptych.errors import require

logger = logging.getLogger(__name__)

_MOST_LAYERS = 1000


def _parser() -> Parser:
    parser = Parser("attend", "Shows where a model's attention goes on one input, as a page or a picture.")
    add_run_arguments(parser)
    parser.add_argument(
        "input", metavar="INPUT", help="an image, a text file, the text itself, or - for standard input"
    )
    parser.add_argument(
        "-o", "--output", type=Path, action="append", required=True, help="a .html, .png or .svg file; can be repeated"
    )
    parser.add_argument("--layers", metavar="0,3-5", help="keep only these, counted from 0")
    parser.add_argument("--words", action="store_true", help="merge each word's pieces")
    parser.add_argument("--target", help="translation: follow this one in place of the model's own")
    parser.add_argument("--prefix", help="translation: put before the source, in place of the model's own")
    parser.add_argument("--encoding", "--data.encoding", help="of a text file; default: UTF-8, UTF-16 or Windows-1252")
    picture = parser.add_argument_group("for a .png or .svg")
    picture.add_argument(
        "--figure",
        choices=["attributions", "heatmap", "grid"],
        help="default: attributions for a classifier, and otherwise heatmap",
    )
    picture.add_argument("--kind", choices=["encoder", "decoder", "cross"], help="of a translator; default: cross")
    picture.add_argument("--head", type=int, help="of a heatmap; default: the mean of all")
    return parser


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)

    import triptych
    from triptych.views.view import FIGURE_SUFFIXES, require_writable, save_figure

    pictures = [path for path in options.output if path.suffix.lower() in FIGURE_SUFFIXES]
    for path in options.output:
        require_writable(path, ".html", *FIGURE_SUFFIXES)
        is_input = path.exists() and _is_file(options.input) and path.samefile(Path(options.input).expanduser())
        require(not is_input, f"{path} is also the input, and would be replaced: choose another --output.")
    for name in ("figure", "kind", "head"):
        require(pictures or getattr(options, name) is None, f"--{name} is for a picture: the page lets you choose.")
    require(options.head is None or options.figure in (None, "heatmap"), "--head is for --figure heatmap.")
    if options.kind and options.figure == "attributions":
        logger.warning("--kind has no effect: it is for --figure heatmap or grid.")
    layers = None if options.layers is None else _numbers(options.layers)
    model = triptych.load(options.run, options.device, task=options.task, trust_code=options.trust_code)
    takes_text = model.reader_type.takes_text
    item = _text(options.input, options.encoding) if takes_text else options.input
    if options.encoding and not (takes_text and (options.input == "-" or _is_file(options.input))):
        logger.warning("--encoding has no effect: the input is not a text file.")
    if options.words and not takes_text:
        logger.warning("--words has no effect: an image has no words.")
    chosen = {name: value for name in ("target", "prefix") if (value := getattr(options, name)) is not None}
    view = triptych.attend(model, item, layers=layers, **chosen)
    view = view.by_word() if options.words else view
    for path in options.output:
        if path in pictures:
            save_figure(_figure(view, options), path)
        else:
            view.save(path)
        print(path)


def _figure(view: Any, options: Any) -> Any:
    view.attention.map(options.kind)  # Refuses a kind that the model lacks, whatever the figure.
    if options.figure == "attributions":
        return view.attributions()
    if options.figure == "grid":
        return view.grid(options.kind)
    is_heatmap = options.figure or options.kind or options.head is not None
    return view.heatmap(options.kind, head=options.head) if is_heatmap else view.figure()


def _numbers(text: str) -> list[int]:
    ranges = [re.fullmatch(r"\s*(\d+)(?:\s*-\s*(\d+))?\s*", part) for part in text.split(",")]
    ends = [(int(match[1]), int(match[2] or match[1])) for match in ranges if match]
    is_valid = len(ends) == len(ranges) and all(first <= last < _MOST_LAYERS for first, last in ends)
    require(is_valid, f"--layers takes numbers from 0, as in 0,3-5, and not {text!r}.")
    return [layer for first, last in ends for layer in range(first, last + 1)]


def _text(given: str, encoding: str | None) -> str:
    from triptych.data.files.kinds import is_table, is_text_file
    from triptych.data.text import decode_lines, read_document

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
    # Unlike Path's, this is False for a sentence that is too long to be a name.
    return os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113
