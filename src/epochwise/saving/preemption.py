"""Turns SIGTERM and Ctrl-C into a request to stop, and carries it out when the job is ready."""

import contextlib
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractContextManager
from types import FrameType
from typing import NoReturn

from epochwise.cache.store.connections import close_all
from epochwise.loading.lifeline import shield_workers, signal_to_workers
from epochwise.loading.pool import close_all_pools
from epochwise.order.steps import StopRequest
from epochwise.saving.deadline import Deadline
from epochwise.utils.signals import STOP_SIGNALS, give_back, take_over

_REQUESTS: dict[int, int] = {signal.SIGTERM: StopRequest.SIGTERM, signal.SIGINT: StopRequest.SIGINT}


def signal_in(stop: int) -> int:
    """The signal that the ranks' agreed `StopRequest` stands for, or 0."""
    return next((number for number, request in _REQUESTS.items() if stop & request), 0)


class _Handlers:
    """The process's signal handlers. There is only one for each signal, so all jobs that listen share them."""

    def __init__(self) -> None:
        self.users = 0
        self.process = os.getpid()  # A forked child has none of these handlers.
        self.from_workers = 0  # This is kept, because the workers may end before the job can stop.
        self.got: dict[int, FrameType | None] = {}  # by signal: the frame that it arrived in
        self.before: dict[int, object] = {}
        self._closing = contextlib.ExitStack()
        shield_workers(True)
        self._closing.callback(shield_workers, False)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self.before[number] = take_over(number, self._note)
                self._closing.callback(give_back, number)
        self.deadline = Deadline() if signal.SIGTERM in self.before else None
        if self.deadline is not None:
            self._closing.callback(self.deadline.close)

    def close(self) -> None:
        global _handlers
        _handlers = None
        self._closing.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.got:
            exit_by(number)
        self.got[number] = frame


_handlers: _Handlers | None = None


class Preemption:
    """Listens for signals on behalf of one job. If the job never asks `heard` after SIGTERM, `deadline.py` ends it."""

    def __init__(self) -> None:
        self._joined: _Handlers | None = None

    def listen(self) -> None:
        """Start listening. Only the main thread can, so in another, as under Ray, a signal causes no save."""
        global _handlers
        if _is_main_thread() and self._handlers is None:
            self._joined = _handlers = _own_handlers() or _Handlers()
            self._joined.users += 1

    def close(self) -> None:
        """Stop listening. A signal that has not been obeyed is forgotten, so call `heard` first."""
        handlers = self._handlers
        self._joined = None
        if handlers is not None:
            handlers.users -= 1
            if handlers.users == 0 and _is_main_thread():
                handlers.close()

    def heard(self) -> int:
        """The signal that this rank or one of its workers has got, or 0."""
        if (handlers := self._handlers) is None:
            return 0
        if handlers.deadline is not None:
            handlers.deadline.note_chance()
        if handlers.before:
            handlers.from_workers = handlers.from_workers or signal_to_workers()
        return max([*handlers.got, handlers.from_workers])

    def request(self) -> int:
        """The signal that was heard, as a `StopRequest` for the other ranks."""
        return _REQUESTS.get(self.heard(), 0)

    def saving(self) -> AbstractContextManager[None]:
        """Wrap a save in this, so that it gets a longer deadline than a step."""
        deadline = self._handlers and self._handlers.deadline
        return deadline.saving() if deadline else contextlib.nullcontext()

    @property
    def _handlers(self) -> _Handlers | None:
        return self._joined if self._joined is _own_handlers() else None


def exit_by(number: int) -> NoReturn:
    """End the process as the signal demands, after calling the handler that the user had set."""
    if _is_main_thread() and (handlers := _own_handlers()) is not None:
        handlers.close()
        for each, frame in handlers.got.items():
            if callable(before := handlers.before[each]) and before is not signal.default_int_handler:
                before(each, frame)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    if _is_main_thread():
        close_all_pools()
        close_all()
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    raise SystemExit(128 + number)  # The first process of a container ignores the signal, and so gets here.


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _own_handlers() -> _Handlers | None:
    return _handlers if _handlers is not None and _handlers.process == os.getpid() else None
