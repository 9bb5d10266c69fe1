"""glibc keeps freed memory for reuse, which a worker at its budget cannot afford. Elsewhere this does nothing."""

from __future__ import annotations

import functools
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1024 * 1024


def keep_little(little: bool) -> None:
    """Whether large blocks go back to the system as they are freed, which makes the next ones slower."""
    if libc := _glibc():
        threshold = _MIB if little else 32 * _MIB  # the most that glibc would come to by itself
        libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * threshold)


def trim() -> None:
    """Give back the free pages among those in use, such as the buffers of connections that were refused."""
    if libc := _glibc():
        libc.malloc_trim(0)


@functools.cache
def _glibc() -> Any:
    try:
        import ctypes

        return ctypes.CDLL("libc.so.6")
    except (ImportError, OSError):
        return None
