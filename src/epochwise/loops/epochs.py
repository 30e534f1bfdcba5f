"""The epochs of a prepared loader: how one begins, and whether it counts once it has ended."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from epochwise.feed.feed import DataFeed
from epochwise.feed.fetcher import PassState
from epochwise.feed.journal import Progress
from epochwise.feed.report import Report
from epochwise.feed.run import Role, ranks_of
from epochwise.loops.checks import StepChecks
from epochwise.loops.resume import LoopSaver
from epochwise.loops.seeds import is_seeded, next_seed
from epochwise.loops.steps import Loop
from epochwise.order.position import Position
from epochwise.order.steps import Step
from epochwise.ranks.control import ControlGroup, blame_everywhere
from epochwise.ranks.roll_call import side_group
from epochwise.step.running import open_steps
from epochwise.utils.generators import Turn, own_turn
from epochwise.utils.messages import EpochwiseError, summary

_SECONDS_FOR_A_PREFETCHER = 5.0


class Epochs:
    """Begins and ends the epochs of one prepared loader.

    Several may be open at once, because a prefetcher may fetch the next epoch while the steps of this one still run. A
    *look* is a loop that ends at its first batch without training, such as `next(iter(loader))`. It does not count as
    an epoch.
    """

    def __init__(self, feed: DataFeed) -> None:
        self.feed = feed
        self.checks = StepChecks()
        self.resumer: LoopSaver | None = None
        self.open: list[Loop] = []  # the oldest first
        self.latest: Loop | None = None  # the loop that runs now, or ran last
        self.counted: Loop | None = None  # The latest loop that counted as an epoch. Loading a checkpoint resets it.
        self._reported: Loop | None = None
        self._before = Progress()  # the progress from before the latest loop began
        self._before_looks: Position | None = None
        self._default_seed: int | None = None
        self._side_groups = itertools.count()
        self._beginning = threading.RLock()
        self._interruptions = 0
        self._opener: threading.Thread | None = None  # the thread that began the latest epoch
        self._dismissed: threading.Thread | None = None  # a prefetcher's thread whose loader the script has closed

    @property
    def report(self) -> Report | None:
        for loop in [each for each in self.open if each.is_abandoned]:
            loop.close()
        reports = (each.epoch.report for each in (self.latest, self._reported) if each is not None)
        return next(filter(None, reports), None)

    def begin(self, role: Role, *, fetches_ahead: bool, cause: str) -> Loop:
        with self._beginning:
            for loop in list(self.open):
                if not (fetches_ahead and loop.may_still_run):
                    loop.close(cause)
            interruptions = self._interruptions
            self._opener = threading.current_thread()
            try:
                loop = self._new_loop(role, fetches_ahead=fetches_ahead)
            except BaseException as error:
                # If the loader was closed meanwhile, nobody needs this epoch, so its error must not stop the job.
                if interruptions == self._interruptions:
                    self.fail(error)
                raise
            self.open.append(loop)
        return loop

    def close(self, cause: str | None = None) -> None:
        """End all open epochs. `cause` names the call that ends them, and makes it an error to continue their loops."""
        if cause is None and self._opener is not threading.current_thread():
            self._dismissed = self._opener
        with self.none_beginning():
            for loop in list(self.open):
                loop.close(cause)

    @contextlib.contextmanager
    def none_beginning(self) -> Iterator[None]:
        """Wait for a prefetcher that is opening the next epoch, and keep it from opening another inside the block.

        The wait is limited, because the opening never finishes if another rank's prefetcher has stopped.
        """
        is_free = self._beginning.acquire(timeout=_SECONDS_FOR_A_PREFETCHER)
        self._interruptions += not is_free
        try:
            yield
        finally:
            if is_free:
                self._beginning.release()

    def restore(self, position: Position) -> None:
        self.close()
        self.feed.restore(position)
        self._before_looks = self.counted = None

    def forget_looks(self) -> None:
        """Give the next pass the number, and so the order, that it would have had without any looks."""
        if self._before_looks is not None and self.feed.fetcher.state is not PassState.OPEN:
            self.feed.position.current = self._before_looks.current
        self._before_looks = None

    def before_first_step(self, loop: Loop) -> None:
        for earlier in self.open[: self.open.index(loop)]:
            earlier.close()
        if self.latest and self.latest.epoch.has_report:
            self._reported = self.latest
        self.latest = loop
        self._before = replace(self.feed.progress)
        loop.outcome.lacks_steps = loop.epoch.journal.goes_on
        loop.epoch.journal.begin(iteration=self.feed.position.iteration)
        if self.resumer is not None:
            self.resumer.before_first_step(loop)
        self.checks.begin_epoch(loop.epoch.run.effects.setting)

    def request(self) -> int:
        return 0 if self.resumer is None else self.resumer.request()

    def before_step(self, loop: Loop, step: Step, *, is_last: bool) -> None:
        if self.resumer is not None:
            self.resumer.before_step(loop, step, is_last=is_last)

    def before_end(self, loop: Loop) -> None:
        if self.resumer is not None:
            self.resumer.before_end(loop)

    def after_epoch(self, loop: Loop) -> None:
        self.open.remove(loop)
        self.checks.end_epoch()
        is_look = (
            (loop.outcome.was_left or not loop.outcome.is_whole)
            and loop.outcome.begun <= 1
            and not loop.outcome.has_trained
        )
        if is_look:
            self._take_back_look(loop)
        else:
            self._before_looks = None
            self.counted = loop
        if self.resumer is not None:
            self.resumer.after_epoch(loop, counts=self.counted is loop)

    def stop_saving(self, *, failed: bool = False) -> None:
        resumer, self.resumer = self.resumer, None
        if resumer is not None:
            resumer.close(failed=failed)

    def fail(self, error: BaseException) -> None:
        self.stop_saving(failed=True)
        for loop in self.open:
            loop.abort(error)
        self.open = []
        self.latest = None
        self.checks.end_epoch()
        if self.feed.control is not None and self.feed.control.ranks > 1:
            blame_everywhere(summary(error), but_for=self.feed.control)
        if (explained := self.feed.fail(error)) is not None:
            raise explained from error

    def _new_loop(self, role: Role, *, fetches_ahead: bool) -> Loop:
        feed = self.feed
        feed.epoch_length = feed.options.epoch_length or feed.epoch_length
        run = feed.begin_run(feed.fetcher.data, role, logging.getLogger("epochwise"))
        if run.effects.setting.weighs:
            run.effects.refuse_without_loss("")
        control = run.control
        if fetches_ahead:
            control = self._side_group(control)
        start = self._start()
        # Ranks that fetch ahead may have fetched different numbers of steps, so their iterations cannot be compared.
        is_settled = not fetches_ahead or (feed.progress.is_restored and not self.open)
        facts = {
            "epoch to start from": start.epoch if feed.epoch_length else start.current.number,
            "iteration to start from": is_settled and run.in_lockstep and start.iteration,
        }
        start.seed = run.agree_on_start(facts, start.seed, self._seed(role), control)
        if not is_settled:
            first = control.exchange(start)[0]
            start = first if run.in_lockstep else replace(start, shard_sizes=first.shard_sizes)
        run.start(control)
        if self.resumer is not None:
            self.resumer.before_fetching()
        epoch = feed.begin_epoch(start, syncs_each_step=not fetches_ahead, ahead_on=control if fetches_ahead else None)
        return Loop(epoch, self, self._turn())

    def _turn(self) -> Turn:
        """The lock by which an epoch's loading and steps take turns at the global generators.

        An epoch that begins inside another loader's step, as a validation may, cannot wait for that step to end.
        """
        if self.open:
            return self.open[-1].supply.turn
        return threading.RLock() if open_steps() else own_turn()

    def _side_group(self, control: ControlGroup) -> ControlGroup:
        deadline = time.monotonic() + _SECONDS_FOR_A_PREFETCHER

        def give_up_once_closed() -> None:
            """Stop waiting once the loader is closed: the other ranks may never come, and the script may
            wait for us.
            """
            if self._dismissed is threading.current_thread() and time.monotonic() > deadline:
                self._interruptions += 1
                raise EpochwiseError("This prefetcher opens no further epoch, because its loader has been closed.")

        name = f"fetching {next(self._side_groups)}"
        return side_group(control, name, self.feed.options.roll_call_timeout, give_up_once_closed)

    def _start(self) -> Position:
        after = self.open[-1].end_as_fetched() if self.open else self.feed.position
        number = after.epoch + after.epoch_done
        if after.epoch_done:
            first_pass = max(number, after.current.number + after.current.done)
        else:
            first_pass = after.current.number
        return self.feed.start_of(number, after.iteration, after, first_pass)

    def known_seed(self, role: Role) -> int | None:
        """The job's seed without asking other ranks, or None if it would be a random one."""
        known = [each for each in (self.feed.position.seed, self.feed.options.seed) if each is not None]
        if known:
            return int(known[0])
        return self._seed(role) if is_seeded() and len(ranks_of(self.feed.options)) == 1 else None

    def _seed(self, role: Role) -> int:
        if self._default_seed is None and self.feed.options.seed is None:
            self._default_seed = next_seed(trains=role.trains)
        return self._default_seed or 0

    def _take_back_look(self, loop: Loop) -> None:
        """Undo a look's effect on the position.

        The pass number still advances, so the next look shows another batch, unless a checkpoint's pass is unfinished.
        """
        feed, before = self.feed, self._before.position
        is_resumed_pass = self._before.is_restored and not (before.epoch_done and before.current.done)
        if feed.fetcher.state is PassState.OPEN:
            feed.opener.once.warn(
                f"A look at {loop.epoch.run.role.name} has taken a batch from an iterator that cannot start again, so "
                "the next epoch lacks it. Pass restart=, or give epochwise.Stream a function."
            )
        elif loop.outcome.begun == 0 or is_resumed_pass:
            feed.progress.position = before
            feed.progress.loss = self._before.loss
            feed.progress.is_restored = self._before.is_restored
            return
        self._before_looks = self._before_looks or before
        feed.progress.loss = self._before.loss
        feed.progress.position = replace(before, seed=feed.position.seed, current=feed.position.current)
