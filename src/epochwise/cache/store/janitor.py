"""Removes a store in memory once its last user has gone, also if a signal has ended them all.

A signal handler could not do it: Python runs none while a rank waits in a collective, and none for SIGKILL. So this
file runs as a process of its own, which sleeps on the users' locks. It imports only the standard library.
"""

import contextlib
import os
import signal
import sys

LOCKS = "locks"
USERS, USER_COUNT = 1, 2**30  # the bytes of the lock file, of which each user of the store holds one


def remove(folder: str) -> None:
    """The caller holds the locks of all users."""
    with contextlib.suppress(OSError):
        # The lock file goes last: from then on a newcomer may make the store again.
        for name in sorted(os.listdir(folder), key=lambda name: name == LOCKS):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)


def _remove_when_unused(folder: str) -> None:
    import fcntl

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to every process of the job.
    path = os.path.join(folder, LOCKS)
    locks = os.open(path, os.O_RDWR)
    if os.fork():  # The parent returns at once, so that the job has no child to wait for.
        return
    fcntl.lockf(locks, fcntl.LOCK_EX, USER_COUNT, USERS)
    if os.path.samestat(os.fstat(locks), os.stat(path)):
        remove(folder)


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        _remove_when_unused(sys.argv[1])
