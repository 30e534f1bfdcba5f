"""Keeps `state.epoch_length` true while epochs differ in length.

Ignite ends an epoch when its count of steps equals `epoch_length`, or when the data stops while that is None.
So the length is a forecast that stays ahead of the count, until the last step is handed out.
"""

from ignite.engine import Engine

from epochwise.feed.feed import DataFeed
from epochwise.utils.walk import length_of


class EpochLength(int):
    """A length that knows at which iteration its epoch began.

    MONAI's gradient accumulation, its `StatsHandler` and Ignite's `ProgressBar` all find the step within the
    epoch as `(iteration - 1) % epoch_length`. This keeps that formula right after an epoch of another length.
    The type also marks a value as ours rather than the user's.
    """

    began_at: int

    def __new__(cls, length: int, began_at: int = 0) -> "EpochLength":
        self = super().__new__(cls, length)
        self.began_at = began_at
        return self

    def __rmod__(self, iteration: int) -> int:
        return (iteration - self.began_at) % int(self)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class Counters:
    def __init__(self, engine: Engine, feed: DataFeed) -> None:
        self._engine = engine
        self._feed = feed
        self.expected: int | None = None
        self._began_at = 0
        self._hidden_max_iters: int | None = None
        self._early = 0
        self._derived_epochs = False
        vars(engine.state).setdefault("max_iters", None)  # older Ignite releases have none

    @property
    def fixed(self) -> int | None:
        return self._feed.epoch_length

    def before_run(self, length: int | None, data: object) -> None:
        state = self._engine.state
        if self._derived_epochs:
            state.max_epochs = None
            self._derived_epochs = False
        if length is not None and isinstance(state.epoch_length, EpochLength):
            # Ignite would refuse a `length` that differs from the one on the state, even if that is only our guess.
            guessed = not self.fixed and length_of(data) is None
            if guessed or length == state.epoch_length:
                state.epoch_length = length

    def read_users_length(self, option: int | None, data: object) -> None:
        given = self._engine.state.epoch_length
        if option is not None:
            self._feed.epoch_length = option
        elif not isinstance(given, EpochLength):
            self._feed.epoch_length = None if given is None or given == length_of(data) else given
            self.expected = self.expected or given
        self.show(self.fixed if self.fixed is not None else self.expected or None)

    def forecast(self, steps: int | None) -> None:
        if steps and not self.fixed:
            self.expected = steps
            self.show(steps)

    def begin_run(self) -> None:
        # MONAI's `evaluator.run(0)` starts from epoch -1 with `max_epochs` 1, and means a single pass.
        self._early = max(-self._engine.state.epoch, 0)

    def is_done(self) -> bool:
        """Ignite's rule for the end of a run, without `iteration >= epoch_length * max_epochs`, as epochs
        may differ.
        """
        state = self._engine.state
        if state.max_iters is not None:
            return state.iteration >= state.max_iters
        return state.max_epochs is not None and state.epoch + self._early >= state.max_epochs

    def end_run(self) -> None:
        self._early = 0

    def begin_epoch(self, steps_done: int) -> None:
        self._began_at = self._engine.state.iteration - steps_done
        self.show(self.fixed or self.expected or None)

    def before_step(self, *, last: bool) -> None:
        self.forecast(self._feed.fetcher.forecast)
        step = self._engine.state.iteration + 1 - self._began_at
        if last or self.fixed:
            self.show(step if last else self.fixed)
        elif self.expected or self._began_at:
            self.show(max(self.expected or 0, step + 1))
        else:
            self.show(None)

    def end_at_stop_iteration(self) -> None:
        """Make Ignite end the epoch at this `StopIteration`, by clearing `epoch_length`.

        Ignite then sets the length itself. `max_iters` is hidden meanwhile, or Ignite would derive `max_epochs` from
        it.
        """
        state = self._engine.state
        self._hidden_max_iters = state.max_iters
        state.epoch_length = None
        state.max_iters = None

    def go_on_at_stop_iteration(self) -> None:
        if self._engine.state.epoch_length is None:
            self.show(self._engine.state.iteration - self._began_at + 1)

    def end_epoch(self) -> None:
        state = self._engine.state
        if self._hidden_max_iters is not None:
            state.max_iters, self._hidden_max_iters = self._hidden_max_iters, None
        self.expected = state.iteration - self._began_at
        if state.max_iters is not None and self.expected and not self.fixed and length_of(state.dataloader) is None:
            # Derive `max_epochs`, as Ignite does once it knows a length. It is only a forecast, and does not end the
            # run.
            state.max_epochs = state.epoch - (state.iteration - state.max_iters) // self.expected
            self._derived_epochs = True
        self.show(self.fixed or self.expected or None)  # MONAI would never run again with a length of 0

    def show(self, length: int | None) -> None:
        self._engine.state.epoch_length = None if length is None else EpochLength(length, self._began_at)
