"""Results go to standard output; progress and warnings to standard error. A user's text is never read as markup."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table


def quieten_libraries() -> Callable[[], None]:
    """Hides Lightning's banners, and its advice on things that the batch plan and checkpoints already see to.

    The function that it returns shows the banners again.
    """
    levels = dict.fromkeys(["lightning", "lightning.pytorch", "lightning.fabric"], logging.WARNING)
    levels["lightning.fabric.strategies.launchers.subprocess_script"] = logging.INFO  # It says why it kills the ranks.
    before = {name: logging.getLogger(name).level for name in levels}

    def set_levels(levels: dict[str, int]) -> None:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)

    set_levels(levels)
    for advice in (
        "does not have many workers",
        "smaller than the logging interval",
        "your dataloader is not resumable",
        "sync_dist=True",
        "The `srun` command is available",
        "callbacks used to create the checkpoint",
        "LeafSpec",
        "find_unused_parameters=True was specified",
        # DDP warns of this for an image stem's convolutions, whose strides differ only in dimensions of size 1.
        "Grad strides do not match",
    ):
        warnings.filterwarnings("ignore", f"(?s).*{advice}")
    return lambda: set_levels(before)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        marks = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "red")}
        prefix, style = marks.get(record.levelno, ("", None))
        errors.print(prefix + printable(record.getMessage()), style=style)


output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def printable(text: object, limit: int | None = None) -> str:
    """Returns the text as one line, without control characters that a terminal would act on."""
    line = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", str(text))
    return line if limit is None or len(line) <= limit else f"{line[: limit - 1]}…"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(printable(name), overflow="fold")
    for row in rows:
        table.add_row(*(printable("" if cell is None else cell, 160) for cell in row))
    output.print(f"\n{printable(title)}" if title else "", style="bold")
    # A log file has no width of its own, and rich would assume 80 columns.
    Console(markup=False, emoji=False, highlight=False, width=None if output.is_terminal else 160).print(table)


@contextmanager
def showing_messages() -> Iterator[None]:
    """Prints Triptych's notes and warnings, each as one line."""
    logger, handler = logging.getLogger("triptych"), _Handler()
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
