"""One epoch of a prepared loader, as steps that are first fetched and then run."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any, NamedTuple, Protocol

from epochwise.feed.epoch import Epoch
from epochwise.feed.run import Run
from epochwise.loops.checks import StepChecks
from epochwise.loops.supply import Supply
from epochwise.order.position import Position
from epochwise.order.steps import Step, StopRequest
from epochwise.ranks.control import wait_until
from epochwise.step.running import Running
from epochwise.utils.events import emit
from epochwise.utils.generators import Turn
from epochwise.utils.messages import EpochwiseError

Seen = list[tuple[int, Sequence[int]]]  # for each step that a rank has run: its number, and the batch's `rows`

_SECONDS_FOR_AN_ANSWER = 1.0


@dataclass(frozen=True)
class FillerRan:
    """Some rank has run a filler in the step of a loop that has just ended."""

    run: Run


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

    def __init__(self, loop: "Loop", step: Step, number: int, is_last: bool) -> None:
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

    checks: StepChecks

    def before_first_step(self, loop: "Loop") -> None: ...

    def request(self) -> int: ...

    def before_step(self, loop: "Loop", step: Step, *, is_last: bool) -> None: ...

    def before_end(self, loop: "Loop") -> None: ...

    def after_epoch(self, loop: "Loop") -> None: ...

    def fail(self, error: BaseException) -> None: ...


@dataclass
class Outcome:
    """What a loop has done so far, for the code that looks at it afterwards."""

    begun: int = 0  # steps
    has_trained: bool = False
    seen: Seen = field(default_factory=list)
    places_in: Callable[[Step], list[int]] | None = None  # If cases are left out, it gives their places in the pass.
    lacks_steps: bool = False  # whether it resumed from a checkpoint that did not hold the earlier `seen`
    signals: int = 0  # the signals that the ranks have agreed on, as a `StopRequest`
    is_closed: bool = False
    was_left: bool = False  # whether the user's loop ended the epoch, as by `break`
    is_whole: bool = False


class _OpenStep(NamedTuple):
    running: Running
    closing: contextlib.ExitStack
    is_last: bool


class Loop:
    """Runs the steps of one epoch in their order, and ends the epoch together with the other ranks.

    With `epoch.fetches_ahead`, one thread may iterate over `steps` while another runs them.
    """

    def __init__(self, epoch: Epoch, owner: Owner, turn: Turn) -> None:
        self.epoch = epoch
        self.supply = Supply[FetchedStep](epoch, turn)
        self.outcome = Outcome()
        self._owner = weakref.ref(owner)
        self._open: _OpenStep | None = None
        self._ended_by: tuple[str, int] | None = None  # the call that ended the epoch from outside, and its thread
        self._owes_agreement = epoch.fetches_ahead  # Ranks agree to go on before each step, and after the last.
        self._running_thread: int | None = None
        self._change_lock = threading.RLock()
        self._changer: int | None = None  # the thread that is inside `_changing`

    @property
    def running(self) -> Running | None:
        step = self._open  # Another thread may end it.
        return None if step is None else step.running

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        assert owner is not None
        return owner

    @property
    def may_still_run(self) -> bool:
        """Whether all steps are fetched and wait in a prefetcher, which may already go on to the next epoch."""
        is_fetched = self.epoch.fetches_ahead and self.supply.has_stopped and self.supply.error is None
        return is_fetched and not self.is_abandoned

    @property
    def was_left_to_another_thread(self) -> bool:
        """Whether the calling thread ran this loop's steps and has left it, while a prefetcher still holds some."""
        return self.running is None and self._running_thread == threading.get_ident() != self.supply.thread

    @property
    def is_abandoned(self) -> bool:
        """Whether the next step has been thrown away, so that no other can run."""
        is_idle = self.supply.has_stopped and self.running is None
        return is_idle and not self.outcome.is_closed and self.supply.is_next_dropped

    def end_as_fetched(self) -> Position:
        """The position at which the epoch will end if all fetched steps run."""
        ahead = self.epoch.journal.ahead
        is_done = ahead.current.done or not self.epoch.fetching.is_over
        return replace(ahead, epoch_done=True, current=replace(ahead.current, done=is_done))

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
        if self.outcome.begun == 0 and self.supply.is_next_dropped:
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
            self.supply.unbegun.popleft()
            self.outcome.begun = number
            self._owes_agreement = True
            if is_last:
                # Send the counts now, because the loop may read the report without asking for another batch.
                self.epoch.send_counts()
            with contextlib.ExitStack() as opening:
                if self.epoch.fetches_ahead:
                    opening.enter_context(self.supply.turn)
                running = opening.enter_context(self.epoch.running(step))
                opening.enter_context(self.owner.checks.step(running))
                self._open = _OpenStep(running, opening.pop_all(), is_last)
            if not step.filler:
                places_in = self.outcome.places_in
                self.outcome.seen.append(
                    (0, places_in(step)) if places_in else (self.epoch.position.steps, step.batch.rows)
                )

    def end_step(self, error: BaseException | None) -> None:
        if (step := self._open) is None:  # Something in the step has ended the epoch.
            return
        with self._changing():
            self._close_step(error)
            if not step.is_last:
                self._end_if_drained()
            elif error is not None:
                self._leave()
            else:
                self._end()

    def close(self, cause: str | None = None) -> None:
        """End the epoch from outside.

        `cause` names the call that ends it, and makes it an error to continue the loop.
        """
        if self.outcome.is_closed:
            return
        if (step := self._open) is not None and step.is_last:
            self.end_step(None)  # The epoch is complete. The loop has just not asked for one more batch.
            return
        self._ended_by = None if cause is None else (cause, threading.get_ident())
        self.supply.withdraw()
        with self._changing():
            if not self.outcome.is_closed:
                self._close_step(GeneratorExit())
                self._leave()

    def abort(self, error: BaseException) -> None:
        """End the epoch after an error. The caller tells the other ranks about it."""
        if self.outcome.is_closed:
            return
        self.outcome.is_closed = True
        self.supply.withdraw()
        self._close_step(error)
        self.epoch.run.close()

    def _next_step(self) -> FetchedStep | None:
        if self._ended_by is not None and self._ended_by[1] == threading.get_ident():
            raise EpochwiseError(
                f"This loop cannot go on, because {self._ended_by[0]} has ended its epoch after {self.outcome.begun} "
                "steps. Call that before or after the loop. To look at a batch in it, use the loader that you gave to "
                "prepare."
            )
        if self._can_agree_now():
            with self._changing():
                if stop := self._agree():
                    self._end(stop)
        return None if self.outcome.is_closed else self.supply.fetch(functools.partial(FetchedStep, self))

    def _can_agree_now(self) -> bool:
        """If nothing has been fetched ahead, the ranks can still stop before the next step."""
        is_idle = self.running is None and not self.supply.unbegun and not self.outcome.is_closed
        return is_idle and (self._running_thread == threading.get_ident() or not self.epoch.fetches_ahead)

    def _after_fetching(self) -> None:
        if self.outcome.is_closed:
            return
        self.supply.stop()
        # The garbage collector may close `steps` in the middle of a change, which must not end the epoch twice.
        if self._changer != threading.get_ident():
            with self._changing():
                self._end_if_drained()

    def _end_if_drained(self) -> None:
        """End the epoch if fetching has stopped and every fetched step has run."""
        if self.outcome.is_closed or self.running is not None or self.supply.unbegun or not self.supply.has_stopped:
            return
        if self.supply.error is not None:
            raise self.supply.error
        if self.epoch.fetching.is_over:
            self._end()
        else:
            self._leave()

    def _require_turn(self, number: int) -> None:
        if number <= self.outcome.begun:
            found = f"step {number} has been begun before"
        elif self.outcome.is_closed:
            found = f"the epoch of step {number} has ended"
        elif self.running is not None:
            found = f"step {number} was begun while step {self.outcome.begun} is still running"
        elif number > self.outcome.begun + 1:
            found = f"step {number} was begun before step {self.outcome.begun + 1}"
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
        self.outcome.signals = stop & ~StopRequest.OF_ENGINE
        return stop & StopRequest.OF_ENGINE

    def _close_step(self, error: BaseException | None) -> None:
        step, self._open = self._open, None
        if step is None:
            return
        try:
            if error is None:
                step.closing.close()
            else:
                step.closing.__exit__(type(error), error, error.__traceback__)
        finally:
            self.outcome.has_trained |= step.running.is_trained
        if not all(step.running.step.counts):
            emit(FillerRan(self.epoch.run))

    def _end(self, stop: int = 0) -> None:
        self._arrive()
        stop = stop or self._agree()
        self.supply.withdraw()
        self.outcome.is_whole = self.epoch.is_over
        if self.outcome.is_whole:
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
        self.supply.withdraw()
        self.outcome.was_left = True
        self.outcome.is_whole = self.epoch.is_over
        # Whether a prefetcher has opened one more epoch is a matter of timing, so other ranks may not know of it.
        if self.outcome.begun or not self.epoch.fetches_ahead:
            sent = self.epoch.leave()
            wait_until(sent.arrived, _SECONDS_FOR_AN_ANSWER if self.epoch.run.in_lockstep else 0)
        elif not self.outcome.is_whole:
            self.epoch.cut_short()
        self._finish()

    def _finish(self) -> None:
        self.outcome.is_closed = True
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
                if not self.outcome.is_closed:
                    self.owner.fail(error)
                raise
            finally:
                self._changer = outer
