"""What `ablate` and `bench` share: the options that say where runs go, and printing the outcome."""

import argparse
import itertools
import json
import logging
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from triptych._support.terminal import output, print_table, printable, quieten_libraries
from triptych.cli.messages import Parser

if TYPE_CHECKING:
    from triptych.studies.executors import Executor
    from triptych.studies.report import Report, Table

logger = logging.getLogger(__name__)


def factors(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"it takes multiples of the learning rate, as in 0.3,1,3, not {text}"
        ) from None


def parse_study(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Adds the shared options, and returns them with the flags of settings."""
    parser.epilog = (
        "Any other setting, such as --model.core.dropout 0, applies to every run. Repeat the command to continue."
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once; default: one for each GPU or core")
    parser.add_argument("--executor", choices=["local", "slurm"], default="local", help="slurm submits a job array")
    parser.add_argument(
        "--slurm", action="append", default=[], metavar="KEY=VALUE", help="an option of sbatch, for each run's job"
    )
    parser.add_argument("--json", action="store_true", help="print report.json in place of the tables")
    parser.add_argument("--trust_code", action="store_true", help="allow importing the code that a stored run names")
    own, overrides, remaining = [], [], iter(arguments)
    for argument in remaining:  # A setting's value must not be taken for a positional argument.
        if re.match(r"--(\w+\.|seed_everything\b)", argument):
            overrides += [argument] if "=" in argument else [argument, *itertools.islice(remaining, 1)]
        else:
            own.append(argument)
    options, others = parser.parse_known_intermixed_args(own)
    return options, overrides + others


def run_and_print(
    options: argparse.Namespace,
    run: Callable[["Executor"], tuple["Report", Path]],
    tables: Callable[["Report"], Iterable["Table"]],
) -> None:
    from triptych.studies.executors import choose_executor
    from triptych.studies.formats import SUFFIXES
    from triptych.training.ranks import Interrupted

    quieten_libraries()
    try:
        report, stem = run(choose_executor(options.executor, options.jobs, options.slurm))
    except Interrupted as stop:
        logger.info("Stopped. Repeat the command to continue the study.")
        sys.exit(128 + stop.signal_number)
    if options.json:
        print(json.dumps(json.loads(stem.with_suffix(".json").read_bytes()), ensure_ascii=False))
    else:
        for table in tables(report):
            print_table(table.header, table.rows, table.title)
            for note in table.notes:
                output.print(printable(note))
        names = f"{stem.name}.{', .'.join(SUFFIXES)}"
        output.print(f"\n{report.method}\nSaved: {names} and the figures in {printable(stem.parent)}")
    for trial, why in report.failures.items():
        logger.error(f"{trial}: {why}")
    if report.failures:
        sys.exit(1)
