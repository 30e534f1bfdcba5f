"""Signal handlers that a forked child does not inherit. It gets the ones that it would have had without epochwise."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

SignalHandler = Callable[[int, FrameType | None], None]

_taken: dict[int, tuple[SignalHandler, Any]] = {}  # by signal: our handler, and the one before it
_sockets: list[int] = []  # the descriptor that Python reports signals to for us, and the one before it
_forking = threading.local()


def take_over(number: int, handler: SignalHandler) -> object:
    """Set a signal handler, and return the one that was set before."""
    before = signal.getsignal(number)
    _taken[number] = handler, before
    signal.signal(number, handler)
    return before


def give_back(number: int) -> None:
    """Restore the handler from before `take_over`, unless the user has set another in the meantime."""
    if number in _taken:
        ours, before = _taken[number]
        if signal.getsignal(number) == ours:
            signal.signal(number, signal.SIG_DFL if before is None else before)
        del _taken[number]


def report_signals_to(descriptor: int) -> int:
    """Have Python write each signal's number to `descriptor` at once. Returns the previous descriptor, or -1."""
    _sockets[:] = descriptor, signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
    return _sockets[1]


def stop_reporting_signals() -> None:
    if _sockets:
        ours, before = _sockets
        _sockets.clear()
        latest = signal.set_wakeup_fd(-1)
        with contextlib.suppress(OSError, ValueError):  # The one from before may have been closed.
            signal.set_wakeup_fd(before if latest == ours else latest)


def _before_fork() -> None:
    """Block the signals until the child has its handlers, because Python discards one that arrives any earlier."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _taken else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for number in list(_taken):
        give_back(number)
    stop_reporting_signals()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
