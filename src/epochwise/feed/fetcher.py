"""Fetches the steps of each epoch, and begins and ends the passes over the data. It moves no position."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from epochwise.feed.journal import Journal, PassBegan, PassEnded, StepTaken
from epochwise.feed.opener import Opener
from epochwise.feed.passes import EpochCounts, Pass, PassSummary, SourceChanged, TimedBatches, require_few
from epochwise.feed.run import Run, pass_config
from epochwise.feed.sameness import (
    ALL_SHARED,
    compare_items,
    generator_marks,
    mark_of_items,
    seeded_alike,
    with_rank_seeds,
)
from epochwise.feed.seed_trials import seeds_that_it_had
from epochwise.loading.pool import WorkerPool
from epochwise.loading.reader import BatchReader
from epochwise.order.position import Facts, PassPosition, Position
from epochwise.order.steps import Step
from epochwise.ranks.control import ControlGroup
from epochwise.sources.epochs import EpochNumbers
from epochwise.sources.protocol import PassConfig
from epochwise.sources.samplers import samplers_of
from epochwise.sources.spec import LoaderSpec
from epochwise.utils.events import emit
from epochwise.utils.messages import EpochwiseError, brief


class PassState(Enum):
    """The life of a pass. docs/architecture.md has a diagram of these states."""

    FRESH = "The data has served no pass, so the next one takes it as it is."
    OPEN = "A pass is being read."
    ENDED = "The pass has come to its end, and an engine has yet to be told that the data starts again."
    USED = "The data has served a pass, so the next one calls `restart` first."


@dataclass
class Fetching:
    """The state of one epoch's fetching."""

    run: Run
    control: ControlGroup
    journal: Journal
    length: int | None  # in steps, if the user has fixed it
    syncs_each_step: bool  # whether the ranks hear a request to stop before another step runs
    counts: EpochCounts = field(default_factory=EpochCounts)
    summary: PassSummary | None = None  # of the epoch's latest pass
    found_empty_pass: bool = False
    # The sizes of the shards that this rank has read, if it is not in lockstep with the others.
    own_shard_sizes: dict[int, int] = field(default_factory=dict)

    def is_over_at(self, position: Position) -> bool:
        if self.length:
            return position.steps >= self.length or self.found_empty_pass
        return position.current.done

    @property
    def watched(self) -> Callable[[BatchReader], TimedBatches]:
        return functools.partial(TimedBatches, once=self.run.once, activity=self.run.activity)

    @property
    def begins_together(self) -> bool:
        """Whether all ranks begin the next pass together. Those that are not in lockstep do so only for their first."""
        return self.run.in_lockstep or not self.run.has_read

    @property
    def is_over(self) -> bool:
        return self.is_over_at(self.journal.ahead)


@dataclass(frozen=True)
class PassOpening:
    """A loader has been taken apart, and its first record has yet to be read."""

    run: Run
    spec: LoaderSpec
    config: PassConfig
    epoch: int
    samplers: list[object]
    steps: int | None  # of the epoch, if it is this pass and its source has a length


class Fetcher:
    """Fetches the steps of one engine or loader. A pass may span several epochs, and an epoch several passes."""

    def __init__(self, opener: Opener) -> None:
        self.data: Any = None  # of the open pass, or of the next
        self.state = PassState.FRESH
        self.forecast: int | None = None  # the steps of the latest pass, if its source has a length
        self.saved_source: Facts = {}  # The first pass after a resume is compared with the checkpoint's source.
        self._opener = opener
        self._pool: WorkerPool | None = None
        self._pass: Pass | None = None
        self._spent_iterator: object = None  # the iterator that the last pass has used up
        self._epochs = EpochNumbers()
        # The data and length that the ranks have last compared, and the `PassSummary.holding` that came of it.
        self._compared: tuple[object, int | None, int | None] = object(), None, None

    @property
    def open_pass(self) -> Pass:
        assert self._pass is not None
        return self._pass

    def use(self, data: Any) -> None:
        """Take the data of a run that is starting."""
        if data is not self.data:
            self.replace_data(data)
        elif self.state is PassState.ENDED:
            self.state = PassState.USED

    def replace_data(self, data: Any) -> None:
        self.close_pass()
        self.data = data
        self.state = PassState.FRESH
        self._epochs.listen_to(data, samplers_of(data))

    def skip_first_pass(self) -> None:
        """Treat the first pass as over, for a checkpoint from a later one, so that the next pass calls `restart`."""
        self.state = PassState.ENDED

    def begin_epoch(self, epoch: Fetching) -> None:
        if self.state is PassState.OPEN:
            self.open_pass.go_on_with(epoch.run.activity, epoch.control, syncs_each_step=epoch.syncs_each_step)
            self.open_pass.was_cut |= not (epoch.length or epoch.journal.goes_on)
            epoch.summary = self.open_pass.summary

    def following(self, number: int) -> PassPosition:
        return PassPosition(number, done=False, source=self.saved_source)

    def next_step(self, epoch: Fetching, *, pause: bool) -> Step | None:
        """The next step, or None when the epoch is over. With `pause`, also None once before each new pass."""
        while not epoch.is_over:
            if self.state is PassState.ENDED and pause:
                self.state = PassState.USED
                return None
            if self.state is not PassState.OPEN:
                self._begin_pass(epoch)
            step = self._draw(epoch)
            if step is None:
                epoch.found_empty_pass = not self.open_pass.has_steps
                self._end_pass(epoch)
            elif not step.is_empty:
                self._end_pass_after(step, epoch)
                return step
        return None

    def take_counts(self, epoch: Fetching) -> None:
        """Move what the open pass has counted into the epoch's counts."""
        if self.state is PassState.OPEN:
            self.open_pass.hand_over_counts(epoch.counts)

    def abandon_pass(self, run: Run) -> None:
        """Close a pass that was cut short.

        One over an iterator stays open, with all that was read ahead, and goes on where it was, as in Ignite.
        """
        if self.state is PassState.OPEN and (run.options.restart or self.open_pass.cursor.iterator is None):
            self.close_pass()

    def close_pass(self) -> None:
        if self.state is PassState.OPEN and self._pool is not None:
            closed = self.open_pass
            self._pass = None
            self.state = PassState.USED
            self._pool.release()
            closed.batches.close()

    def close(self) -> None:
        self.close_pass()
        if self._pool is not None:
            self._pool.close()

    def _begin_pass(self, epoch: Fetching) -> None:
        run, ahead = epoch.run, epoch.journal.ahead
        start = self.following(ahead.current.number + 1) if ahead.current.done else copy.deepcopy(ahead.current)
        if self.state is not PassState.FRESH and run.options.restart is not None:
            data = run.options.restart()
            if not hasattr(data, "__iter__"):
                raise TypeError(f"restart() must return what you would hand to engine.run, got {brief(data)}.")
            self.data = data
        self.state = PassState.USED
        samplers = samplers_of(self.data)
        position, told, is_told_by_user = self._epochs.begin_pass(
            self.data, samplers, replace(ahead, current=start), is_an_epoch=not epoch.length
        )
        config = pass_config(run.options, position, run.role.uneven)
        _refuse_accelerate(self.data, dealt=config.split.deal and config.split.ranks > 1)
        spec = self._opener.spec(self.data, config, run.options)
        spec.epoch, spec.has_changed = told, is_told_by_user
        if run.role.trains and spec.options.get("persistent_workers"):
            spec.following = pass_config(
                run.options, replace(position, current=_after(position.current)), run.role.uneven
            )
        self.forecast, is_exact = spec.steps(config)
        emit(PassOpening(run, spec, config, ahead.epoch, samplers, None if epoch.length else self.forecast))
        with self._opener.once.filtering():
            if config.split.presharded:
                opened, shared = self._open_presharded(epoch, spec, config)
                position.seeding = replace(position.seeding, shared=shared)
            else:
                opened = self._open(epoch, spec, config)
            self._compare_new_data(epoch, opened)
        if opened.cursor.dealt and spec.source.length and is_exact:
            run.effects.foresee(opened.cursor.layout.short_step(spec.source.length))
        is_first, run.has_read = not run.has_read, True
        self._pass = opened
        self.state = PassState.OPEN
        self.saved_source = {}
        epoch.summary = opened.summary
        start = replace(position.current, source=opened.source_facts, layout=opened.layout_facts)
        start.readers = opened.cursor.arrangement
        epoch.journal.record(PassBegan(start, position.seeding, is_an_epoch=not epoch.length))
        opened.lockstep.prime()
        if is_first and run.knows_no_network:
            has_ended = epoch.control.numbers(opened.lockstep.has_no_batch, "to begin an epoch")
            if any(has_ended):
                run.refuse_broadcasts(epoch.control.name([rank for rank, each in enumerate(has_ended) if each]))

    def _open(self, epoch: Fetching, spec: LoaderSpec, config: PassConfig) -> Pass:
        own = epoch.journal.ahead.own
        self._pool = self._pool or WorkerPool(epoch.run.options.device_bytes)
        reader = BatchReader(spec, config, self._pool)
        is_own = own is not None and not own.common.current.begun
        return Pass(reader, epoch.watched, epoch.control, syncs_each_step=epoch.syncs_each_step, is_own=is_own)

    def _open_presharded(self, epoch: Fetching, spec: LoaderSpec, config: PassConfig) -> tuple[Pass, tuple[str, ...]]:
        """The pass, and the seeds that the ranks share. A job settles those once, as its script has seeded them."""
        shared, seen, is_begun = epoch.journal.ahead.seeding.shared, None, config.start.begun
        if epoch.begins_together:
            everyone = epoch.control.exchange((shared, generator_marks(spec) if shared is None else [], is_begun))
            shared = next((tuple(saved) for saved, _, _ in everyone if saved is not None), None)
            seen = seeded_alike([marks for _, marks, _ in everyone])
            is_begun = any(each for _, _, each in everyone)
        version = epoch.journal.ahead.seeding.upgraded_from
        if shared is None and is_begun and version and not spec.source.has_fingerprint:
            shared = seeds_that_it_had(spec, config, epoch.control, epoch.watched, version)
        if shared is not None or not config.start.begun:
            shared = shared if shared is not None else seen or ()
            return self._open(epoch, spec, with_rank_seeds(spec, config, shared)), shared
        # The position does not say which seeds this pass began with, so its fingerprint has to show it.
        for shared in (seen or (), ()):
            with contextlib.suppress(SourceChanged):
                return self._open(epoch, spec, with_rank_seeds(spec, config, shared)), shared
        return self._open(epoch, spec, with_rank_seeds(spec, config, ALL_SHARED)), ALL_SHARED

    def _compare_new_data(self, epoch: Fetching, opened: Pass) -> None:
        spec, config = opened.spec, opened.config
        split, length = config.split, spec.source.length
        if split.seeded and split.ranks > 1 and epoch.begins_together:
            is_new = self._compared[0] is not self.data or self._compared[1] != length
            if any(epoch.control.exchange(is_new)):
                if split.deal:
                    compare_items(spec, config, epoch.control, epoch.watched)
                self._compared = self.data, length, None if split.deal else mark_of_items(spec, config, epoch.watched)
        opened.summary.holding = self._compared[2]

    def _draw(self, epoch: Fetching) -> Step | None:
        run, opened, ahead = epoch.run, self.open_pass, epoch.journal.ahead
        iterator = opened.cursor.iterator
        may_be_spent = iterator is not None and iterator is self._spent_iterator and not ahead.current.begun
        try:
            step = opened.lockstep.next(run.stop, needs_last=run.role.accumulates)
        except Exception as error:
            if may_be_spent and not isinstance(error, EpochwiseError):
                raise _spent_error(iterator) from error
            raise
        if may_be_spent and step is None:
            raise _spent_error(iterator)
        if step is not None:
            self._record(step, epoch)
        return step

    def _record(self, step: Step, epoch: Fetching) -> None:
        run, opened, ahead = epoch.run, self.open_pass, epoch.journal.ahead
        if len(ahead.skipped) + len(step.skipped) > run.options.max_skipped:
            require_few(ahead.skipped + step.skipped, run.options.max_skipped, ahead.epoch)
        if run.control.rank == 0 or not run.in_lockstep:
            for each in filter(self._opener.once.first, step.skipped):
                run.logger.warning(f"epochwise: skipped {each}")
        is_free = run.control.ranks > 1 and not run.in_lockstep
        epoch.journal.record(StepTaken(step, opened.spec.repeats, opened.cursor.sampler_state, is_free))
        epoch.counts.hits += step.batch.hits
        epoch.counts.misses += step.batch.misses
        opened.has_steps |= not step.is_empty

    def _end_pass_after(self, step: Step, epoch: Fetching) -> None:
        """End the pass if `step` is its last, after drawing any empty steps that follow.

        With a fixed epoch length, those empty steps may belong to the next epoch, so the pass stays open for them.
        """
        if step.last and not (step.empty_after and epoch.length):
            for _ in range(step.empty_after):
                self._draw(epoch)
            self._end_pass(epoch)

    def _end_pass(self, epoch: Fetching) -> None:
        opened, current = self.open_pass, epoch.journal.ahead.current
        cursor, split = opened.cursor, opened.config.split
        if opened.was_cut and cursor.iterator is not None:
            _require_spent(cursor.iterator)
        sizes: dict[int, int] = {}
        if split.uneven == "drop" and split.ranks > 1 and not cursor.dealt:
            epoch.counts.dropped += opened.lockstep.unused_records()
            if not epoch.length:  # With a fixed length, another rank's stream may be endless.
                epoch.counts.dropped += cursor.records_left(opened.batches)
        elif split.uneven == "free" and split.ranks > 1:
            epoch.own_shard_sizes = cursor.shard_sizes(current.shards)
        else:
            sizes = cursor.shard_sizes(current.shards)
        was_spent = current.begun or cursor.iterator is self._spent_iterator
        self._spent_iterator = cursor.iterator if was_spent else None
        epoch.journal.record(PassEnded(sizes))
        self.take_counts(epoch)
        self.close_pass()
        self.state = PassState.ENDED


def _after(current: PassPosition) -> PassPosition:
    """The next pass, if the user's numbers go on counting too."""
    told, order = (None if each is None else each + 1 for each in (current.users_epoch, current.order_number))
    return PassPosition(current.number + 1, done=False, users_epoch=told, order_number=order)


def _refuse_accelerate(data: Any, *, dealt: bool) -> None:
    if dealt and getattr(data, "__dict__", {}).get("_is_accelerate_prepared") is True:
        raise EpochwiseError(
            "epochwise deals the records to the ranks, but Accelerate has split this loader already. Leave the loader "
            "out of accelerator.prepare(...), and give that only the model and the optimizer."
        )


def _require_spent(iterator: Iterator[object]) -> None:
    """Check that an iterator which has gone on into another epoch was right to do so, as it cannot start again."""
    try:
        next(iter(iterator))
    except Exception:  # Some sources fail when they are read past their end.
        return
    raise EpochwiseError(
        f"An iterator goes on where the epoch before has left it, so this epoch held only the rest of a pass. But "
        f"{brief(iterator)} starts again when it is iterated. To begin each epoch afresh, pass restart=lambda: data."
    )


def _spent_error(iterator: object) -> EpochwiseError:
    return EpochwiseError(
        f"Each pass needs data that starts again, but {brief(iterator)} is a one-shot iterator, and the last pass has "
        "spent it. Pass restart=, a function that returns fresh data, or give epochwise.Stream a function."
    )
