"""The iterator that the engine takes its batches from. All logic of when passes and epochs end is here."""

import copy
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine

from epochwise.basics.messages import EpochwiseError, brief
from epochwise.host.counters import Counters
from epochwise.host.passes import Pass, Tally
from epochwise.order.position import PassPosition, Position
from epochwise.ranks.lockstep import Step
from epochwise.sources.scans import continues

_NOTHING = object()


class Feed:
    def __init__(self, engine: Engine, counters: Counters, open_pass: Callable[[Any, Position], Pass]) -> None:
        self.position = Position()
        self.tally = Tally()
        self.open: Pass | None = None
        self.latest: Pass | None = None  # of this epoch, be it open or not
        self.step: Step | None = None  # handed out, and not yet run
        self.restart: Callable[[], Any] | None = None
        self.wish = 0  # to stop, which the other ranks have yet to agree to
        self.resumed = False
        self.on_pass_closed: Callable[[], None] = lambda: None
        self._engine, self._counters, self._open_pass = engine, counters, open_pass
        self._given: Any = _NOTHING  # to `run`
        self._unused = True  # `state.dataloader` has served no pass yet
        self._saved_source: dict[str, Any] = {}
        self._spent: Any = None  # the iterator that the last pass used up
        self._announce = False  # the next pass is preceded by DATALOADER_STOP_ITERATION
        self._announced = False  # and no batch has come since: Ignite would take a second one for the end

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        while not self.epoch_is_over():
            if self.open is None:
                if self._announce and not self._announced and self._engine.state.dataloader is not None:
                    self._announce, self._announced = False, True
                    self._counters.go_on_at_stop_iteration()
                    raise StopIteration
                self._begin_pass()
            step = self._next_step()
            if step is None:
                self.tally.empty_pass = not self.position.current.begun
                self._end_pass()
            elif step.filler and self.latest is not None and self.latest.plan.uneven == "free":
                self.commit(step, ran=False)
            else:
                fixed = self._counters.fixed
                self._counters.before_step(last=self.position.steps + 1 >= fixed if fixed else step.last)
                self.step, self._announced = step, False
                vars(self._engine.state)["filler"] = step.filler
                return step.data
        self._counters.end_at_stop_iteration()
        raise StopIteration

    def epoch_is_over(self) -> bool:
        if self._counters.fixed:
            return self.position.steps >= self._counters.fixed or self.tally.empty_pass
        return self.position.current.done

    def commit(self, step: Step, *, ran: bool = True) -> None:
        """The step function has returned. Only now does the position move."""
        position, current, source = self.position, self.position.current, self.open
        self.step = None
        position.iteration += ran
        position.steps += 1
        position.fillers += step.fillers if ran else 0
        self.tally.hits += step.batch.hits
        self.tally.misses += step.batch.misses
        if source is None:  # the step itself has called `set_data`
            position.records += step.records
            return
        current.sampler_state = source.reading.sampler_state
        current.repeats = (current.repeats + 1) % source.recipe.repeats
        if current.repeats == 0:
            position.records += step.records
            current.steps += 1
            current.taken += step.batch.taken if source.plan.one_source else 0
            current.fingerprint = step.fingerprint
            current.shards.consume(step.origins)
        if step.last:
            self._end_pass()

    def begin_run(self, *, reshuffle: bool) -> None:
        """With `reshuffle`, a run that starts from the beginning again does not repeat the order of the last."""
        state = self._engine.state
        if state.dataloader is not self._given:
            self._given, self._unused = state.dataloader, True
            self._close()
        self._announce = self._announced = False
        if self.resumed and state.iteration == self.position.iteration:
            return
        current = self.position.current
        if self.open is None:
            current.done = True
        if state.iteration == 0:
            run = self.position.run + (reshuffle and self.position.epoch > 0)
            self.position = Position(run=run, current=current if self.open else PassPosition())
            self.resumed, self._saved_source = False, {}

    def restore(self, position: Position) -> None:
        self._close()
        self.position, self.resumed, self._saved_source = position, True, position.current.source

    def begin_epoch(self) -> bool:
        """Whether this goes on with an epoch that a checkpoint was taken in."""
        state, position = self._engine.state, self.position
        going_on = self.resumed and not position.epoch_done and position.epoch == state.epoch
        self.tally, self.latest, self._announced = Tally(), self.open, False
        if not going_on:
            position.begin_epoch(state.epoch, state.iteration)
            if self.open is None and not self._counters.fixed:
                position.current = self._following(state.epoch)
        if self.resumed and position.current.number + position.current.done > 1:
            self._announce, self._unused = True, False  # the data given to `run` is that of the first pass
        self.resumed = False
        return going_on

    def set_data(self, data: Any) -> None:
        if self.open is not None:
            self._close()
            number = self.position.current.number + bool(self._counters.fixed)
            self.position.current = PassPosition(number, done=False)
        elif not self.position.current.begun:  # the user's choice of data is no change to report
            self.position.current.source = self._saved_source = {}
        self._unused, self._announce = True, False

    def abandon(self) -> None:
        """Leave the pass in its middle. An iterator that cannot rewind goes on later, as it would in Ignite."""
        self.step = None
        if self.open is not None and (self.restart is not None or not continues(self.open.iterator)):
            self._close()

    def cut_epoch_short(self) -> None:
        self.abandon()
        if self.open is None:
            self.position.current.done = True

    def fail(self) -> None:
        self.step = None
        self._close()

    def snapshot(self) -> Position:
        return copy.deepcopy(self.position)

    def take_counts(self) -> None:
        """Move what the open pass has counted into this epoch's tally."""
        if self.open is not None:
            self.tally.dropped += self.open.reading.dropped
            self.tally.wait_seconds += self.open.wait_seconds
            self.open.reading.dropped, self.open.wait_seconds = 0, 0.0

    def _following(self, number: int) -> PassPosition:
        """The first pass after a resume is compared with the checkpoint's source."""
        return PassPosition(number, done=False, source=self._saved_source)

    def _begin_pass(self) -> None:
        state, position = self._engine.state, self.position
        if position.current.done:
            position.current = self._following(position.current.number + 1)
        if not self._unused and self.restart is not None:
            data = self.restart()
            if not hasattr(data, "__iter__"):
                raise TypeError(f"restart() must return what you would hand to engine.run, got {brief(data)}.")
            state.dataloader = data
        self._unused = self._announce = False
        self.open = self.latest = self._open_pass(state.dataloader, position)
        self._saved_source = {}

    def _next_step(self) -> Step | None:
        assert self.open is not None
        doubtful = self._spent is not None and self.open.iterator is self._spent and not self.position.current.begun
        try:
            step = self.open.lockstep.next(self.wish)
        except Exception as error:
            if doubtful and not isinstance(error, EpochwiseError):
                raise self._spent_error() from error
            raise
        if doubtful and step is None:
            raise self._spent_error()
        return step

    def _spent_error(self) -> EpochwiseError:
        return EpochwiseError(
            f"Each pass needs data that starts again, but {brief(self._spent)} is a one-shot iterator, and the last "
            "pass has spent it. Give the handler restart=, a function that returns fresh data, or give "
            "epochwise.Stream a function as its source."
        )

    def _end_pass(self) -> None:
        source, position = self.open, self.position
        assert source is not None
        plan = source.plan
        if plan.uneven == "drop" and plan.ranks > 1 and (source.by_shards or not plan.deal):
            self.tally.dropped += source.lockstep.unused_records()
            if not self._counters.fixed:  # else another rank's stream may be endless
                self.tally.dropped += source.reading.records_left()
        elif source.by_shards and (plan.uneven != "free" or plan.ranks == 1):
            progress = position.current.shards
            position.shard_sizes = {shard: progress.count(shard) for shard in range(source.shard_count)}
        position.current.done, self._announce = True, True
        self._spent = source.iterator if position.current.begun or source.iterator is self._spent else None
        self._close()

    def _close(self) -> None:
        self.take_counts()
        if self.open is not None:
            self.open = None
            self.on_pass_closed()
