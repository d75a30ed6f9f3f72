"""Requests to the C library. They only save time or memory, so they may come to nothing."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_reusing = threading.Lock()  # held by the outermost block


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed tensors for the next ones. Fresh pages for each cost a third of a forward pass."""
    if not _IS_GLIBC or not _reusing.acquire(blocking=False):
        yield
        return
    _LIBC.mallopt(_MMAP_MAX, 0)
    _LIBC.mallopt(_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        # The values that glibc settles on by itself in a process with large arrays.
        _LIBC.mallopt(_MMAP_MAX, 1 << 16)
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 64 << 20)
        _LIBC.malloc_trim(0)
        _reusing.release()


def share_one_heap() -> None:
    """Let threads reuse each other's memory. It cannot be undone, so it is for our own process."""
    if _IS_GLIBC:
        _LIBC.mallopt(_ARENA_MAX, 1)
