"""How one epoch moves the position: at once for the fetching, and for real when each step has run.

fetched    pass begins, step 1, step 2, step 3, pass ends      <- `ahead` has had all of these
run        pass begins, step 1                                 <- the position has had these
"""

import copy
from collections import deque
from dataclasses import dataclass, field, replace

from epochwise.order.position import PassPosition, Position
from epochwise.order.steps import Step


@dataclass
class Progress:
    """How far the steps have come that have really run. A checkpoint holds this."""

    position: Position = field(default_factory=Position)
    is_restored: bool = False  # It comes from a checkpoint, and no epoch has begun since.


@dataclass(frozen=True)
class PassBegan:
    start: PassPosition

    def apply(self, position: Position) -> None:
        position.current = copy.deepcopy(self.start)


@dataclass(frozen=True)
class StepTaken:
    step: Step
    repeats: int  # how often the loader runs each batch
    sampler_state: str | None
    numbers_empty_steps: bool  # Ranks that are not in lockstep must do so, to agree on the number of each step.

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
    """One thread may `record` while another calls the rest."""

    def __init__(self, progress: Progress, start: Position) -> None:
        self.ahead = copy.deepcopy(start)
        self.goes_on = start.records > 0  # with an epoch of which some steps ran before a checkpoint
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
        self._progress.is_restored, self._start = False, None
        self.catch_up()

    def catch_up(self) -> None:
        """Move the position up to the next step that has not run."""
        while self._waiting and not _must_run(self._waiting[0]):
            self._waiting.popleft().apply(self._progress.position)

    def commit(self) -> None:
        """The next step has run."""
        self.catch_up()
        if self._waiting:  # Else the step itself has loaded a checkpoint.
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
        """Fetch from the position as it is now."""
        self._waiting.clear()
        self.ahead = copy.deepcopy(self._progress.position)


def _must_run(change: Change) -> bool:
    return isinstance(change, StepTaken) and not change.step.is_empty
