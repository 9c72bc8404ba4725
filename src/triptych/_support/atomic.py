"""Writes files so that a crash or a full disk leaves the previous version whole."""

import contextlib
import os
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_RETRIES = 10 if os.name == "nt" else 0
"""Windows cannot replace an open file, and a virus scanner or an indexer opens each new file for a moment."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` once the block has ended and its bytes are on disk.

    An existing file keeps its permissions, and a symbolic link its target. A pipe or a device is written to directly.
    """
    try:
        with _stream(path) if is_stream(path) else _write_then_rename(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def is_stream(path: Path) -> bool:
    """Tells whether `path` is a pipe, a device, or the file that standard output or error already goes to."""
    return path.exists() and not path.is_dir() and (not path.is_file() or _descriptor(path) is not None)


def _descriptor(path: Path) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # It may be closed.
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _stream(path: Path) -> BinaryIO:
    # Opening /dev/stdout again would empty a file that the shell appends to.
    descriptor = _descriptor(path)
    return path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")


@contextlib.contextmanager
def _write_then_rename(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(6)}.partial")
    old = path.stat() if os.path.lexists(path) else None
    mode = stat.S_IMODE(old.st_mode) if old else 0o666
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        try:
            if old and os.name == "posix":
                # Only root may give a file away, and some file systems have neither owners nor modes.
                for owner in (-1, old.st_uid):
                    with contextlib.suppress(OSError):
                        os.fchown(file.fileno(), owner, old.st_gid)
                with contextlib.suppress(OSError):
                    os.fchmod(file.fileno(), mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()  # Windows cannot rename or remove an open file.
            _replace(partial, path)
        finally:
            with contextlib.suppress(OSError):
                file.close()
            with contextlib.suppress(OSError):
                partial.unlink()


def _replace(new: Path, old: Path) -> None:
    for _ in range(_RETRIES):
        with contextlib.suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(0.1)
    new.replace(old)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def remove_leftovers(folder: Path) -> None:
    """Deletes the partial files that a killed process left. Only the holder of the folder's lock may call this."""
    for file in folder.rglob(f".*.{'[0-9a-f]' * 12}.partial"):
        file.unlink()
