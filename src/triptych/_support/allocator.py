"""By default glibc hands large blocks back at once, and each step on a CPU then faults their pages in again."""

import ctypes
import platform
from functools import cache

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@cache
def keep_some_freed_memory() -> None:
    """Blocks under 32 MB, until 256 MB lie free at the top of the heap: the process may be another's."""
    if _LIBC:
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 256 << 20)


def keep_all_freed_memory() -> None:
    keep_some_freed_memory()  # It acts once, so it will not undo this.
    if _LIBC:
        _LIBC.mallopt(_MMAP_MAX, 0)
        _LIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    if _LIBC:
        _LIBC.malloc_trim(0)
