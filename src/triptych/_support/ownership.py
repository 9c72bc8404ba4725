"""Tells the files that Triptych wrote from the user's, so that it replaces and reads the right ones."""

import hashlib
import itertools
import logging
import os
from pathlib import Path

from triptych._support import atomic
from triptych._support.folders import list_folder

logger = logging.getLogger(__name__)

RUN_HEADER = "# The complete config of a Triptych run. Training from it repeats the run in a new folder.\n"
RECORD = ".triptych-files"
"""This file lists the hash and name of each picture and example written, so an edited one counts as the user's."""
RUN_FILES = ("config.yaml", "metrics.csv", "results.json", "leak.json")
RUN_FOLDERS = ("checkpoints", "model", "origin", "attention", "wandb")


def is_stored_run(path: Path) -> bool:
    """Tells whether a run wrote this config file, rather than the user."""
    return path.is_file() and path.read_bytes().startswith(RUN_HEADER.strip().encode())


def write_own(folder: Path, name: str, content: bytes | dict[str, bytes], *, record: bool = True) -> Path:
    """Writes a file, or a folder of files, and returns its path. If `name` is the user's, a number is added to it."""
    wanted, known = folder / name, _recorded(folder)
    for number in itertools.count(1):
        path = wanted.with_stem(f"{wanted.stem}_{number}") if number > 1 else wanted
        files = {path / key: value for key, value in content.items()} if isinstance(content, dict) else {path: content}
        lines = {_record_line(folder, file, value) for file, value in files.items()}
        if not os.path.lexists(path) or _is_recorded(known | lines, folder, path):
            break
    for file, value in files.items():
        file.parent.mkdir(exist_ok=True)
        with atomic.replacing(file) as opened:
            opened.write(value)
    if record:
        with (folder / RECORD).open("ab") as opened:
            opened.writelines(line + b"\n" for line in sorted(lines - known))
    if path != wanted:
        logger.info(f"{wanted} may be yours, so it is kept, and {path.name} is written beside it.")
    return path


def is_own(path: Path) -> bool:
    """Tells whether `write_own` wrote this file or folder, and nobody has changed it since."""
    return _is_recorded(_recorded(path.parent), path.parent, path)


def without_runs(folder: Path) -> list[Path]:
    """Lists a folder without what runs wrote, so that a run inside a data folder does not become data."""
    entries = list(list_folder(folder))
    if is_stored_run(folder / RUN_FILES[0]):
        entries = [entry for entry in entries if not _belongs_to_run(entry)]
    return [entry for entry in entries if not _holds_only_runs(entry)]


def _belongs_to_run(entry: Path) -> bool:
    if entry.name in (*RUN_FILES, *RUN_FOLDERS):
        return True
    # Early runs kept no record.
    return is_own(entry) if (entry.parent / RECORD).exists() else entry.name.startswith(("examples", "confusion"))


def _holds_only_runs(folder: Path) -> bool:
    if not folder.is_dir() or folder.is_symlink() or not os.access(folder, os.R_OK | os.X_OK):
        return False
    is_run, found = is_stored_run(folder / RUN_FILES[0]), (folder / RECORD).exists()
    for entry in list_folder(folder):
        if not entry.name.startswith("."):
            if not ((is_run and _belongs_to_run(entry)) or _holds_only_runs(entry)):
                return False
            found = True
    return found


def _recorded(folder: Path) -> set[bytes]:
    return set((folder / RECORD).read_bytes().splitlines()) if (folder / RECORD).is_file() else set()


def _record_line(folder: Path, file: Path, content: bytes) -> bytes:
    return os.fsencode(f"{hashlib.sha256(content).hexdigest()} {file.relative_to(folder).as_posix()}")


def _is_recorded(lines: set[bytes], folder: Path, path: Path) -> bool:
    """Tells whether the record's `lines` list this file, or every file of this folder, with its present content."""
    names = {line.partition(b" ")[2] for line in lines}
    files = list(path.iterdir()) if path.is_dir() and not path.is_symlink() else [path]
    return bool(files) and all(
        os.fsencode(file.relative_to(folder).as_posix()) in names
        and file.is_file()
        and not file.is_symlink()
        and _record_line(folder, file, file.read_bytes()) in lines
        for file in files
    )
