"""Lets a worker process reuse its memory from one cached record to the next.

glibc gives each block of over 32 MB back to the kernel at once. So each large volume that a transform makes is on fresh
pages, and their faults cost more than the transform. The training process's allocator is never changed.
"""

import ctypes
import os
import sys

from epochwise.utils.shortcuts import is_on

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_SPARE = 2**30  # bytes that are free at the end of the heap


class WorkerHeap:
    def __init__(self) -> None:
        self._libc = _glibc() if is_on("worker_heap") and not _is_tuned_by_the_user() else None
        self._keeps_blocks = False

    def after_task(self, hits: int, misses: int) -> None:
        """Keep freed blocks once records come from the cache. After a miss, release them, as loading takes far more."""
        if self._libc is None:
            return
        if misses and self._keeps_blocks:
            self._libc.malloc_trim(0)
        elif hits and not misses and not self._keeps_blocks:
            self._libc.mallopt(_M_MMAP_MAX, 0)
            self._libc.mallopt(_M_TRIM_THRESHOLD, _MOST_SPARE)
            self._keeps_blocks = True


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def _is_tuned_by_the_user() -> bool:
    is_set = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    return is_set or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
