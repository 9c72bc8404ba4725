"""Looking at files with few calls of `stat`, which on a network file system is a round trip each."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class _ListedPath(type(Path())):  # type: ignore[misc]
    """A path that keeps what the listing said of it. A path that is derived from it asks the system again."""

    entry: os.DirEntry[str] | None = None

    def is_dir(self, **options: Any) -> bool:
        if self.entry:
            with contextlib.suppress(OSError):  # Path knows which errors mean no.
                return self.entry.is_dir(**options)
        return super().is_dir(**options)

    def stat(self, **options: Any) -> os.stat_result:
        # On Windows, a listing lacks the file's identity, and its times may be out of date.
        return self.entry.stat(**options) if self.entry and os.name == "posix" else super().stat(**options)


def list_folder(folder: Path) -> Iterator[Path]:
    """As `iterdir`, but each path's `is_dir` is free, and its `stat` is that of the first time it was asked."""
    parent = _ListedPath(folder)
    with os.scandir(folder) as entries:
        for entry in entries:
            path = parent / entry.name
            path.entry = entry
            yield path


def file_version(file: Path) -> bytes:
    """Changes when a file of the user's does, at the cost of one `stat` unless it is a link."""
    facts: list[object] = [file.absolute()]
    with contextlib.suppress(OSError, ValueError):  # A missing file is for the reader to report.
        if stat.S_ISLNK((status := file.stat(follow_symlinks=False)).st_mode):
            facts.append(file.readlink())
            status = file.stat()
        # The change time moves even when a tool puts the modification time back.
        facts += status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ascii(list(map(str, facts))).encode()
