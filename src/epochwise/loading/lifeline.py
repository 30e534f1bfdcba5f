"""Ties a worker process's life to its parent's, and decides what Ctrl-C and SIGTERM do to it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from multiprocessing.context import BaseContext

from epochwise.utils.signals import STOP_SIGNALS, take_over

_SHIELDED, _HEARD = range(2)
_SET_PARENT_DEATH_SIGNAL = 1

_lifelines: "weakref.WeakSet[Lifeline]" = weakref.WeakSet()
_is_shielded = False


class Lifeline:
    """Shared by all workers of a loader. A worker leaves Ctrl-C to its parent, and SIGTERM too while it is shielded."""

    def __init__(self, context: BaseContext) -> None:
        self._shared = context.RawArray("q", 2)
        self._shared[_SHIELDED] = _is_shielded
        self._is_child = context.get_start_method() != "forkserver"
        # The kernel sends its parent-death signal when the thread that started the worker ends, so it is used only if
        # that is the main thread.
        self._by_kernel = self._is_child and threading.current_thread() is threading.main_thread()
        self._parent = os.getpid()
        _lifelines.add(self)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Block the stop signals while workers start.

        They inherit the block, so none dies before it has its handlers.
        """
        self._shared[_HEARD] *= _is_shielded
        if not (_is_shielded and self._is_child and hasattr(signal, "pthread_sigmask")):
            yield
            return
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def pass_on_ctrl_c(self) -> None:
        """Raise `KeyboardInterrupt` in the parent if a worker has got Ctrl-C, which may have reached only
        that worker.
        """
        if self._shared[_HEARD] and not _is_shielded and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            raise KeyboardInterrupt

    def hold(self) -> None:
        """In the worker, install the signal handlers and start watching the parent."""
        for number in STOP_SIGNALS:
            take_over(number, self._on_signal)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        # Unlike the thread below, this works even while C code holds the GIL.
        if sys.platform == "linux" and self._by_kernel:
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        # A fork server is no sign of the job's life, because a SIGTERM that the job outlives ends that server.
        parent = self._parent if self._is_child and sys.platform != "win32" else None
        threading.Thread(target=_follow, args=(parent,), name="epochwise-lifeline", daemon=True).start()

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT or self._shared[_SHIELDED]:
            self._shared[_HEARD] = number
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _follow(parent: int | None) -> None:
    """Exit once the parent has died. torch's own check would first write batches into a pipe that nobody reads."""
    starter = multiprocessing.parent_process()
    while parent in (None, os.getppid()) and (starter is None or starter.is_alive()):
        time.sleep(0.5)
    os._exit(1)


def shield_workers(is_on: bool) -> None:
    """Let workers outlive SIGTERM, so that the running step can finish."""
    global _is_shielded
    _is_shielded = is_on
    for each in _lifelines:
        each._shared[:] = [is_on, 0]


def signal_to_workers() -> int:
    """The signal that a shielded worker has got, or 0."""
    return max((each._shared[_HEARD] for each in _lifelines), default=0)


def _forget_workers() -> None:
    """A child process that loads data of its own does not listen for its parent's signals."""
    global _is_shielded
    _is_shielded = False
    _lifelines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
