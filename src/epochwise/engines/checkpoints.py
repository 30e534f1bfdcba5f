"""Saves the position inside the engine's own `state_dict`, under a key that a stock engine ignores."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from epochwise.engines.counters import Counters
from epochwise.engines.roles import accumulation_steps
from epochwise.feed.feed import DataFeed
from epochwise.formats.position import read_position
from epochwise.order.position import KEY, PassPosition, Position
from epochwise.utils.messages import warn


class Checkpoints:
    """Adds the position to an engine's `state_dict`, and loads it from there. Neither is a collective."""

    def __init__(self, engine: Engine, feed: DataFeed, counters: Counters) -> None:
        self._engine = engine
        self._feed = feed
        self._counters = counters
        self._window_start: Callable[[], dict[str, Any]] | None = None

    def before_step(self) -> None:
        """Remember the position at the start of each window of gradient accumulation.

        The user's checkpoints lack the accumulated gradients, so one that is saved inside a window resumes at its
        start.
        """
        window = accumulation_steps(self._engine)
        if window > 1 and self._feed.position.steps % window == 0:
            self._window_start = self._feed.state_dict_for_later()

    def _position(self) -> dict[str, Any]:
        position, start = self._feed.position, self._window_start
        window = accumulation_steps(self._engine)
        length = self._feed.epoch_length
        is_over = position.steps >= length if length else position.current.done
        is_inside_window = position.steps % window != 0 and not position.epoch_done and not is_over
        if is_inside_window and start is not None and start()["epoch"] == position.epoch:
            return start()
        return self._feed.state_dict()

    def save(self, stock: Mapping[str, object]) -> OrderedDict[str, object]:
        """The state for a saver of the user's own, such as MONAI's `CheckpointSaver`."""
        return self.with_position(stock, self._position())

    def with_position(self, stock: Mapping[str, object], position: dict[str, Any]) -> OrderedDict[str, object]:
        saved, length = OrderedDict(stock), self._engine.state.epoch_length
        saved["epoch_length"] = length = None if length is None else int(length)
        if position["epoch"] > 0:
            # Ignite's own count includes a step that is still running, or that has raised.
            saved["iteration"] = position["iteration"]
            saved["epoch_length"] = self._counters.fixed or _stock_length(position, length)
            saved[KEY] = position
        return saved

    def load(self, state_dict: Mapping[str, Any], stock_load: Callable[[Any], None]) -> None:
        if not isinstance(state_dict, Mapping):
            return stock_load(state_dict)
        state, saved = self._engine.state, dict(state_dict)
        position = read_position(saved.pop(KEY)) if KEY in saved else None
        length, iteration = saved.get("epoch_length"), saved.get("iteration")
        # Ignite refuses to load a checkpoint from inside a first pass of unknown length, so make a length up.
        if iteration and length is None:
            saved["epoch_length"] = iteration + 1
        stock_load(saved)
        if position is not None:
            state.iteration = position.iteration
            state.epoch = position.epoch - (not position.epoch_done)
        self._feed.restore(position or self._start_of_epoch(length))
        self._window_start = None
        return self._counters.show(self._counters.fixed or length)

    def _start_of_epoch(self, length: int | None) -> Position:
        state = self._engine.state
        if state.iteration and (not length or state.iteration % length):
            warn(
                f"This checkpoint was made without epochwise, so the position within epoch {state.epoch + 1} is "
                "unknown. That epoch starts again from its first record."
            )
        return Position(epoch=state.epoch, iteration=state.iteration, current=PassPosition(state.epoch))


def _stock_length(position: Mapping[str, Any], length: int | None) -> int:
    """An `epoch_length` from which a stock engine derives the right epoch, as `iteration // epoch_length`.

    If there is no such length, the result gives an earlier epoch.
    """
    finished, iteration = position["epoch"] - (not position["epoch_done"]), position["iteration"]
    if length and iteration // length == finished:
        return length
    if finished == 0:
        return iteration + 1
    length = max(iteration // finished, 1)
    return length + (iteration // length > finished)
