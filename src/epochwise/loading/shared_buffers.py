"""Buffers that a worker process fills and the training process reads, with no copy between them.

    worker                                  training process
    fills a free buffer
    sends a `Ticket` with its result  --->  lends the buffer to the user's step
    takes the buffer back             <---  sends a `Receipt` with each task, which says what is still on loan

A buffer that was on loan during a fork is never filled again, because the child may read it for as long as it likes.

Each buffer is a file in memory of its own, which the kernel frees with its last mapping. Unlike /dev/shm, such files
have no limit of their own. A file's descriptor travels once, over a socket, and neither side keeps it open.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import socket
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from epochwise.loading.buffers import Buffer, Buffers, Loan, lend
from epochwise.utils.messages import EpochwiseError

_IS_SUPPORTED = sys.platform == "linux"
_CLOSE_ON_EXEC = 1
_LONGEST_MESSAGE = 32

# A result names its receiver by a number, because torch's pinning thread has nothing but the result.
_receivers: "weakref.WeakValueDictionary[int, ReceivedBuffers]" = weakref.WeakValueDictionary()
_receiver_numbers = itertools.count()

# Each list gets one entry for each fork. A list serves as the counter, because its `append` is one call into C that no
# other thread can interrupt.
_forks_begun: list[None] = []
_forks_ended: list[None] = []
if _IS_SUPPORTED:
    os.register_at_fork(
        before=functools.partial(_forks_begun.append, None),
        after_in_parent=functools.partial(_forks_ended.append, None),
        after_in_child=functools.partial(_forks_ended.append, None),
    )


class Ticket(NamedTuple):
    """Stands for a tensor in one of a worker's buffers."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Receipt(NamedTuple):
    """Tells a worker which buffers it may take back. Each receipt is complete in itself, so losing one does no harm."""

    task: int  # the number of the task that it comes with
    settled: int  # The results of the tasks below this number have been read or thrown away.
    on_loan: list[int]
    lost: list[int]  # the buffers that a forked child may still read


class WorkerBuffers(Buffers):
    """The worker's side of the shared buffers."""

    def __init__(self, channel: socket.socket, worker: int, workers: int) -> None:
        super().__init__()
        self._channel = channel
        self._numbers = itertools.count(worker, workers)
        self._task = 0
        # Allocate and free one large block. glibc hands freed memory back to the kernel until it has seen a block this
        # large freed, and until then each crop that a transform makes in this worker is on fresh pages too.
        np.empty(2**25 - 2**16, np.uint8)

    def take_back(self, receipt: Receipt) -> None:
        """Free the buffers that the training process is done with. Call it before each task."""
        self._task = receipt.task
        for buffer in list(self._buffers):
            is_settled = buffer.sent_with is not None and buffer.sent_with < receipt.settled
            if buffer.number in receipt.lost:
                self._forget(buffer)
            elif is_settled and buffer.number not in receipt.on_loan:
                buffer.sent_with = None

    def hand_over(self, tensor: torch.Tensor) -> Ticket | None:
        """A ticket for the tensor if it is one of these buffers, which then belongs to the training process."""
        if not (tensor.is_cpu and tensor.is_contiguous()):
            return None
        for buffer in self._buffers:
            if buffer.memory.ctypes.data == tensor.data_ptr() and buffer.sent_with is None:
                buffer.sent_with = self._task
                return Ticket(buffer.number, tensor.dtype, tuple(tensor.shape))
        return None

    def _allocate(self, size: int) -> Buffer | None:
        number = next(self._numbers)
        try:
            with open(_memory_file(), "rb", buffering=0) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # Running out of memory later would be SIGBUS.
                memory = np.asarray(_Mapping(file.fileno()))
                socket.send_fds(self._channel, [str(number).encode()], [file.fileno()])
        except OSError:
            return None
        return Buffer(memory, number)

    def _forget(self, buffer: Buffer) -> None:
        super()._forget(buffer)
        with contextlib.suppress(OSError):  # If this fails, the other side keeps its mapping until the workers end.
            self._channel.send(str(buffer.number).encode())


class ReceivedBuffers:
    """The training process's side, for all workers of a loader.

    Another thread may redeem results, in any order. The training thread settles them in the order of the tasks.
    """

    def __init__(self) -> None:
        self.number = next(_receiver_numbers)
        _receivers[self.number] = self
        self._lock = threading.RLock()
        self.workers_end: socket.socket | None = None
        self._own_end: socket.socket | None = None
        if _IS_SUPPORTED:
            self._own_end, self.workers_end = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
            self._own_end.setblocking(False)
        self._memory: dict[int, np.ndarray] = {}
        # Each loan, with the number of forks that had ended before it began.
        self._loans: dict[int, tuple[Loan, int]] = {}
        self._tasks = self._settled = 0

    @staticmethod
    def with_number(number: int) -> "ReceivedBuffers":
        return _receivers[number]

    def receipt(self) -> Receipt:
        """The receipt to send with the next task."""
        with self._lock:
            # Loans are looked at first, so that a fork during a loan is counted by the time that the loan has ended.
            ended = [number for number, (loan, _) in self._loans.items() if loan.has_ended]
            lost = [number for number, (_, forks) in self._loans.items() if forks != len(_forks_begun)]
            for number in set(ended) - set(lost):
                del self._loans[number]
            self._tasks += 1
            return Receipt(self._tasks - 1, self._settled, list(self._loans), lost)

    def redeem(self, tensors: Sequence[torch.Tensor | Ticket]) -> list[torch.Tensor]:
        """The large tensors of a result, with each ticket replaced by its tensor."""
        with self._lock:
            self._read_news()
            return [self._lend(each) if isinstance(each, Ticket) else each for each in tensors]

    def settle(self) -> None:
        """Note that the next task's result has been redeemed."""
        self._settled += 1

    def abandon_unread(self) -> None:
        """Settle all earlier tasks when a new pass begins, as their results will never be redeemed."""
        self._settled = self._tasks

    def close(self) -> None:
        with self._lock:
            self._memory.clear()
            for end in filter(None, (self._own_end, self.workers_end)):
                end.close()

    def _lend(self, ticket: Ticket) -> torch.Tensor:
        if ticket.buffer not in self._memory:
            raise EpochwiseError(
                "A worker's batch could not be received, because this process may open no more files. Close some, or "
                "raise the limit with ulimit -n."
            )
        forks = len(_forks_ended)
        tensor, loan = lend(self._memory[ticket.buffer], ticket.dtype, ticket.shape)
        self._loans[ticket.buffer] = loan, forks
        return tensor

    def _read_news(self) -> None:
        """Read the workers' messages.

        A buffer's number comes with a file if it is new, and alone if it was given up.
        """
        while self._own_end is not None:
            try:
                message, files, _, _ = socket.recv_fds(self._own_end, _LONGEST_MESSAGE, 1)
            except BlockingIOError:
                return
            if files:
                with open(files[0], "rb", buffering=0) as file:
                    self._memory[int(message)] = np.asarray(_Mapping(file.fileno()))
            else:
                self._memory.pop(int(message), None)
                self._loans.pop(int(message), None)


class _Mapping:
    """Maps a whole file, for `np.asarray`. Python's own `mmap` would keep a descriptor open."""

    def __init__(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
        address = _libc().mmap(None, size, access, flags, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise _last_error()
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}


def _memory_file() -> int:
    # conda's builds of Python lack `os.memfd_create`.
    descriptor: int = _libc().memfd_create(b"epochwise", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise _last_error()
    return descriptor


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = address
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    libc.munmap.argtypes = [address, size]
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
