"""The fetching half of a loop, which may run in another thread than the steps."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from epochwise.feed.epoch import Epoch
from epochwise.order.steps import Step
from epochwise.utils.generators import Turn, loading_in
from epochwise.utils.messages import EpochwiseError

T = TypeVar("T")


class Supply(Generic[T]):
    """Fetches the steps of one epoch, and knows which of them have yet to begin."""

    def __init__(self, epoch: Epoch, turn: Turn) -> None:
        self.turn = turn
        self.unbegun: deque[weakref.ref[T]] = deque()
        self.has_stopped = False
        self.error: BaseException | None = None
        self.thread: int | None = None
        self._epoch = epoch
        self._fetched = 0
        self._lock = threading.RLock()

    @property
    def is_next_dropped(self) -> bool:
        """Whether the script has thrown away the next step, so that no other can run."""
        return bool(self.unbegun) and self.unbegun[0]() is None

    def fetch(self, wrap: Callable[[Step, int, bool], T]) -> T | None:
        """`wrap(step, its number, whether it is the last)` for the next step, or None if there is none."""
        with self._lock:
            if self.has_stopped:
                return None
            self.thread = threading.get_ident()
            try:
                step = self._next_step()
            except BaseException as error:
                self.error = error
                raise
            if step is None:
                return None
            self._fetched += 1
            fetched = wrap(step, self._fetched, self._epoch.fetching.is_over)
            self.unbegun.append(weakref.ref(fetched))
            if self._epoch.fetching.is_over:
                self.stop()
            return fetched

    def withdraw(self) -> None:
        """Stop fetching, from any thread. That also frees all threads that wait for the other ranks' next batches."""
        if self._epoch.fetches_ahead and not self._epoch.fetching.is_over:
            self._epoch.fetching.control.withdraw()
        self.stop()

    def stop(self) -> None:
        with self._lock:
            if self._epoch.fetches_ahead:
                self._epoch.stop_fetching(failed=self.error is not None)
            self.has_stopped = True

    def _next_step(self) -> Step | None:
        try:
            with loading_in(self.turn):
                return self._epoch.fetch()
        except EpochwiseError:
            if self._epoch.fetches_ahead and self._epoch.fetching.control.has_lost_a_member():
                return None
            raise
