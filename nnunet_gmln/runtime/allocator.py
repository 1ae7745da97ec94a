"""Keeps glibc from handing large tensors back to the system after every layer, and its heap from bloating."""

import ctypes
import platform
from functools import cache

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_ALLOWED_GROWTH, _ALLOWED_BYTES = 1.2, 2**28

_reuses = False
_resident_limit: float | None = None


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """glibc maps each large block afresh, and faulting its pages in costs more than most layers.

    This holds for the whole process, which then keeps freed memory for reuse.
    """
    global _reuses
    if libc := glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never
        _reuses = True


def limit_heap() -> None:
    """Call this between steps. An aligned block does not fit the hole that its twin left, so holes pile up.

    When the process has grown well past what one step needed, the holes' pages go back to the system.
    """
    global _resident_limit
    if not _reuses or (libc := glibc()) is None:
        return
    resident = psutil.Process().memory_info().rss
    if _resident_limit is None:
        _resident_limit = _ALLOWED_GROWTH * resident + _ALLOWED_BYTES
    elif resident > _resident_limit:
        libc.malloc_trim(0)
        _resident_limit = None
