"""Locks on single bytes of one file. The kernel frees them when their holder dies.

These are POSIX record locks, not `flock`: a forked worker does not inherit them. They belong to a whole
process, so threads take a thread lock as well, and a process must open the file only once.
"""

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STRIPES = 251
_RETRY_SECONDS = 0.002

if sys.platform == "win32":
    import msvcrt

    _seeking = threading.Lock()

    def _locking(descriptor: int, mode: int, start: int, length: int) -> None:
        with _seeking:
            os.lseek(descriptor, start, os.SEEK_SET)
            msvcrt.locking(descriptor, mode, length)

    def _lock(descriptor: int, start: int, length: int, wait: bool) -> None:
        _locking(descriptor, msvcrt.LK_NBLCK, start, length)

    def _unlock(descriptor: int, start: int, length: int) -> None:
        _locking(descriptor, msvcrt.LK_UNLCK, start, length)

else:
    import fcntl

    def _lock(descriptor: int, start: int, length: int, wait: bool) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), length, start)

    def _unlock(descriptor: int, start: int, length: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, length, start)


class LockFile:
    def __init__(self, path: str, mode: int = 0o600) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        self._stripes = [threading.RLock() for _ in range(_STRIPES)]

    def acquire(self, start: int, length: int = 1, *, wait: bool = True) -> bool:
        while True:
            try:
                _lock(self._descriptor, start, length, wait)
                return True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
                    raise
                if not wait:
                    return False
                # Windows has no lock that waits, and Linux reports deadlocks that another thread is about to end.
                threading.Event().wait(_RETRY_SECONDS)

    def release(self, start: int, length: int = 1) -> None:
        _unlock(self._descriptor, start, length)

    @contextmanager
    def holding(self, byte: int, *, wait: bool = True, threads: "threading.RLock | None" = None) -> Iterator[bool]:
        """Exclude other processes and threads. Without `wait`, the value tells whether the lock was free."""
        threads = threads or self._stripes[byte % _STRIPES]
        if not threads.acquire(blocking=wait):
            yield False
            return
        try:
            held = self.acquire(byte, wait=wait)
            try:
                yield held
            finally:
                if held:
                    self.release(byte)
        finally:
            threads.release()

    def is_current(self) -> bool:
        """Whether the path still names this file. It does not once the store has been removed."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        except FileNotFoundError:
            return False

    def text(self) -> str:
        """The text in the file, in which the lock's holder names itself."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return os.read(self._descriptor, 1024).decode(errors="replace")

    def set_text(self, text: str) -> None:
        os.ftruncate(self._descriptor, 0)
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        os.write(self._descriptor, text.encode())

    def close(self) -> None:
        os.close(self._descriptor)
