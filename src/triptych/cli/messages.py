"""How commands speak: one line for a warning, and one line and a non-zero exit for an error."""

import argparse
import io
import logging
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from triptych._support.terminal import showing_messages
from triptych.errors import InputError

logger = logging.getLogger("triptych")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, *, add_help: bool = True) -> None:
        super().__init__(f"triptych {command}", description=description, allow_abbrev=False, add_help=add_help)

    def add_switch(self, name: str, purpose: str) -> None:
        """Adds a flag that is None unless it is given, so that a model which does not take it can refuse it."""
        self.add_argument(name, action="store_true", default=None, help=purpose)

    def parse_with_data_options(self, arguments: list[str], *others: str) -> tuple[argparse.Namespace, list[str]]:
        options, overrides = self.parse_known_args(arguments)
        for flag in overrides:
            if flag.startswith("--") and not flag.startswith(("--data.", *others)):
                raise InputError(f"{flag} is not an option of `{self.prog}`.")
        if options.path is not None:
            overrides.append(f"--data.path={options.path}")
        return options, overrides

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def add_run_arguments(parser: Parser, *, device: bool = True, task: bool = True) -> None:
    """Adds the arguments that every command which opens a trained model has."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a run, an export, or a Hugging Face id or folder")
    if task:
        parser.add_argument("--task", help="which of a joint run's models")
    parser.add_argument("--trust_code", action="store_true", help="allow importing the code that the model names")
    if device:
        parser.add_argument("--device", default="auto", help="cpu, cuda, mps or auto")


@contextmanager
def reporting_errors() -> Iterator[None]:
    with showing_messages(), _exiting_on_errors():
        yield


@contextmanager
def _exiting_on_errors() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # On Windows, a redirected stream is otherwise not UTF-8.
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has closed the pipe, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        logger.error(describe(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def command_line(*arguments: object) -> str:
    """Spells a triptych command that runs as typed, even if this environment is not activated."""
    script, on_path = shutil.which("triptych", path=sysconfig.get_path("scripts")), shutil.which("triptych")
    if script and on_path and Path(script).samefile(on_path):
        program = ["triptych"]
    elif script:
        program = [_relative_if_below_cwd(script)]
    else:
        program = [
            _relative_if_below_cwd(sys.executable),
            "-m",
            "src" if Path("src/train.py").is_file() else "triptych",
        ]
    words = [*program, *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _relative_if_below_cwd(path: str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path.cwd() in Path(path).parent.parents else path
