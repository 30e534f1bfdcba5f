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
_REQUEST = 2**17  # Linux cuts a longer request down to what the device reads ahead.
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
    libc.mincore.argtypes = [address, size, address]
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


def read_only_on_demand(mapped: np.ndarray, *, is_so: bool = True) -> None:
    """Keep a page fault in this map from reading the pages around it too, which would be most of a crop's bytes."""
    if (libc := _libc()) is not None:
        libc.madvise(mapped.ctypes.data, mapped.size, mmap.MADV_RANDOM if is_so else mmap.MADV_NORMAL)


def absent(address: int, offsets: np.ndarray) -> np.ndarray:
    """For each of these rising offsets into a map, whether its page would have to come from the disk."""
    pages = (address + offsets) // mmap.PAGESIZE
    first, present = int(pages[0]), np.ones(pages[-1] - pages[0] + 1, np.uint8)
    if (libc := _libc()) is not None:
        libc.mincore(first * mmap.PAGESIZE, len(present) * mmap.PAGESIZE, present.ctypes.data)
    return present[pages - first] & 1 == 0


def seems_present(mapped: np.ndarray) -> bool:
    """Whether some pages from all over the map are in memory. Asking about all would take a tenth of a hit's time."""
    if (libc := _libc()) is None:
        return True
    start, present = mapped.ctypes.data, ctypes.create_string_buffer(1)
    for address in range(start, start + mapped.size, mapped.size // 16 + 1):
        if libc.mincore(address - address % mmap.PAGESIZE, 1, present) or not present.raw[0] & 1:
            return False
    return True


def drop_pages(path: str) -> None:
    with contextlib.suppress(OSError, AttributeError), open(path, "rb") as file:  # macOS and Windows cannot do it.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_ahead(address: int, size: int) -> None:
    """Ask the disk for this part of a map, without waiting for it."""
    if (libc := _libc()) is None:
        return
    first, stop = address - address % mmap.PAGESIZE, address + size
    if size >= 4 * _HUGE:  # Linux reads so long a run well by itself, and then onto larger pages.
        libc.madvise(first, stop - first, mmap.MADV_NORMAL)
        return
    for start in range(first, stop, _REQUEST):
        libc.madvise(start, min(_REQUEST, stop - start), mmap.MADV_WILLNEED)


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
