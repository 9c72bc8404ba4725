"""Inspects files with few calls of `stat`, since each is a round trip on a network file system."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class _ListedPath(type(Path())):  # type: ignore[misc]
    """A path that remembers its directory entry. Paths derived from it ask the file system again."""

    entry: os.DirEntry[str] | None = None

    def is_dir(self, **options: Any) -> bool:
        if self.entry:
            with contextlib.suppress(OSError):  # On an error, Path.is_dir decides whether to raise it.
                return self.entry.is_dir(**options)
        return super().is_dir(**options)

    def stat(self, **options: Any) -> os.stat_result:
        # On Windows, a listing lacks the file's identity, and its times may be out of date.
        return self.entry.stat(**options) if self.entry and os.name == "posix" else super().stat(**options)


def list_folder(folder: Path) -> Iterator[Path]:
    """Works like `iterdir`, but each path answers `is_dir` from the listing, and caches its first `stat`."""
    parent = _ListedPath(folder)
    with os.scandir(folder) as entries:
        for entry in entries:
            path = parent / entry.name
            path.entry = entry
            yield path


def file_version(file: Path) -> bytes:
    """Returns a fingerprint that changes when the file does. It costs one `stat`, unless the file is a link."""
    facts: list[object] = [file.absolute()]
    with contextlib.suppress(OSError, ValueError):  # The reader reports a missing file later.
        if stat.S_ISLNK((status := file.stat(follow_symlinks=False)).st_mode):
            facts.append(file.readlink())
            status = file.stat()
        # The change time moves even when a tool puts the modification time back.
        facts += status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ascii(list(map(str, facts))).encode()
