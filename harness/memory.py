"""Requests to the C library. They only save time or memory, so they may come to nothing."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")

# The parameters of mallopt, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_ARENA_MAX = -8

_MOST_KEPT_BYTES = 1 << 30  # of freed memory, inside `reusing_memory`
# The values that glibc reaches by itself in a process with large arrays.
_USUAL_MMAP_MAX = 1 << 16
_USUAL_MMAP_THRESHOLD = 32 << 20
_USUAL_TRIM_THRESHOLD = 64 << 20
_reusing = threading.Lock()  # held by the outermost block


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed tensors for the next ones. Fresh pages for each cost a third of a forward pass."""
    if not _IS_GLIBC or not _reusing.acquire(blocking=False):
        yield
        return
    _LIBC.mallopt(_MMAP_MAX, 0)
    _LIBC.mallopt(_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
    try:
        yield
    finally:
        _LIBC.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
        _LIBC.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        _LIBC.mallopt(_TRIM_THRESHOLD, _USUAL_TRIM_THRESHOLD)
        _LIBC.malloc_trim(0)
        _reusing.release()


def share_one_heap() -> None:
    """Let threads reuse each other's memory. It cannot be undone, so it is for our own process."""
    if _IS_GLIBC:
        _LIBC.mallopt(_ARENA_MAX, 1)
