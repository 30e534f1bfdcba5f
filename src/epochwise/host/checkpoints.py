"""The position travels inside the engine's own `state_dict`, under a key that a stock engine ignores."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers.param_scheduler import BaseParamScheduler
from monai.handlers import LrScheduleHandler

from epochwise.basics.messages import Once, warn
from epochwise.host.counters import Counters
from epochwise.host.engine import handlers_on, owner_of
from epochwise.host.feed import Feed
from epochwise.order.position import PassPosition, Position

KEY = "epochwise"


class Checkpoints:
    """Neither saving nor loading is a collective."""

    def __init__(self, engine: Engine, feed: Feed, counters: Counters, once: Once) -> None:
        self._engine, self._feed, self._counters, self._once = engine, feed, counters, once
        self._window_start: Position | None = None
        self._stock_save: Callable[[], Any] = engine.state_dict
        self._stock_load = engine.load_state_dict
        vars(engine).update(state_dict=self._save, load_state_dict=self._load)

    def before_step(self) -> None:
        """Accumulated gradients are in no checkpoint, so one from inside a window goes back to the window's start."""
        window = getattr(self._engine, "accumulation_steps", 1)
        if window > 1 and self._feed.position.steps % window == 0:
            self._window_start = self._feed.snapshot()

    def _position(self) -> Position:
        position, start = self._feed.position, self._window_start
        window = getattr(self._engine, "accumulation_steps", 1)
        inside = position.steps % window != 0 and not position.epoch_done and not self._feed.epoch_is_over()
        return start if inside and start is not None and start.epoch == position.epoch else position

    def _save(self) -> "OrderedDict[str, Any]":
        saved = OrderedDict(self._stock_save())
        position = self._position()
        length = self._engine.state.epoch_length
        saved["epoch_length"] = None if length is None else int(length)
        if position.epoch > 0:
            position.epoch_length = self._counters.fixed
            saved["iteration"] = position.iteration  # without a step that has begun, or has raised
            saved["epoch_length"] = self._counters.fixed or _stock_length(position, saved["epoch_length"])
            saved[KEY] = position.to_plain()
            self._check_order_of_handlers()
        return saved

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            return self._stock_load(state_dict)
        state = self._engine.state
        saved = dict(state_dict)
        position = Position.from_plain(saved.pop(KEY)) if KEY in saved else None
        length, iteration = saved.get("epoch_length"), saved.get("iteration")
        if iteration and not length:  # from inside a first pass of unknown length, which Ignite refuses
            saved["epoch_length"] = iteration + 1
        self._stock_load(saved)
        if position is None:
            position = self._guess_position(length)
        else:
            state.iteration, state.epoch = position.iteration, position.epoch - (not position.epoch_done)
            self._counters.fixed = position.epoch_length or self._counters.fixed
        self._counters.show(self._counters.fixed or length)
        self._window_start = None
        self._feed.restore(position)
        return None

    def _guess_position(self, length: int | None) -> Position:
        state = self._engine.state
        if state.iteration and (not length or state.iteration % length):
            warn(
                f"This checkpoint was made without epochwise, so the position within epoch {state.epoch + 1} is "
                "unknown. That epoch starts again from its first record."
            )
        return Position(epoch=state.epoch, iteration=state.iteration, current=PassPosition(state.epoch))

    def _check_order_of_handlers(self) -> None:
        """An event that has begun counts as done, so a scheduler after the saver would lose a step."""
        event = self._engine.last_event_name
        if event not in (Events.EPOCH_COMPLETED, Events.ITERATION_COMPLETED):
            return
        owners = [owner_of(handler) for handler, _ in handlers_on(self._engine, event)]
        savers = [index for index, owner in enumerate(owners) if "Checkpoint" in type(owner).__name__]
        late = [owner for owner in owners[savers[0] :] if is_scheduler(owner)] if savers else []
        if late:
            self._once.warn(
                f"The checkpoint is taken before {type(late[0]).__name__} has run, so a resumed run would miss one of "
                "its steps. Attach the scheduler first and the checkpoint handler after it."
            )


def is_scheduler(owner: Any) -> bool:
    return isinstance(owner, BaseParamScheduler | LrScheduleHandler)


def _stock_length(position: Position, length: int | None) -> int:
    """A length from which a stock engine derives the epoch, as `iteration // length`, or else an earlier one."""
    finished = position.epoch - (not position.epoch_done)
    if length and position.iteration // length == finished:
        return length
    if finished == 0:
        return position.iteration + 1
    length = max(position.iteration // finished, 1)
    return length + (position.iteration // length > finished)
