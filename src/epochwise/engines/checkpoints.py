"""The position travels inside the engine's own `state_dict`, under a key that a stock engine ignores."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers.param_scheduler import BaseParamScheduler
from monai.handlers import LrScheduleHandler

from epochwise.engines.counters import Counters
from epochwise.engines.internals import handlers_on, owner_of
from epochwise.engines.roles import accumulation_steps
from epochwise.feed.feed import DataFeed
from epochwise.order.position import KEY, PassPosition, Position
from epochwise.utils.messages import warn


class Checkpoints:
    """Neither saving nor loading is a collective."""

    def __init__(self, engine: Engine, feed: DataFeed, counters: Counters) -> None:
        self._engine, self._feed, self._counters = engine, feed, counters
        self._window_start: dict[str, Any] | None = None

    def before_step(self) -> None:
        """Accumulated gradients are in no checkpoint, so one from inside a window goes back to the window's start."""
        window = accumulation_steps(self._engine)
        if window > 1 and self._feed.position.steps % window == 0:
            self._window_start = self._feed.state_dict()

    def exact(self, stock: Mapping[str, Any], *, epoch_open: bool) -> "OrderedDict[str, Any]":
        """For a checkpoint that holds the gradients too, and knows which handlers have run."""
        return self._with_position(stock, self._feed.state_dict() | ({"epoch_done": False} if epoch_open else {}))

    def _position(self) -> dict[str, Any]:
        position, start = self._feed.position, self._window_start
        window = accumulation_steps(self._engine)
        is_over = position.steps >= length if (length := self._feed.epoch_length) else position.current.done
        inside = position.steps % window != 0 and not position.epoch_done and not is_over
        return start if inside and start is not None and start["epoch"] == position.epoch else self._feed.state_dict()

    def save(self, stock: Mapping[str, Any]) -> "OrderedDict[str, Any]":
        """For a saver of the user's own."""
        saved = self._with_position(stock, self._position())
        if KEY in saved:
            self._check_order_of_handlers()
        return saved

    def _with_position(self, stock: Mapping[str, Any], position: dict[str, Any]) -> "OrderedDict[str, Any]":
        saved, length = OrderedDict(stock), self._engine.state.epoch_length
        saved["epoch_length"] = None if length is None else int(length)
        if position["epoch"] > 0:
            saved["iteration"] = position["iteration"]  # without a step that has begun, or has raised
            saved["epoch_length"] = self._counters.fixed or _stock_length(position, saved["epoch_length"])
            saved[KEY] = position
        return saved

    def load(self, state_dict: Mapping[str, Any], stock_load: Callable[[Any], None]) -> None:
        if not isinstance(state_dict, Mapping):
            return stock_load(state_dict)
        state, saved = self._engine.state, dict(state_dict)
        position = Position.from_plain(saved.pop(KEY)) if KEY in saved else None
        length, iteration = saved.get("epoch_length"), saved.get("iteration")
        if iteration and length is None:  # from inside a first pass of unknown length, which Ignite refuses
            saved["epoch_length"] = iteration + 1
        stock_load(saved)
        if position is not None:
            state.iteration, state.epoch = position.iteration, position.epoch - (not position.epoch_done)
        self._feed.restore(position or self._guess_position(length))
        self._window_start = None
        return self._counters.show(self._counters.fixed or length)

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
            self._feed.opener.once.warn(
                f"The checkpoint is taken before {type(late[0]).__name__} has run, so a resumed run would miss one of "
                "its steps. Attach the scheduler first and the checkpoint handler after it."
            )


def is_scheduler(owner: Any) -> bool:
    return isinstance(owner, BaseParamScheduler | LrScheduleHandler)


def _stock_length(position: Mapping[str, Any], length: int | None) -> int:
    """A length from which a stock engine derives the epoch, as `iteration // length`, or else an earlier one."""
    finished, iteration = position["epoch"] - (not position["epoch_done"]), position["iteration"]
    if length and iteration // length == finished:
        return length
    if finished == 0:
        return iteration + 1
    length = max(iteration // finished, 1)
    return length + (iteration // length > finished)
