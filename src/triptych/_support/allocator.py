"""Tunes glibc's malloc, which by default returns large blocks at once, so that each CPU step faults them in again."""

import ctypes
import mmap
import platform
from functools import cache
from pathlib import Path

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_WORTH_RELEASING = 64 << 20
_resident_after_release = 0


@cache
def keep_some_freed_memory() -> None:
    """Lets malloc reuse freed blocks under 32 MB, and hold up to 256 MB.

    The limits are modest because Triptych may be a library in someone else's program.
    """
    if _LIBC:
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 256 << 20)


def keep_all_freed_memory() -> None:
    keep_some_freed_memory()  # It is cached, so a later call cannot undo the settings below.
    if _LIBC:
        _LIBC.mallopt(_MMAP_MAX, 0)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Hands free pages back, unless the process has hardly grown. A small model would only fault them in again."""
    global _resident_after_release
    if _LIBC and not 0 < _resident_bytes() < _resident_after_release + _WORTH_RELEASING:
        _LIBC.malloc_trim(0)
        _resident_after_release = _resident_bytes()


def _resident_bytes() -> int:
    """Returns 0 where the system does not tell."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
