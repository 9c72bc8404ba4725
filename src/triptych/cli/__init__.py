"""The `triptych` command. Each subcommand is a module with a `main(arguments)`, imported only when it is run."""

import argparse
import atexit
import gc
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from triptych._support.version import __version__

COMMANDS = {
    "train": "train a model, or resume a run",
    "data": "show what is read from a data set, without training",
    "evaluate": "score a run on its test split or on new data",
    "predict": "translate, classify or continue files, folders or standard input",
    "passkey": "test whether a language model finds a number in a long text",
    "attend": "see where attention goes on one input, as a page or a picture",
    "patch": "find which activations carry an answer, by moving them between two inputs",
    "lens": "read the answer from each layer, with each head's direct share in it",
    "deletion": "test whether what attention points at matters to a classifier",
    "heads": "measure each head, and what is lost without it",
    "ablate": "compare variants across tasks and seeds",
    "bench": "give a verdict on an attention mechanism: probes, real tasks and cost",
    "convert": "give a trained model other mixers, and teach it to answer as before",
    "export": "write a run's model to a folder of its own, or for another library",
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="triptych",
        description="One attention core for translation, documents, images and language modelling.",
        epilog="Start with: triptych train --config vit.yaml",
    )
    parser.add_argument("--version", action="version", version=f"triptych {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(arguments[:1] or ["--help"]).command

    from triptych.cli.messages import reporting_errors

    with _fewer_full_collections(), reporting_errors():
        importlib.import_module(f"triptych.cli.{command}").main(arguments[1:])


@contextmanager
def _fewer_full_collections() -> Iterator[None]:
    """Importing torch and Lightning makes millions of lasting objects, and each full collection walks them all."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
