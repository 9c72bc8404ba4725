"""Caches prepared data on disk, and reuses it as long as its files and options are unchanged."""

import errno
import gc
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from triptych._support.folders import file_version
from triptych._support.places import cache_root
from triptych.data.shards import RECEIPTS, SHARDS, Seal, sealed_shards
from triptych.errors import InputError

logger = logging.getLogger(__name__)

_SEALS = ".checksums.json"
_LAYOUT = 8
"""Raise it when preparation gives other files for the same input."""
_BYTES_ALWAYS_CHECKED = 1 << 30
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def cache_key(settings: Any, files: Iterable[Path] = ()) -> str:
    digest = hashlib.sha256(json.dumps([_LAYOUT, settings], sort_keys=True).encode())
    for file in files:
        digest.update(file_version(file))
    return digest.hexdigest()[:24]


@contextmanager
def naming_the_cache() -> Iterator[None]:
    """Turns a failure to write the cache into one line. A failure to read the user's data passes through."""
    try:
        yield
    except OSError as error:
        root, place = cache_root(), Path(str(error.filename))
        if error.errno not in _DISK_ERRORS and not place.is_relative_to(root) and place not in root.parents:
            raise
        raise InputError(
            f"The cache in {root} cannot be written ({error.strerror}): make room there, or set TRIPTYCH_CACHE to "
            "another folder."
        ) from error


def intact_folder(key: str) -> Path | None:
    """Returns the cache entry if it exists and is undamaged. In a large one, only modified files are read to check."""
    folder = cache_root() / "prepared" / key
    try:
        seals = {name: Seal(*seal) for name, seal in json.loads((folder / _SEALS).read_bytes()).items()}
        is_small = sum(seal.size for seal in seals.values()) <= _BYTES_ALWAYS_CHECKED
        sealed_at = 0 if is_small else (folder / _SEALS).stat().st_mtime_ns
        is_intact = seals.keys() == _files(folder) and all(
            seals[name].holds(folder / name, sealed_at) for name in seals
        )
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return folder if is_intact else None


@naming_the_cache()
def cached_folder(key: str, build: Callable[[Path], None], source: str | None = None) -> Path:
    """Returns the cache entry for `key`, and calls `build` to fill it if it is missing or damaged.

    Among several processes, one builds and the others wait. A failed build leaves its finished shards to the next one
    with the same `source`, whose files may have been mended.
    """
    if found := intact_folder(key):
        return found
    folder = cache_root() / "prepared" / key
    partial = folder.with_name(f"{source or key}.partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), FileLock(f"{partial}.lock"):
        if not intact_folder(key):
            if (folder / _SEALS).exists():
                logger.warning(f"The cache entry {folder} is damaged, so it is made again.")
            _remove(folder)
            _keep_only_shards(partial)
            partial.mkdir(exist_ok=True)
            try:
                build(partial)
                known = sealed_shards(partial)
                seals = {name: known.get(name) or Seal.of(partial / name) for name in sorted(_files(partial))}
                (partial / _SEALS).write_text(json.dumps(seals), encoding="utf-8")
                gc.collect()  # Windows cannot rename a folder while a file in it is memory-mapped.
                partial.rename(folder)
                _remove(folder / RECEIPTS)
            finally:
                with suppress(OSError):
                    _keep_only_shards(partial)
    return folder


def _files(folder: Path) -> set[str]:
    paths = (Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names)
    return {path.as_posix() for path in paths if path.parts[0] not in (_SEALS, RECEIPTS)}


def _keep_only_shards(partial: Path) -> None:
    if not any((partial / RECEIPTS).glob("*.json")):
        _remove(partial)
    for path in partial.glob("*"):
        if path.name not in (SHARDS, RECEIPTS):
            _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
