"""Ends a job that has got SIGTERM and cannot reach a save."""

import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator

from epochwise.loading.lifeline import signal_to_workers
from epochwise.loading.stall import waits_for_data_since
from epochwise.utils.signals import report_signals_to, stop_reporting_signals

SECONDS_FOR_DATA = 20.0
SECONDS_FOR_A_STEP = 120.0  # or three times the longest step so far
SECONDS_FOR_A_SAVE = 600.0
_TICK = 0.25


class Deadline:
    """Times the job from a thread after SIGTERM.

    The thread learns of signals through a socket, because Python runs no signal handler while C code is stuck.
    """

    def __init__(self) -> None:
        self._receiver, self._sender = socket.socketpair()
        self._receiver.settimeout(_TICK)
        self._sender.setblocking(False)
        self._socket_before = report_signals_to(self._sender.fileno())
        self._signalled_at: float | None = None
        self._saving_since: float | None = None
        self._saved_at = 0.0
        self._last_chance: float | None = None
        self._longest_step = 0.0
        self._is_closed = False
        self._thread = threading.Thread(target=self._watch, name="epochwise-deadline", daemon=True)
        self._thread.start()

    def note_chance(self) -> None:
        """Note that the job has reached a point where it can stop, to learn how long its steps take."""
        now = time.monotonic()
        if self._last_chance is not None and self._signalled_at is None:
            self._longest_step = max(self._longest_step, now - self._last_chance)
        self._last_chance = now

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._saving_since = time.monotonic()
        try:
            yield
        finally:
            self._saved_at = time.monotonic()
            self._saving_since = None

    def close(self) -> None:
        self._is_closed = True
        stop_reporting_signals()
        with contextlib.suppress(OSError):
            self._sender.shutdown(socket.SHUT_WR)  # This wakes the thread.
        self._sender.close()
        self._thread.join()

    def _watch(self) -> None:
        with self._receiver:
            while not self._is_closed:
                if self._hears_sigterm() and self._signalled_at is None:
                    self._signalled_at = time.monotonic()
                if self._signalled_at is not None and not self._is_closed and (why := self._why_late()):
                    _end(why)

    def _hears_sigterm(self) -> bool:
        numbers = b""
        with contextlib.suppress(OSError):
            numbers = self._receiver.recv(256)
            if self._socket_before != -1:  # An event loop had the wakeup socket before, so pass the signals on to it.
                os.write(self._socket_before, numbers)
        with contextlib.suppress(RuntimeError):  # This raises if workers are being started at the same moment.
            numbers += bytes([signal_to_workers()])
        return signal.SIGTERM in numbers

    def _why_late(self) -> str | None:
        now, began = time.monotonic(), max(self._signalled_at or 0.0, self._saved_at)
        if (since := self._saving_since) is not None:
            limit, what = SECONDS_FOR_A_SAVE, "saving has taken"
        elif (since := waits_for_data_since(threading.main_thread().ident or 0)) is not None:
            limit, what = SECONDS_FOR_DATA, "no batch has come for"
        else:
            since = began
            limit = max(SECONDS_FOR_A_STEP, 3 * self._longest_step)
            what = "no save was reached for"
        return f"{what} {limit:.0f} s" if now - max(since, began) > limit else None


def _end(why: str) -> None:
    text = f"epochwise: exiting without a new checkpoint, as {why} after SIGTERM. The last checkpoint is intact.\n"
    with contextlib.suppress(OSError):
        # Write to the descriptor, because the stuck thread may hold the lock of a logger or of `sys.stderr`.
        os.write(2, text.encode())
    if os.name == "posix":  # Reset the handler through libc, because Python lets only the main thread do it.
        ctypes.CDLL(None).signal(signal.SIGTERM, None)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1.0)
    os._exit(128 + signal.SIGTERM)
