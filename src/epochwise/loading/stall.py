"""Says who is stuck, on what, and where in the code. A thread does the looking, so steps pay nothing for it."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from epochwise.loading.reader import BatchReader
from epochwise.ranks.control import ControlGroup
from epochwise.utils.messages import EpochwiseError

_WAKE_SIGNAL = getattr(signal, "SIGURG", None)  # by default it is ignored, so a late one does no harm
_LONGEST_TICK = 3.0
_SILENT_TICKS = 8
_watching: list["Watchdog"] = []
_waits: dict[int, float] = {}  # by thread: since when it waits for a batch


def waits_for_data_since(thread: int) -> float | None:
    """On the clock of `time.monotonic`, or None if that thread does not wait for a batch."""
    return _waits.get(thread)


class Watchdog:
    """Watches one run. Only waiting counts, never the time that steps and handlers take."""

    def __init__(
        self, warn_after: float | None, abort_after: float | None, control: ControlGroup, logger: logging.Logger
    ) -> None:
        self.nesting: Callable[[int], int] = lambda thread: len(_watching)  # how many runs are open, one in another
        self._reader: BatchReader | None = None
        self.step_began: float | None = None
        self._limits = [limit for limit in (warn_after, abort_after) if limit is not None]
        self._warn_after, self._abort_after = warn_after, abort_after
        self._control = control
        self._logger = logger
        self._loading_since: float | None = None
        self._verdict: EpochwiseError | None = None
        self._reported: tuple[float, int] = (0.0, 0)  # which wait, and how many times
        self._heard: dict[int, tuple[bytes, int]] = {}  # rank -> its last status, and for how many ticks
        self._ticks = 0
        self._watched = threading.get_ident()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="epochwise-watchdog", daemon=True)
        self._old_handler: Any = None
        self._can_wake = False

    def start(self) -> None:
        if not self._limits:
            return
        in_main = threading.current_thread() is threading.main_thread()
        if self._abort_after is not None and _WAKE_SIGNAL is not None and in_main:
            self._old_handler, self._can_wake = signal.signal(_WAKE_SIGNAL, self._on_wake), True
        self._thread.start()
        _watching.append(self)

    def stop(self) -> None:
        self._stopping.set()
        if self in _watching:
            _watching.remove(self)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        if self._can_wake and _WAKE_SIGNAL is not None and threading.current_thread() is threading.main_thread():
            signal.signal(_WAKE_SIGNAL, self._old_handler or signal.SIG_DFL)
            self._can_wake = False

    @contextlib.contextmanager
    def loading(self, reader: BatchReader) -> Iterator[None]:
        """Around a wait for data. Whatever an abort makes that wait raise, the caller gets the report."""
        self._reader, self._loading_since = reader, time.monotonic()
        _waits[threading.get_ident()] = self._loading_since
        try:
            yield
        except Exception:
            if self._verdict is None:
                raise
        finally:
            self._reader = self._loading_since = None
            _waits.pop(threading.get_ident(), None)
        if self._verdict is not None:
            raise self._verdict from None

    def _on_wake(self, *_: object) -> None:
        if self._verdict is not None and self._loading_since is not None:
            raise self._verdict

    def _watch(self) -> None:
        tick = min([limit / 4 for limit in self._limits] + [_LONGEST_TICK])
        while not self._stopping.wait(tick):
            # The training process moves on meanwhile, and the store goes when its rank does.
            with contextlib.suppress(RuntimeError, LookupError):
                self._look()

    def _look(self) -> None:
        loading, waiting, stepping = self._loading_since, self._control.waiting_since, self.step_began
        if (
            loading is not None and (reader := self._reader) is not None
        ):  # a resume may discard many batches in one wait
            loading = max(loading, reader.last_result_at)
        now = time.monotonic()
        self._ticks += 1
        if self._control.ranks > 1:
            late = loading is not None and now - loading > min(self._limits) / 2
            self._control.store.set(
                f"status {self._control.rank}",
                f"{self._control.rounds} {int(late)} {self.nesting(self._watched)} {self._ticks}",
            )
        if loading is not None:
            self._look_at_loading(loading, now - loading)
        elif self._control.ranks > 1 and (since := waiting or stepping) and now - since >= min(self._limits):
            self._look_at_ranks(since, now - since, waiting=waiting is not None)

    def _look_at_loading(self, since: float, waited: float) -> None:
        abort = self._abort_after is not None and waited >= self._abort_after
        if not (abort or self._is_due(since, waited)):
            return
        reader = self._reader
        if self._verdict is None:
            detail = reader.stall_report() if reader else "it is opening the source."
            report = f"{self._me} has waited {waited:.1f} s for a batch: {detail}"
            if self._loading_since is None or self._loading_since > since:
                return
            if not abort:
                self._logger.warning(f"epochwise: {report}")
                return
            self._verdict = EpochwiseError(
                f"Loading stalled for longer than abort_after={self._abort_after:g}. {report}"
            )
        if reader is not None:
            reader.workers.abort()
        if self._can_wake and _WAKE_SIGNAL is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)

    def _look_at_ranks(self, since: float, waited: float, *, waiting: bool) -> None:
        """In a step, this rank may be waiting inside DDP. Only a rank that is late for data shows that it is."""
        stalled: list[int] = []
        behind: list[int] = []
        silent: list[int] = []
        for rank in range(self._control.ranks):
            if rank == self._control.rank:
                continue
            entry = f"status {rank}"
            status = self._control.store.get(entry) if self._control.store.check([entry]) else b"0 0 0 0"
            last, ticks = self._heard.get(rank, (None, 0))
            self._heard[rank] = status, ticks + 1 if status == last else 0
            rounds, late, depth, _ = map(int, status.split())
            if late:
                stalled.append(rank)
            elif waiting and rounds < self._control.rounds:
                if self._heard[rank][1] >= _SILENT_TICKS:
                    silent.append(rank)
                elif depth <= self.nesting(self._watched):  # else it runs a validation of its own
                    behind.append(rank)
        groups = ((stalled, "waiting for data"), (silent, "not responding"), (behind, "busy, but not with loading"))
        names = "; ".join(f"{self._control.name(ranks)} ({why})" for ranks, why in groups if ranks)
        report = f"{self._me} has waited {waited:.1f} s for {names}."
        if names and self._is_due(since, waited):
            self._logger.warning(f"epochwise: {report}")
        if waiting and silent and self._abort_after is not None and waited >= self._abort_after:
            self._control.interruption = EpochwiseError(
                f"Stalled for longer than abort_after={self._abort_after:g}. {report}"
            )

    def _is_due(self, since: float, waited: float) -> bool:
        """One wait is reported after `warn_after`, then after twice that, four times that, and so on."""
        times = self._reported[1] if self._reported[0] == since else 0
        if self._warn_after is None or waited < self._warn_after * 2**times:
            return False
        self._reported = since, times + 1
        return True

    @property
    def _me(self) -> str:
        return self._control.name([self._control.rank])
