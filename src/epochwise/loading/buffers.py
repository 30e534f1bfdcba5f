"""Memory for batches that is used again, as a fresh page costs more than the copy into it.

A buffer is lent as an array. It comes back when that array is freed, which the last tensor or view on it does.
Buffers are never pinned, so a copy to a GPU has read one by the time that the call returns.
"""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST = 48  # buffers of one worker. A user who keeps more batches gets ordinary memory
_HEADER = 64  # its first byte is its state
_FREE, _LENT, _SENT, _RECEIVED = range(4)
_CLOSE_ON_EXEC = 1


@dataclass
class _Buffer:
    memory: np.ndarray
    offset: int = 0  # in the shared file


class Ticket(NamedTuple):
    """Stands for a tensor in a worker's buffer."""

    worker: int
    offset: int
    size: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def _lend(memory: np.ndarray, state: int, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    memory[0], loan = state, memory[_HEADER : _HEADER + torch.Size(shape).numel() * dtype.itemsize]
    weakref.finalize(loan, _give_back, memory, state, os.getpid()).atexit = False
    return torch.from_numpy(loan).view(dtype).view(shape).detach()


def _give_back(memory: np.ndarray, state: int, pid: int) -> None:
    if os.getpid() == pid and memory[0] == state:  # not in a forked child, nor once it is on its way to the parent
        memory[0] = _FREE


class Buffers:
    """For one process and its threads."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._lock = threading.Lock()
        # glibc hands freed memory back to the kernel until it has seen a block this large freed. Until then, each
        # crop that a transform makes is on fresh pages too.
        np.empty(2**25 - 2**16, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        size = _HEADER + torch.Size(shape).numel() * dtype.itemsize
        with self._lock:
            free = [each for each in self._buffers if each.memory[0] == _FREE]
            fitting = [each for each in free if size <= len(each.memory) < 2 * size]
            if not fitting and free and len({len(each.memory) for each in self._buffers}) > 4:  # sizes keep changing
                self._discard(free[0])
                self._buffers = [each for each in self._buffers if each is not free[0]]
            if not fitting and len(self._buffers) < _MOST and (new := self._allocate(size)) is not None:
                self._buffers.append(new)
                fitting = [new]
            return _lend(fitting[0].memory, _LENT, dtype, shape) if fitting else None

    def _allocate(self, size: int) -> _Buffer | None:
        return _Buffer(np.empty(size, np.uint8))

    def _discard(self, buffer: _Buffer) -> None:
        """Its memory is freed with it."""


class SharedFiles:
    """A file in memory for each worker, in which its buffers lie. Unlike /dev/shm, it has no limit of its own."""

    def __init__(self, workers: int) -> None:
        # multiprocessing hands a `Connection` to a new process, whatever its descriptor is.
        self.files = [Connection(_memory_file()) for _ in range(workers if sys.platform == "linux" else 0)]
        self._maps: dict[tuple[int, int], np.ndarray] = {}
        self._lent: weakref.WeakValueDictionary[tuple[int, int, int], Any] = weakref.WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files}

    def redeem(self, ticket: Ticket) -> torch.Tensor:
        place = ticket.worker, ticket.offset
        if place not in self._maps:
            if len(self._maps) > _MOST * len(self.files):
                self._maps.clear()
            self._maps[place] = _mapped(self.files[ticket.worker], ticket.offset, ticket.size)
        self._lent[(*place, ticket.size)] = self._maps[place]
        return _lend(self._maps[place], _RECEIVED, ticket.dtype, ticket.shape)

    def close(self) -> None:
        """A batch that the user keeps holds the whole file open, so the rest of it is given back now."""
        self._maps.clear()
        for worker, file in enumerate(self.files):
            start, end = 0, os.fstat(file.fileno()).st_size
            for _, offset, size in [*sorted(each for each in list(self._lent) if each[0] == worker), (0, end, 0)]:
                _punch(file, start, offset - start)
                start = offset + size
            file.close()
        self.files = []


class SharedBuffers(Buffers):
    """For one worker process."""

    def __init__(self, files: SharedFiles, worker: int) -> None:
        super().__init__()
        self._file, self._worker = files.files[worker], worker

    def hand_over(self, tensor: torch.Tensor) -> Ticket | None:
        """If the tensor is one of these buffers, it is the parent's from now on."""
        for each in self._buffers if tensor.is_cpu and tensor.is_contiguous() else ():
            if each.memory.ctypes.data + _HEADER == tensor.data_ptr() and each.memory[0] == _LENT:
                each.memory[0] = _SENT
                return Ticket(self._worker, each.offset, len(each.memory), tensor.dtype, tuple(tensor.shape))
        return None

    def take_back_unread(self) -> None:
        """When a new pass begins, the parent has thrown away what it had not read of the last."""
        for each in self._buffers:
            if each.memory[0] == _SENT:
                each.memory[0] = _FREE

    def _allocate(self, size: int) -> _Buffer | None:
        size, offset = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE, os.fstat(self._file.fileno()).st_size
        try:
            os.posix_fallocate(self._file.fileno(), offset, size)
        except OSError:
            return None
        return _Buffer(_mapped(self._file, offset, size), offset)

    def _discard(self, buffer: _Buffer) -> None:
        _punch(self._file, buffer.offset, len(buffer.memory))


def _memory_file() -> int:
    # conda's builds of Python lack `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"epochwise", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _mapped(file: Any, offset: int, size: int) -> np.ndarray:
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    return np.frombuffer(mmap.mmap(file.fileno(), size, flags, offset=offset), np.uint8)


def _punch(file: Any, offset: int, size: int) -> None:
    if size > 0:
        with mmap.mmap(file.fileno(), size, offset=offset) as area:
            area.madvise(mmap.MADV_REMOVE)
