"""Memory for batches that is reused, because faulting in a fresh page costs more than the copy into it.

A batch belongs to whoever holds it, so a buffer is filled again only when nobody can see it any more:

- No finalizer frees a buffer. Its owner asks a `Loan` whether it has ended, just before it needs memory.
- A loan is tied to the tensor's storage, which every view, array and autograd graph keeps alive.
- No memory is ever wiped. A buffer that is given up is only forgotten, and is freed with its last user.

These buffers are never pinned, so a copy to a GPU has read one by the time that the call returns.
"""

import math
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import torch

_MOST = 48  # The most buffers of one worker. A user who keeps more batches than that gets ordinary memory.
_MOST_SIZES = 4  # With more sizes than this, shapes keep changing, and buffers that do not fit are given up.


class Loan:
    """Knows whether anything can still see a tensor that `lend` has made."""

    def __init__(self, lent: np.ndarray) -> None:
        self._lent = weakref.ref(lent)

    @property
    def has_ended(self) -> bool:
        return self._lent() is None


def lend(memory: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[torch.Tensor, Loan]:
    """A tensor on the start of `memory`, and its loan."""
    lent = memory[: math.prod(shape) * dtype.itemsize]
    tensor = torch.from_numpy(lent).view(dtype).view(shape).detach()
    # Tie the array to the storage as well, because `share_memory_` moves a storage to other memory while the numpy
    # arrays that were taken from it still use this buffer.
    vars(tensor.untyped_storage())["epochwise_memory"] = lent
    return tensor, Loan(lent)


@dataclass(eq=False)
class Buffer:
    memory: np.ndarray
    number: int = 0  # identifies a buffer that another process maps too
    loan: Loan | None = None
    # While another process has the buffer, the number of the task with whose result it was sent.
    sent_with: int | None = None

    @property
    def is_free(self) -> bool:
        return self.sent_with is None and (self.loan is None or self.loan.has_ended)


class Buffers:
    """The buffers of one process and its threads. The memory is private, so a forked child has a copy of its own."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """An uninitialized tensor, or None if there is no buffer for it."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            buffer = self._free_buffer(size) or self._new_buffer(size)
            if buffer is None:
                return None
            tensor, buffer.loan = lend(buffer.memory, dtype, shape)
            return tensor

    def _free_buffer(self, size: int) -> Buffer | None:
        return next((each for each in self._buffers if each.is_free and size <= len(each.memory) < 2 * size), None)

    def _new_buffer(self, size: int) -> Buffer | None:
        unfitting = [each for each in self._buffers if each.is_free]
        if unfitting and len({len(each.memory) for each in self._buffers}) > _MOST_SIZES:
            self._forget(unfitting[0])
        buffer = self._allocate(size) if len(self._buffers) < _MOST else None
        if buffer is not None:
            self._buffers.append(buffer)
        return buffer

    def _allocate(self, size: int) -> Buffer | None:
        return Buffer(np.empty(size, np.uint8))

    def _forget(self, buffer: Buffer) -> None:
        self._buffers.remove(buffer)
