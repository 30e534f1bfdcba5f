"""Stall reports, which say who is stuck, on what, and where. A thread does the watching, so steps cost no more."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from ignite.engine import Engine

from epochwise.feed.run import Run, RunOpen
from epochwise.loading.reader import BatchReader
from epochwise.ranks.control import ControlGroup
from epochwise.utils.events import on
from epochwise.utils.messages import EpochwiseError
from epochwise.watch.frames import frame_of, stack_of

_SILENT_TICKS = 8
# This signal is ignored by default, so one that comes late does no harm.
_WAKE_SIGNAL = getattr(signal, "SIGURG", None)
_LONGEST_TICK = 3.0
_watching: list["_Watchdog"] = []


class _Limits:
    """Says when a wait has gone on for too long."""

    def __init__(self, warn_after: float | None, abort_after: float | None) -> None:
        self.abort_after = abort_after
        self.shortest = min((limit for limit in (warn_after, abort_after) if limit is not None), default=None)
        self._warn_after = warn_after
        self._reported: tuple[float, int] = (0.0, 0)  # which wait, and how many times

    def must_abort(self, waited: float) -> bool:
        return self.abort_after is not None and waited >= self.abort_after

    def is_warning_due(self, since: float, waited: float) -> bool:
        """One wait is reported after `warn_after`, then after twice that, four times that, and so on."""
        times = self._reported[1] if self._reported[0] == since else 0
        if self._warn_after is None or waited < self._warn_after * 2**times:
            return False
        self._reported = since, times + 1
        return True


class _Waker:
    """Interrupts the main thread with a signal, as it may be stuck in the user's own code."""

    def __init__(self) -> None:
        self._old_handler: Callable[[int, FrameType | None], object] | int | None = None
        self._is_installed = False

    def install(self, handler: Callable[[int, FrameType | None], None]) -> None:
        if _WAKE_SIGNAL is not None and _in_main_thread():
            self._old_handler = signal.signal(_WAKE_SIGNAL, handler)
            self._is_installed = True

    def remove(self) -> None:
        if self._is_installed and _WAKE_SIGNAL is not None and _in_main_thread():
            signal.signal(_WAKE_SIGNAL, self._old_handler or signal.SIG_DFL)
            self._is_installed = False

    def wake(self) -> None:
        if self._is_installed and _WAKE_SIGNAL is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)


class _Awaited(NamedTuple):
    """The ranks that this one waits for."""

    stalled: list[int]  # They wait for data.
    silent: list[int]  # Their watchdogs have stopped ticking.
    behind: list[int]  # They are busy with something else.


class _RankWatch:
    """At each tick, every rank writes its status into the store, so that a rank that waits can say for whom."""

    def __init__(self, control: ControlGroup) -> None:
        self._control = control
        self._ticks = 0
        # For each rank, its last status, and for how many ticks that has been unchanged.
        self._heard: dict[int, tuple[bytes, int]] = {}

    def publish(self, *, is_late: bool, nesting: int) -> None:
        control = self._control
        self._ticks += 1
        control.store.set(f"status {control.rank}", f"{control.rounds} {int(is_late)} {nesting} {self._ticks}")

    def awaited(self, *, waiting: bool, nesting: int) -> _Awaited:
        """The ranks that this one waits for.

        `waiting` is False inside a step, where this rank may or may not be waiting in DDP. Then only ranks that are
        late for data are named.
        """
        control, awaited = self._control, _Awaited([], [], [])
        for rank in range(control.ranks):
            if rank == control.rank:
                continue
            status, unchanged_ticks = self._status_of(rank)
            rounds, is_late, its_nesting, _ = map(int, status.split())
            if is_late:
                awaited.stalled.append(rank)
            elif waiting and rounds < control.rounds:
                if unchanged_ticks >= _SILENT_TICKS:
                    awaited.silent.append(rank)
                elif its_nesting <= nesting:
                    # A rank whose runs are nested deeper is in a validation of its own, and is not late.
                    awaited.behind.append(rank)
        return awaited

    def names(self, awaited: _Awaited) -> str:
        reasons = ("waiting for data", "not responding", "busy, but not with loading")
        return "; ".join(f"{self._control.name(ranks)} ({why})" for ranks, why in zip(awaited, reasons) if ranks)

    def _status_of(self, rank: int) -> tuple[bytes, int]:
        store, entry = self._control.store, f"status {rank}"
        status = store.get(entry) if store.check([entry]) else b"0 0 0 0"
        last, ticks = self._heard.get(rank, (None, 0))
        self._heard[rank] = status, ticks + 1 if status == last else 0
        return self._heard[rank]


@on(RunOpen)
def _watch_run(event: RunOpen) -> Iterator[None]:
    options = event.run.options
    if not options.reports_stalls or (options.warn_after is None and options.abort_after is None):
        return
    watchdog = _Watchdog(event.run)
    _watching.append(watchdog)
    yield
    _watching.remove(watchdog)
    watchdog.stop()


class _Watchdog:
    """Watches one run. Only waiting counts, never the time that steps and handlers take."""

    def __init__(self, run: Run) -> None:
        self._activity = run.activity
        self._control = run.control
        self._logger = run.logger
        self._limits = _Limits(run.options.warn_after, run.options.abort_after)
        self._ranks = _RankWatch(run.control)
        self._waker = _Waker()
        if self._limits.abort_after is not None:
            self._waker.install(self._on_wake)
        self._stopping = threading.Event()
        self._watched = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="epochwise-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        self._waker.remove()

    def _on_wake(self, *_: object) -> None:
        if self._activity.timeout is not None and self._activity.awaited is not None:
            raise self._activity.timeout

    def _nesting(self) -> int:
        """How many runs are open inside each other. An engine counts also if it has no handler."""
        innermost = frame_of(self._watched)
        stack = traceback.walk_stack(innermost) if innermost else ()
        return len(_watching) + sum(frame.f_code is Engine.run.__code__ for frame, _ in stack)

    def _watch(self) -> None:
        limit = self._limits.shortest
        assert limit is not None
        while not self._stopping.wait(min(limit / 4, _LONGEST_TICK)):
            # The training thread moves on meanwhile, and the store is gone once the rank that serves it exits.
            with contextlib.suppress(RuntimeError, LookupError):
                self._look(limit)

    def _look(self, limit: float) -> None:
        loading, waiting, stepping = self._activity.awaited, self._control.waiting_since, self._activity.step_began
        now = time.monotonic()
        if loading is not None:
            reader, began = loading
            began = max(began, reader.last_result_at)  # A resume may discard many batches in one wait.
            if self._control.ranks > 1:
                self._ranks.publish(is_late=now - began > limit / 2, nesting=self._nesting())
            self._look_at_loading(reader, began, now - began)
        elif self._control.ranks > 1:
            nesting = self._nesting()
            self._ranks.publish(is_late=False, nesting=nesting)
            if (since := waiting or stepping) and now - since >= limit:
                self._look_at_ranks(since, now - since, waiting=waiting is not None, nesting=nesting)

    def _look_at_loading(self, reader: BatchReader, since: float, waited: float) -> None:
        abort = self._limits.must_abort(waited)
        if not (abort or self._limits.is_warning_due(since, waited)):
            return
        if self._activity.timeout is None:
            if not self._still_loads(since):
                return
            report = f"{self._me} has waited {waited:.1f} s for a batch: {reader.stall_report(stack_of)}"
            if not self._still_loads(since):  # The report takes time, in which the batch may have come.
                return
            if not abort:
                self._logger.warning(f"epochwise: {report}")
                return
            self._activity.timeout = EpochwiseError(
                f"Loading stalled for longer than abort_after={self._limits.abort_after:g}. {report}"
            )
        reader.workers.abort()
        self._waker.wake()

    def _still_loads(self, since: float) -> bool:
        loading = self._activity.awaited
        return loading is not None and loading[1] <= since

    def _look_at_ranks(self, since: float, waited: float, *, waiting: bool, nesting: int) -> None:
        awaited = self._ranks.awaited(waiting=waiting, nesting=nesting)
        names = self._ranks.names(awaited)
        report = f"{self._me} has waited {waited:.1f} s for {names}."
        if names and self._limits.is_warning_due(since, waited):
            self._logger.warning(f"epochwise: {report}")
        if waiting and awaited.silent and self._limits.must_abort(waited):
            self._control.interrupt(
                EpochwiseError(f"Stalled for longer than abort_after={self._limits.abort_after:g}. {report}")
            )

    @property
    def _me(self) -> str:
        return self._control.name([self._control.rank])


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
