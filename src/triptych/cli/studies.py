"""What `ablate` and `bench` share: the options that say where runs go, and printing the outcome."""

import argparse
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from triptych._support.terminal import output, print_table, printable
from triptych.cli.messages import Parser
from triptych.errors import Interrupted

if TYPE_CHECKING:
    from triptych.studies.report import Report, Table

logger = logging.getLogger(__name__)


def factors(text: str) -> list[float]:
    return _numbers(text, "multiples of the learning rate, as in 0.3,1,3")


def sizes(text: str) -> list[float]:
    return _numbers(text, "multiples of the width, as in 1,2,4")


def _numbers(text: str, wanted: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"it takes {wanted}, not {text}") from None


def true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"it takes true or false, not {text}")
    return text.lower() == "true"


def add_seeds(parser: Parser, first: str, most: str) -> None:
    parser.add_argument(
        "--seeds", type=int, metavar="N", help=f"in the first round, or alone, in all; default: {first}"
    )
    parser.add_argument(
        "--max_seeds", type=int, metavar="N", help=f"an open comparison gets more, up to so many; default: {most}"
    )


def parse_study(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Adds the options of every study, and returns the parsed options and the flags that override settings."""
    parser.epilog = (
        "Any other setting, such as --model.core.dropout 0, applies to every run. Repeat the command to continue."
    )
    parser.add_argument(
        "--sizes", type=sizes, default=[], metavar="1,2,4", help="compare at each size, and say how the gaps change"
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once; default: one for each GPU or core")
    parser.add_argument("--executor", choices=["local", "slurm"], default="local", help="slurm submits a job array")
    parser.add_argument(
        "--slurm", action="append", default=[], metavar="KEY=VALUE", help="an option of sbatch, for each run's job"
    )
    parser.add_argument("--json", action="store_true", help="print report.json in place of the tables")
    parser.add_argument("--trust_code", action="store_true", help="allow importing the code that a stored run names")
    return split_overrides(parser, arguments)


def split_overrides(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    own, overrides, remaining = [], [], iter(arguments)
    for argument in remaining:  # A setting's value must not be taken for a positional argument.
        if re.match(r"--(\w+\.|seed_everything\b|size\b)", argument):
            overrides += [argument] if "=" in argument else [argument, *itertools.islice(remaining, 1)]
        else:
            own.append(argument)
    options, others = parser.parse_known_intermixed_args(own)
    return options, overrides + others


@contextmanager
def exiting_on_a_signal() -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        logger.info("Stopped. Repeat the command to continue the study.")
        sys.exit(128 + stop.signal_number)


def print_report(report: "Report", stem: Path, tables: Iterable["Table"], *, as_json: bool) -> None:
    """Prints the report or report.json, and exits with 1 if a run has failed. `stem` is the report's path."""
    from triptych.studies.report import SUFFIXES

    if as_json:
        print(json.dumps(json.loads(stem.with_suffix(".json").read_bytes()), ensure_ascii=False))
    else:
        _print_conclusion(report)
        for table in tables:
            print_table(table.header, table.rows, table.title)
            for note in table.notes:
                output.print(printable(note))
        _print_cautions(report)
        names = f"{stem.name}.{', .'.join(SUFFIXES)}"
        output.print(f"\n{report.method}\nSaved: {names} and the figures in {printable(stem.parent)}")
    for trial, why in report.failures.items():
        logger.error(f"{trial}: {why}")
    if report.failures:
        sys.exit(1)


def _print_conclusion(report: "Report") -> None:
    output.print(f"\n{printable(report.headline)}", style="bold")
    output.print(report.scope)
    for tally, lines in report.conclusion.items():
        output.print("\n    ".join(map(printable, [tally, *lines])))


def _print_cautions(report: "Report") -> None:
    for advice in report.cautions:
        said = [advice.text] * (not advice.is_warning)  # A warning has been logged already.
        if said := said + [f"{advice.purpose}:"] * bool(advice.command):
            output.print(f"\n{printable(' '.join(said))}")
        if advice.command:
            output.print(f"    {printable(advice.command)}", soft_wrap=True)
