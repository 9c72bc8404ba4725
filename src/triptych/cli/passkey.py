import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from triptych._support.terminal import output, print_table
from triptych.api.language import passkey
from triptych.cli.diagnostics import save_picture
from triptych.cli.messages import Parser, add_run_arguments

logger = logging.getLogger(__name__)


def passkey_parser() -> Parser:
    parser = Parser("passkey", "Tests whether a language model finds a number that is hidden in a long text.")
    add_run_arguments(parser, task=False)
    parser.add_argument("--lengths", type=_list_of(int), metavar="A,B", help="in tokens; default: around the trained")
    parser.add_argument("--depths", type=_list_of(float), metavar="A,B", help="from 0, the start, to 1; default: five")
    parser.add_argument("--samples", type=int, default=10, metavar="N", help="keys in each cell; default: 10")
    parser.add_argument("--seed", type=int, default=0, help="of the keys; default: 0")
    parser.add_argument("--batch_size", type=int, help="changes speed and memory")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="a .png or .svg; default: in the run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(picture_name="passkey.png")
    return parser


def _list_of(kind: type) -> Callable[[str], list[Any]]:
    def numbers(text: str) -> list[Any]:
        return [kind(part) for part in text.strip("[]").split(",")]

    return numbers


def main(arguments: list[str]) -> None:
    options = passkey_parser().parse_args(arguments)

    from triptych.views.passkey import passkey_figure
    from triptych.views.view import FIGURE_SUFFIXES, require_writable

    if options.picture:
        require_writable(options.picture, *FIGURE_SUFFIXES)
    names = "lengths", "depths", "samples", "seed", "device", "batch_size", "trust_code"
    report = passkey(options.run, **{name: getattr(options, name) for name in names})
    if options.json:
        print(json.dumps(report))
    else:
        _print(report)
    logger.info(f"Picture: {save_picture(passkey_figure(report), options)}")


def _print(report: dict[str, Any]) -> None:
    rows = [
        [f"{depth:.0%}", *(f"{share:.0%} ({loss:.1f})" for share, loss in zip(shares, losses, strict=True))]
        for depth, shares, losses in zip(report["depths"], report["accuracy"], report["loss"], strict=True)
    ]
    title = f"Keys found, of {report['samples']:,}, by length. The model's own is {report['trained_length']:,} tokens"
    print_table(["depth", *(f"{length:,}" for length in report["lengths"])], rows, title)
    output.print("\nIn brackets is the key's loss in nats. A guess among all five-digit numbers has 11.4.")
