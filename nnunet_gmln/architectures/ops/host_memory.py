"""Keeps the C allocator from handing large tensors back to the system after every layer."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@cache
def reuse_freed_memory() -> None:
    """glibc maps each large block afresh, and faulting its pages in costs more than most layers.

    This holds for the whole process, which then keeps freed memory for reuse.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)
