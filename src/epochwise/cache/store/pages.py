"""Maps entries into memory, on 2 MB pages where Linux has them.

A crop from a fresh map of 4 KB pages spends more time in page faults than in copying. With huge pages, and a
map that is aligned to them, it takes a handful of faults. Elsewhere, and where the kernel declines, an
ordinary map does the same job more slowly.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import sys
import weakref
from pathlib import Path

import numpy as np
import torch

from epochwise.utils.shortcuts import is_on

_HUGE = 2 * 2**20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25  # Python's mmap module has neither
_maps: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return None
    libc = ctypes.CDLL(None)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = address
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, number]
    return libc


class _AlignedMap:
    """A map of a file on a 2 MB boundary. It holds no descriptor, and is unmapped with the last array on it."""

    def __init__(self, libc: ctypes.CDLL, descriptor: int, size: int, sharing: int) -> None:
        area = libc.mmap(None, size + _HUGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if area == _FAILED:
            raise MemoryError
        weakref.finalize(self, libc.munmap, area, size + _HUGE).atexit = False
        self.address = -(-area // _HUGE) * _HUGE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if libc.mmap(self.address, size, access, sharing | _MAP_FIXED, descriptor, 0) == _FAILED:
            raise MemoryError
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (self.address, False), "version": 3}


def use_huge_pages(descriptor: int, size: int) -> None:
    """Back a file in shared memory with huge pages. The file must have its size, but no contents yet."""
    if size < _HUGE or not is_on("huge_pages") or (libc := _libc()) is None:
        return
    whole = size // _HUGE * _HUGE
    for offset in range(0, whole, _HUGE):
        # Touch each range, because the kernel skips one that holds no page at all.
        os.pwrite(descriptor, b"\0", offset)
    with contextlib.suppress(MemoryError):
        mapped = _AlignedMap(libc, descriptor, whole, mmap.MAP_SHARED)
        libc.madvise(mapped.address, whole, _MADV_COLLAPSE)


def release_free_memory() -> None:
    """Give freed memory back to the system. glibc keeps what the threads that filled a dataset have allocated."""
    if (trim := getattr(_libc(), "malloc_trim", None)) is not None:
        trim(0)


def map_privately(path: str, size: int) -> np.ndarray:
    """The file's bytes. Pages are shared with every other reader until they are written to."""
    if len(_maps) >= _most_maps():
        return np.fromfile(path, np.uint8)
    mapped = _map(path, size)
    _maps[id(mapped)] = mapped
    return mapped


@functools.cache
def _most_maps() -> int:
    """The most maps to make. Linux limits a process's maps, one entry takes up to three, and others need some too."""
    limit = Path("/proc/sys/vm/max_map_count")
    return (int(limit.read_text()) if limit.exists() else 65530) // 4


def _map(path: str, size: int) -> np.ndarray:
    if size < _HUGE or not is_on("huge_pages") or (libc := _libc()) is None:
        return torch.from_file(path, shared=False, size=size, dtype=torch.uint8).numpy()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # The file may have been replaced since its size was taken, and a map past its end would be SIGBUS.
        return np.asarray(_AlignedMap(libc, descriptor, min(size, os.fstat(descriptor).st_size), mmap.MAP_PRIVATE))
    finally:
        os.close(descriptor)
