"""Tracks two positions in an epoch: how far the fetching has come, and how far the steps have really run.

fetched    pass begins, step 1, step 2, step 3, pass ends      <- applied to `Journal.ahead`
run        pass begins, step 1                                 <- applied to `Progress.position`
"""

import copy
from collections import deque
from dataclasses import dataclass, field, replace

from epochwise.order.position import PassPosition, Position, Seeding
from epochwise.order.steps import Step
from epochwise.step.step_loss import EpochLoss


@dataclass
class Progress:
    """The position after the steps that have really run. This is what a checkpoint holds."""

    position: Position = field(default_factory=Position)
    loss: EpochLoss = field(default_factory=EpochLoss)
    is_restored: bool = False  # whether it was loaded from a checkpoint, and no epoch has begun since


@dataclass(frozen=True)
class PassBegan:
    start: PassPosition
    seeding: Seeding | None = None
    is_an_epoch: bool = False

    def apply(self, position: Position) -> None:
        position.current = copy.deepcopy(self.start)
        position.seeding = self.seeding or position.seeding
        if self.is_an_epoch and self.seeding is not None:
            start, usual = self.start, (None, self.start.number + (self.seeding.offset or 0))
            position.numbering.pop(position.epoch, None)
            if start.number != position.epoch or start.users_epoch not in usual or start.order_number not in usual:
                position.numbering[position.epoch] = start.number, start.users_epoch, start.order_number


@dataclass(frozen=True)
class StepTaken:
    step: Step
    repeats: int  # how often the loader runs each batch
    sampler_state: str | None
    # Ranks that are not in lockstep count empty steps too, so that they agree on the number of each step.
    numbers_empty_steps: bool

    def apply(self, position: Position) -> None:
        step, current = self.step, position.current
        if not step.is_empty:
            position.iteration += 1
            position.fillers += step.counts.count(0)
        if not step.is_empty or self.numbers_empty_steps:
            position.steps += 1
        position.skipped += step.skipped
        current.sampler_state = self.sampler_state
        current.repeats = (current.repeats + 1) % self.repeats
        if current.repeats == 0:
            position.records += step.records
            current.steps += 1
            current.taken += step.taken
            current.fingerprint = step.fingerprint
            current.shards.consume(step.origins)


@dataclass(frozen=True)
class PassEnded:
    shard_sizes: dict[int, int]

    def apply(self, position: Position) -> None:
        position.current.done = True
        position.shard_sizes = self.shard_sizes or position.shard_sizes


Change = PassBegan | StepTaken | PassEnded


class Journal:
    """The queue of changes to the position that wait for their step to run.

    One thread may call `record` while another calls the other methods.
    """

    def __init__(self, progress: Progress, start: Position) -> None:
        self.ahead = copy.deepcopy(start)
        self.goes_on = start.records > 0  # whether this epoch resumes after steps that ran before a checkpoint
        self._progress = progress
        self._start: Position | None = start
        self._waiting: deque[Change] = deque()

    @property
    def has_begun(self) -> bool:
        return self._start is None

    def record(self, change: Change) -> None:
        change.apply(self.ahead)
        self._waiting.append(change)

    def begin(self, iteration: int) -> None:
        """Move the position into this epoch."""
        assert self._start is not None
        self._progress.position = replace(self._start, iteration=iteration)
        self._progress.loss = EpochLoss(self._start.loss)
        self._progress.is_restored = False
        self._start = None
        self.catch_up()

    def catch_up(self) -> None:
        """Move the position up to the next step that has not run."""
        while self._waiting and not _must_run(self._waiting[0]):
            self._waiting.popleft().apply(self._progress.position)

    def commit(self) -> None:
        """Move the position past the step that has just run."""
        self.catch_up()
        if self._waiting:  # The queue is empty if the step itself has loaded a checkpoint.
            self._waiting.popleft().apply(self._progress.position)
        self.catch_up()

    def after_next_step(self) -> Position:
        """What the position will be once the running step is committed."""
        position = copy.deepcopy(self._progress.position)
        for number, change in enumerate(self._waiting.copy()):
            if number > 0 and _must_run(change):
                break
            change.apply(position)
        return position

    def forget_unrun(self) -> None:
        self.catch_up()
        self.drop_waiting()

    def drop_waiting(self) -> None:
        """Discard the changes that wait, so that fetching continues from the current position."""
        self._waiting.clear()
        self.ahead = copy.deepcopy(self._progress.position)


def _must_run(change: Change) -> bool:
    return isinstance(change, StepTaken) and not change.step.is_empty
