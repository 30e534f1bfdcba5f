"""One epoch: fetching its steps, running them, and what the ranks compare at its end."""

import contextlib
import functools
import operator
import struct
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from epochwise.feed.fetcher import Fetcher, Fetching, PassState
from epochwise.feed.journal import PassBegan, Progress
from epochwise.feed.passes import EpochCounts, require_few
from epochwise.feed.report import Report, check_not_empty, compare_passes, log_report, report_of
from epochwise.feed.run import Run
from epochwise.order.position import LossSum, PassPosition, Position
from epochwise.order.steps import Step, StopRequest
from epochwise.ranks.control import Round
from epochwise.step.replicas import compare_replicas
from epochwise.step.running import Running
from epochwise.step.step_loss import EpochLoss, StepLoss
from epochwise.utils.events import during


@dataclass(frozen=True)
class StepInEpoch:
    """The user's code runs for a step. The epoch and the step's number in it count from 1."""

    run: Run
    running: Running
    epoch: int
    number: int


class _Ending(NamedTuple):
    """How one rank has ended the epoch."""

    stop: int
    is_whole: int
    found_empty_pass: int
    has_left: int  # whether it has moved on without waiting for the other ranks
    loss_bits: int  # the sum of its own losses, if it is not in lockstep
    loss_samples: int


class Epoch:
    """One epoch. Call `fetch`, `running` and `agree_after_step` for each step, and then `end` or `leave`.

    With `fetches_ahead`, any number of steps may be fetched before the first of them runs, also by another thread.
    """

    def __init__(self, progress: Progress, fetcher: Fetcher, fetching: Fetching, *, fetches_ahead: bool) -> None:
        self.run = fetching.run
        self.journal = fetching.journal
        self.fetching = fetching
        self.fetches_ahead = fetches_ahead
        self._progress = progress
        self._fetcher = fetcher
        self._holds_fetcher = True  # Once this is false, the next epoch may be fetching.
        self._began = time.perf_counter()
        self._sent_counts: Round | None = None
        self._sent_ending: Round | None = None
        self._loss = EpochLoss(self.journal.ahead.loss)
        self._step_with_loss: weakref.ref[Step] | None = None
        fetcher.begin_epoch(fetching)

    @property
    def position(self) -> Position:
        return self._progress.position

    @property
    def has_report(self) -> bool:
        return self._sent_counts is not None

    @property
    def is_over(self) -> bool:
        """Whether the epoch's last step has run."""
        self.journal.catch_up()
        return self.fetching.is_over_at(self.position)

    @property
    def report(self) -> Report | None:
        """The epoch's report, or None before `send_counts`. Reading it waits for the counts of the other ranks."""
        return None if self._sent_counts is None else report_of(self._counts(), self.run.role, self._losses())

    def step_loss(self, own: object, step: Step) -> StepLoss | None:
        """The step's loss on all ranks. The first of each step counts for the epoch's."""
        loss = self.run.losses.send(own, step)
        if loss is not None and (self._step_with_loss is None or self._step_with_loss() is not step):
            self._step_with_loss = weakref.ref(step)
            is_a_sum = self.run.role.reduction == "sum"
            self._loss = self._progress.loss = self._loss.plus(loss, sum(step.counts), is_a_sum=is_a_sum)
        return loss

    def fetch(self, *, pause: bool = False) -> Step | None:
        """The next step, or None when the epoch has no more. With `pause`, also None once before each new pass."""
        return self._fetcher.next_step(self.fetching, pause=pause)

    def stop_fetching(self, *, failed: bool = False) -> None:
        """End the fetching for this epoch. Steps that are already fetched may still run."""
        if not self._holds_fetcher:
            return
        self._fetcher.take_counts(self.fetching)
        if failed:
            self._fetcher.close_pass()
        else:
            self._fetcher.abandon_pass(self.run)
        self._holds_fetcher = False

    def replace_data(self, data: object) -> None:
        if self._fetcher.state is PassState.OPEN:
            number = self.journal.ahead.current.number + bool(self.fetching.length)
            self.journal.record(PassBegan(PassPosition(number, done=False)))
        elif not self.journal.ahead.current.begun:
            self.journal.record(PassBegan(replace(self.journal.ahead.current, source={})))
        self._fetcher.take_counts(self.fetching)
        self._fetcher.replace_data(data)
        self.journal.catch_up()

    @contextlib.contextmanager
    def running(self, step: Step, *, retries: bool = False) -> Iterator[Running]:
        """Wrap the user's code for the next step: turn the effects on and off, and then count the step as done.

        With `retries`, a step that raises before any optimizer has begun does not count, so a resume runs it again.
        """
        self.journal.catch_up()
        self.run.activity.step_began = time.monotonic()
        running = None
        has_failed = True
        try:
            with (
                self.run.effects.around(step, self.position.iteration + 1) as running,
                during(StepInEpoch(self.run, running, self.position.epoch, self.position.steps + 1)),
            ):
                yield running
            has_failed = False
        finally:
            self.run.activity.step_began = None
            if running is not None:
                will_retry = retries and has_failed and not running.optimizers
                if not will_retry:
                    self.journal.commit()

    def agree_after_step(self) -> int:
        """The request to stop that all ranks act on now, or 0."""
        if not self.run.in_lockstep:
            self.run.control.look_for_failure()
            return 0
        if not self._status_follows:
            return self.run.agree()
        stop = self._fetcher.open_pass.lockstep.agree_on_stop(self.run.stop)
        if stop:
            self.run.stop = 0
        return stop

    def cut_short(self, *, failed: bool = False) -> None:
        """End the epoch early, and discard the steps that were fetched but have not run."""
        goes_on = self._holds_fetcher and self._fetcher.state is PassState.OPEN
        self.stop_fetching(failed=failed)
        self.journal.forget_unrun()
        if not (goes_on and self._fetcher.state is PassState.OPEN):
            self.journal.record(PassBegan(replace(self.journal.ahead.current, done=True)))
            self.journal.catch_up()

    def send_counts(self) -> None:
        """Send this rank's counts for the report, at any time after the last fetch. Later calls do nothing."""
        if self._sent_counts is not None:
            return
        if self._holds_fetcher:
            self._fetcher.take_counts(self.fetching)
        position = self.journal.ahead if self.fetching.is_over else self.position
        own = replace(self.fetching.counts, records=position.records, steps=position.steps, fillers=position.fillers)
        self._sent_counts = self.run.control.post(astuple(replace(own, skipped=len(position.skipped))))

    def end(self, stop: int, *, needs_steps: bool = False) -> int:
        """Wait for the other ranks to end the epoch, and return their combined request to stop.

        `needs_steps` says that the run is measured in steps, so that an empty pass is an error.
        """
        run = self.run
        endings = self._endings(self._send_ending(stop, has_left=False))
        position = self.position
        report = report_of(self._counts(), run.role, [])  # The losses are read only if somebody asks.
        with run.once.filtering():
            if run.control.ranks > 1 and not any(each.has_left for each in endings):
                self._compare_ranks(is_whole=all(each.is_whole for each in endings))
            if all(each.found_empty_pass for each in endings) and not position.current.left_out:
                needs_steps |= run.role.trains and bool(self.fetching.length)
                check_not_empty(report, run, position.epoch, needs_steps=needs_steps)
        if run.speaks:
            log_report(run, self.fetching.summary, position.epoch, report, time.perf_counter() - self._began)
        return functools.reduce(operator.or_, (each.stop for each in endings))

    def leave(self) -> Round:
        """End the epoch after the latest step, without waiting for the other ranks.

        Returns the exchange in which they will say how they ended it.
        """
        run = self.run
        was_over = self.is_over
        if run.in_lockstep and self._status_follows:
            self._fetcher.open_pass.lockstep.send_stop(StopRequest.END_EPOCH)
        elif run.in_lockstep:
            run.control.post([0 if was_over else StopRequest.END_EPOCH])
        if not was_over:
            self.cut_short()
        return self._send_ending(0 if was_over else StopRequest.END_EPOCH, has_left=True)

    @property
    def _status_follows(self) -> bool:
        """Whether the status of a later batch can carry a request to stop, which saves an exchange."""
        is_open = self._holds_fetcher and self._fetcher.state is PassState.OPEN
        return is_open and not self.fetches_ahead and not self.fetching.is_over

    def _counts(self) -> list[EpochCounts]:
        assert self._sent_counts is not None
        return [EpochCounts(*row) for row in self.run.control.collect(self._sent_counts, "to end the epoch").tolist()]

    def _endings(self, sent: Round) -> list[_Ending]:
        return [_Ending(*row) for row in self.run.control.collect(sent, "to end the epoch").tolist()]

    def _losses(self) -> list[LossSum]:
        """In lockstep, each step's loss covers all ranks. Other ranks tell their sums when they end the epoch."""
        if self.run.in_lockstep or self.run.control.ranks == 1:
            return [self._loss.total()]
        endings = [] if self._sent_ending is None else self._endings(self._sent_ending)
        return [(struct.unpack("d", struct.pack("q", each.loss_bits))[0], each.loss_samples) for each in endings]

    def _send_ending(self, stop: int, *, has_left: bool) -> Round:
        self.journal.forget_unrun()
        self.send_counts()
        self.position.epoch_done = stop < StopRequest.END_RUN
        is_whole = not stop and self.is_over
        total, samples = (0.0, 0) if self.run.in_lockstep else self._loss.total()
        (bits,) = struct.unpack("q", struct.pack("d", total))
        self._sent_ending = self.run.control.post(
            _Ending(stop, is_whole, self.fetching.found_empty_pass, has_left, bits, samples)
        )
        return self._sent_ending

    def _compare_ranks(self, *, is_whole: bool) -> None:
        run, position = self.run, self.position
        if not run.in_lockstep:
            everyone = run.control.exchange((position.skipped, self.fetching.own_shard_sizes))
            require_few([each for skipped, _ in everyone for each in skipped], run.options.max_skipped, position.epoch)
            # Each rank has read only some shards. Join their sizes, as one process would have learned them all.
            if is_whole and not self.fetching.length:
                sizes = Counter[int]()
                for _, own in everyone:
                    sizes.update(own)
                position.shard_sizes = dict(sizes) or position.shard_sizes
        compare_passes(self.fetching.summary, position.current, run.control, whole=is_whole)
        if run.in_lockstep and run.role.trains:
            compare_replicas(run.role.networks, run.control)
