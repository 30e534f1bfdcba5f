"""Turns SIGTERM and Ctrl-C into a request to stop, and carries it out when the job is ready."""

import contextlib
import logging
import signal
import sys
import threading
from typing import Any, NoReturn

from epochwise.cache.store.connections import close_all
from epochwise.loading.lifeline import STOP_SIGNALS, signal_to_workers, workers_shielded
from epochwise.loading.pool import close_all_pools


class Preemption:
    def __init__(self) -> None:
        self._got: dict[int, Any] = {}  # by signal: the frame that it arrived in
        self._before: dict[int, Any] = {}
        self._closing = contextlib.ExitStack()

    def listen(self) -> None:
        """Only the main thread can. Elsewhere, as under Ray, the last checkpoint stands."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._closing.enter_context(workers_shielded())
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._before[number] = signal.signal(number, self._note)
                self._closing.callback(signal.signal, number, self._before[number])

    def close(self) -> None:
        self._closing.close()

    def heard(self) -> int:
        """The signal that this rank or one of its workers has got, or 0."""
        return max(*self._got, signal_to_workers() if self._before else 0, 0)

    def exit(self, number: int) -> NoReturn:
        """As the signal demands, after the handler that the user had set."""
        got, self._got = self._got, {}
        self.close()
        for each, frame in got.items():
            if callable(self._before[each]) and self._before[each] is not signal.default_int_handler:
                self._before[each](each, frame)
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if threading.current_thread() is threading.main_thread():
            close_all_pools()
            close_all()
            logging.shutdown()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise SystemExit(128 + number)  # the first process of a container outlives the signal

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._got:
            self.exit(number)
        self._got[number] = frame
