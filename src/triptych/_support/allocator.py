"""Tunes glibc's malloc, which by default returns large blocks at once, so that each CPU step faults them in again."""

import ctypes
import platform
from functools import cache

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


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
    if _LIBC:
        _LIBC.malloc_trim(0)
