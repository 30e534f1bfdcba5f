"""One epoch of a prepared loader, as steps that are first fetched and then run."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Generator
from dataclasses import replace
from types import TracebackType
from typing import Any, Protocol

from epochwise.feed.epoch import Epoch
from epochwise.loops.checks import StepChecks
from epochwise.loops.gather import Seen
from epochwise.order.position import Position
from epochwise.order.steps import Step, StopRequest
from epochwise.ranks.control import wait_until
from epochwise.step.running import Running
from epochwise.utils.generators import Turn, loading_in
from epochwise.utils.messages import EpochwiseError

_SECONDS_FOR_AN_ANSWER = 1.0


class FetchedStep:
    """A step that `PreparedLoader.steps` has fetched. Run it once, and in its order, by `with step:`.

    Attributes:
        batch: The step's batch. You may replace it, for example by a copy on the GPU.
        filler: Whether the batch is a repeat, which this rank runs only to keep up with the others.

    Example:
        for step in ThreadBuffer(epochwise.prepare(loader, network=network).steps()):
            with step:
                loss(network(step.batch["image"]), step.batch["label"]).backward()
    """

    def __init__(self, loop: "Loop", step: Step, number: int, *, is_last: bool) -> None:
        self._batch: Any = step.data
        self.filler: bool = step.filler
        self._loop = loop
        self._step = step
        self._number = number
        self._is_last = is_last
        self._owner = loop.owner  # Keep the loader's state alive, because the script may hold nothing but this step.

    @property
    def batch(self) -> Any:
        self._loop.require_first_step()
        return self._batch

    @batch.setter
    def batch(self, batch: Any) -> None:
        self._batch = batch

    def __enter__(self) -> "FetchedStep":
        self._loop.begin_step(self._step, self._number, is_last=self._is_last)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._loop.end_step(error)


class Owner(Protocol):
    """The calls that a `Loop` makes to the loader that owns it."""

    def before_first_step(self, loop: "Loop") -> None: ...

    def request(self) -> int: ...

    def before_step(self, loop: "Loop", step: Step, *, is_last: bool) -> None: ...

    def before_end(self, loop: "Loop") -> None: ...

    def after_epoch(self, loop: "Loop") -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Loop:
    """Fetches and runs the steps of one epoch.

    With `epoch.fetches_ahead`, one thread may iterate over `steps` while another runs them.
    """

    def __init__(self, epoch: Epoch, owner: Owner, checks: StepChecks, turn: Turn) -> None:
        self.epoch = epoch
        self.turn = turn
        self.running: Running | None = None
        self.seen: Seen = []
        self.lacks_steps = False  # whether it resumed from a checkpoint that did not hold the earlier `seen`
        self.begun = 0
        self.has_trained = False
        self.is_closed = False
        self.was_left = False  # whether the user's loop ended the epoch, as by `break`
        self.is_whole = False
        self._owner = weakref.ref(owner)
        self._checks = checks
        self._open_step = contextlib.ExitStack()
        self._unbegun: deque[weakref.ref[FetchedStep]] = deque()
        self._fetched = 0
        self._has_stopped_fetching = False
        self._fetch_error: BaseException | None = None
        self._ended_by: tuple[str, int] | None = None  # the call that ended the epoch from outside, and its thread
        self._is_in_last_step = False
        self._owes_agreement = epoch.fetches_ahead  # Ranks agree to go on before each step, and after the last.
        self.signals = 0  # the signals that the ranks have agreed on, as a `StopRequest`
        self._running_thread: int | None = None
        self._fetching_thread: int | None = None
        self._fetching = threading.RLock()
        self._change_lock = threading.RLock()
        self._changer: int | None = None  # the thread that is inside `_changing`

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        assert owner is not None
        return owner

    @property
    def may_still_run(self) -> bool:
        """Whether all steps are fetched and wait in a prefetcher, which may already go on to the next epoch."""
        is_fetched = self.epoch.fetches_ahead and self._has_stopped_fetching and self._fetch_error is None
        return is_fetched and not self.is_abandoned

    @property
    def was_left_to_another_thread(self) -> bool:
        """Whether the calling thread ran this loop's steps and has left it, while a prefetcher still holds some."""
        return self.running is None and self._running_thread == threading.get_ident() != self._fetching_thread

    @property
    def is_abandoned(self) -> bool:
        """Whether the next step has been thrown away, so that no other can run."""
        is_idle = self._has_stopped_fetching and self.running is None
        return is_idle and not self.is_closed and bool(self._unbegun) and self._unbegun[0]() is None

    def end_as_fetched(self) -> Position:
        """The position at which the epoch will end if all fetched steps run."""
        ahead = self.epoch.journal.ahead
        is_done = ahead.current.done or not self.epoch.fetching.is_over
        return replace(ahead, epoch_done=True, current=replace(ahead.current, done=is_done))

    def seen_so_far(self) -> Seen | None:
        """A copy of `seen` for a checkpoint, or None if it is incomplete."""
        return None if self.lacks_steps else [(number, list(rows)) for number, rows in self.seen]

    def take_over(self, seen: Seen) -> None:
        self.seen = list(seen)
        self.lacks_steps = False

    def steps(self) -> Generator[FetchedStep, None, None]:
        try:
            while (step := self._next_step()) is not None:
                yield step
                del step
        finally:
            self._after_fetching()

    def require_first_step(self) -> None:
        """Raise if the first step was dropped unrun.

        Such a script would count no epoch, and repeat one order forever.
        """
        if self.begun == 0 and self._unbegun and self._unbegun[0]() is None:
            raise EpochwiseError(
                f"The steps of an epoch must each be run, but step 1 of {self.epoch.run.role.name} has been dropped "
                "without being begun. Use a batch inside its step: `with step: train(step.batch)`."
            )

    def begin_step(self, step: Step, number: int, *, is_last: bool) -> None:
        self._require_turn(number)
        self._running_thread = threading.get_ident()
        with self._changing():
            self._arrive()
            if self._agree():
                raise EpochwiseError(
                    "Another rank has left the loop, but this rank had fetched its next step already and cannot take "
                    "it back. With a prefetcher, break on all ranks at the same step."
                )
            self.owner.before_step(self, step, is_last=is_last)
            self._unbegun.popleft()
            self.begun = number
            self._is_in_last_step = is_last
            self._owes_agreement = True
            if is_last:
                # Send the counts now, because the loop may read the report without asking for another batch.
                self.epoch.send_counts()
            if self.epoch.fetches_ahead:
                self._open_step.enter_context(self.turn)
            self.running = self._open_step.enter_context(self.epoch.running(step))
            self._open_step.enter_context(self._checks.step(self.running))
            if not step.filler:
                self.seen.append((self.epoch.position.steps, step.batch.rows))

    def end_step(self, error: BaseException | None) -> None:
        if self.running is None:  # Something in the step has ended the epoch.
            return
        with self._changing():
            self._close_step(error)
            if not self._is_in_last_step:
                self._end_if_drained()
            elif error is not None:
                self._leave()
            else:
                self._end()

    def close(self, cause: str | None = None) -> None:
        """End the epoch from outside.

        `cause` names the call that ends it, and makes it an error to continue the loop.
        """
        if self.is_closed:
            return
        if self.running is not None and self._is_in_last_step:
            self.end_step(None)  # The epoch is complete. The loop has just not asked for one more batch.
            return
        self._ended_by = None if cause is None else (cause, threading.get_ident())
        self._withdraw()
        with self._changing():
            if not self.is_closed:
                self._close_step(GeneratorExit())
                self._leave()

    def abort(self, error: BaseException) -> None:
        """End the epoch after an error. The caller tells the other ranks about it."""
        if self.is_closed:
            return
        self.is_closed = True
        self._withdraw()
        self._close_step(error)
        self.epoch.run.close()

    def _withdraw(self) -> None:
        """Stop fetching, from any thread. That also frees all threads that wait for the other ranks' next batches."""
        if self.epoch.fetches_ahead and not self.epoch.fetching.is_over:
            self.epoch.fetching.control.withdraw()
        self._stop_fetching()

    def _stop_fetching(self) -> None:
        with self._fetching:
            if self.epoch.fetches_ahead:
                self.epoch.stop_fetching(failed=self._fetch_error is not None)
            self._has_stopped_fetching = True

    def _next_step(self) -> FetchedStep | None:
        if self._ended_by is not None and self._ended_by[1] == threading.get_ident():
            raise EpochwiseError(
                f"This loop cannot go on, because {self._ended_by[0]} has ended its epoch after {self.begun} steps. "
                "Call that before or after the loop. To look at a batch in it, use the loader that you gave to prepare."
            )
        if self._can_agree_now():
            with self._changing():
                if stop := self._agree():
                    self._end(stop)
        try:
            return self._fetch()
        except BaseException as error:
            self._fetch_error = error
            raise

    def _can_agree_now(self) -> bool:
        """If nothing has been fetched ahead, the ranks can still stop before the next step."""
        is_idle = self.running is None and not self._unbegun and not self.is_closed
        return is_idle and (self._running_thread == threading.get_ident() or not self.epoch.fetches_ahead)

    def _fetch(self) -> FetchedStep | None:
        with self._fetching:
            if self.is_closed or self._has_stopped_fetching:
                return None
            self._fetching_thread = threading.get_ident()
            try:
                with loading_in(self.turn):
                    step = self.epoch.fetch()
            except EpochwiseError:
                if self.epoch.fetches_ahead and self.epoch.fetching.control.has_lost_a_member():
                    return None
                raise
            if step is None:
                return None
            self._fetched += 1
            fetched = FetchedStep(self, step, self._fetched, is_last=self.epoch.fetching.is_over)
            self._unbegun.append(weakref.ref(fetched))
            if self.epoch.fetching.is_over:
                self._stop_fetching()
            return fetched

    def _after_fetching(self) -> None:
        if self.is_closed:
            return
        self._stop_fetching()
        # The garbage collector may close `steps` in the middle of a change, which must not end the epoch twice.
        if self._changer != threading.get_ident():
            with self._changing():
                self._end_if_drained()

    def _end_if_drained(self) -> None:
        """End the epoch if fetching has stopped and every fetched step has run."""
        if self.is_closed or self.running is not None or self._unbegun or not self._has_stopped_fetching:
            return
        if self._fetch_error is not None:
            raise self._fetch_error
        if self.epoch.fetching.is_over:
            self._end()
        else:
            self._leave()

    def _require_turn(self, number: int) -> None:
        if number <= self.begun:
            found = f"step {number} has been begun before"
        elif self.is_closed:
            found = f"the epoch of step {number} has ended"
        elif self.running is not None:
            found = f"step {number} was begun while step {self.begun} is still running"
        elif number > self.begun + 1:
            found = f"step {number} was begun before step {self.begun + 1}"
        else:
            return
        raise EpochwiseError(
            f"The steps of an epoch must run in their order, and each once, but {found}. Enter each of them by `with "
            "step:`. To leave a batch out, enter its step and do nothing, on all ranks."
        )

    def _arrive(self) -> None:
        if not self.epoch.journal.has_begun:
            self.owner.before_first_step(self)

    def _agree(self) -> int:
        owes, self._owes_agreement = self._owes_agreement, False
        if not owes:
            return 0
        run = self.epoch.run
        own = self.owner.request()
        run.request_stop(own)
        stop = self.epoch.agree_after_step() | own
        self.signals = stop & ~StopRequest.OF_ENGINE
        return stop & StopRequest.OF_ENGINE

    def _close_step(self, error: BaseException | None) -> None:
        running, self.running = self.running, None
        try:
            if error is None:
                self._open_step.close()
            else:
                self._open_step.__exit__(type(error), error, error.__traceback__)
        finally:
            self.has_trained |= running is not None and running.is_trained

    def _end(self, stop: int = 0) -> None:
        self._arrive()
        stop = stop or self._agree()
        self._withdraw()
        self.is_whole = self.epoch.is_over
        if self.is_whole:
            self.owner.before_end(self)
        else:
            self.epoch.cut_short()
        self.epoch.end(stop)
        self._finish()

    def _leave(self) -> None:
        """End the epoch because the user's loop has left it.

        The reason may be an error, with the other ranks stuck inside DDP. So this waits only briefly for their answer.
        """
        self._arrive()
        self._withdraw()
        self.was_left = True
        self.is_whole = self.epoch.is_over
        # Whether a prefetcher has opened one more epoch is a matter of timing, so other ranks may not know of it.
        if self.begun or not self.epoch.fetches_ahead:
            sent = self.epoch.leave()
            wait_until(sent.arrived, _SECONDS_FOR_AN_ANSWER if self.epoch.run.in_lockstep else 0)
        elif not self.is_whole:
            self.epoch.cut_short()
        self._finish()

    def _finish(self) -> None:
        self.is_closed = True
        self.epoch.stop_fetching()
        self.epoch.run.close()
        self.owner.after_epoch(self)

    @contextlib.contextmanager
    def _changing(self) -> Generator[None, None, None]:
        """Let one thread at a time begin or end a step or the epoch. If that raises, tell the other ranks."""
        with self._change_lock:
            outer = self._changer
            self._changer = threading.get_ident()
            try:
                yield
            except BaseException as error:
                if not self.is_closed:
                    self.owner.fail(error)
                raise
            finally:
                self._changer = outer
