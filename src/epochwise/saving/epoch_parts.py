"""Parts that depend on how an epoch has begun: the schedulers built at its top, and the weights of its sampler."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from monai.data import DistributedWeightedRandomSampler
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR
from torch.utils.data import WeightedRandomSampler

from epochwise.formats.plain import Devices, from_plain, to_plain
from epochwise.saving.parts import TORCH_SCHEDULERS, Part, Schedule, checksum
from epochwise.sources.samplers import samplers_of
from epochwise.utils.messages import EpochwiseError

EPOCH_SCHEDULERS = "the epoch's schedulers"

_listeners: "weakref.WeakSet[EpochSchedulers]" = weakref.WeakSet()


class EpochSchedulers(Part[list[Any]]):
    """The schedulers that the code at the top of the running epoch has built, as a warm-up often is.

    That code runs again after a restart, and the schedulers that it then builds get the states of these. No other
    scheduler that is built during the job would come back, so it is an error if one steps.
    """

    is_optional = True

    def __init__(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        super().__init__([])
        self._optimizers = list(optimizers)
        self._lacking: list[str] = []
        self._is_at_top = False
        self._steps: weakref.WeakKeyDictionary[object, int | None] = weakref.WeakKeyDictionary()
        _hear_schedulers()
        _listeners.add(self)

    def begin(self) -> None:
        self.thing.clear()
        self._is_at_top = True

    def note(self, scheduler: Any) -> None:
        if any(scheduler.optimizer is each for each in self._optimizers):
            self._steps[scheduler] = None
            if self._is_at_top:
                self.thing.append(scheduler)

    def before_step(self) -> None:
        self._is_at_top = False
        for scheduler in [each for each in self._steps if each not in self.thing]:
            now = getattr(scheduler, "last_epoch", None)
            if self._steps[scheduler] not in (None, now):
                raise EpochwiseError(
                    f"A checkpoint must hold each scheduler that steps, but a {type(scheduler).__name__} was built "
                    "during the job, and not at the top of this epoch. Build it before the job starts, and add it to "
                    f"parts=. To leave it out, pass parts={{{EPOCH_SCHEDULERS!r}: None}}."
                )
            self._steps[scheduler] = now
        if self._lacking:
            raise EpochwiseError(
                f"A resumed epoch must build the schedulers that it had begun with, but {self._lacking[0]} is missing. "
                f"Build it before the loop and add it to parts=. To go on without it, pass "
                f"parts={{{EPOCH_SCHEDULERS!r}: None}}."
            )

    def save(self) -> object:
        return [(type(each).__name__, Schedule(each).save()) for each in self.thing]

    def load(self, saved: Any, devices: Devices) -> None:
        built = self.thing[len(self.thing) - len(saved) :]
        kinds = [kind for kind, _ in saved]
        self._lacking = [] if kinds == [type(each).__name__ for each in built] else kinds
        for scheduler, (_, state) in zip(built, () if self._lacking else saved):
            Schedule(scheduler).load(state, devices)


@functools.cache
def _hear_schedulers() -> None:
    """An optimizer does not know its schedulers, so their constructors are wrapped. They do what they did before."""

    def heard(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def __init__(self: object, *args: object, **kwargs: object) -> None:
            build(self, *args, **kwargs)
            for listener in list(_listeners):
                listener.note(self)

        return __init__

    for kind in (*TORCH_SCHEDULERS, SequentialLR, ChainedScheduler):
        setattr(kind, "__init__", heard(vars(kind)["__init__"]))  # noqa: B010


class SamplerWeights(Part[Any]):
    """The weights of a sampler, once the job has changed them. Until then, an edited script can bring others."""

    is_optional = True

    def __init__(self, sampler: object) -> None:
        super().__init__(sampler)
        self._unchanged: int | None = checksum(to_plain(self.thing.weights))
        self._drawn_with: object = None  # the weights that the running epoch's order was drawn with
        self._set_aside: object = None

    def before_fetching(self, *, resumes: bool) -> None:
        """A resumed epoch must draw its order again, from the weights that it had begun with."""
        if not resumes:
            self._drawn_with = self._copy()
        elif self._drawn_with is not None:
            self._set_aside = self._copy()
            self._put(self._drawn_with)

    def after_fetching(self) -> None:
        if self._set_aside is not None:
            self._put(self._set_aside)
            self._set_aside = None

    def save(self) -> object:
        now = self._copy()
        if checksum(now) != self._unchanged:
            self._unchanged = None
        return {} if self._unchanged is not None else {"now": now, "drawn with": self._drawn_with}

    def load(self, saved: Any, devices: Devices) -> None:
        if saved:
            if len(weights := from_plain(saved["now"])) != len(self.thing.weights):
                raise ValueError(f"It has {len(weights)} weights, and the sampler has {len(self.thing.weights)}.")
            self._put(saved["now"])
            self._unchanged, self._drawn_with, self._set_aside = None, saved["drawn with"], None

    def _copy(self) -> object:
        weights = self.thing.weights
        return to_plain(weights.clone() if torch.is_tensor(weights) else weights)

    def _put(self, saved: object) -> None:
        """In place where that is possible, because the script may hold the same tensor."""
        own, weights = self.thing.weights, from_plain(saved)
        if torch.is_tensor(own) and torch.is_tensor(weights) and own.dtype == weights.dtype:
            own.copy_(weights)
        else:
            self.thing.weights = weights.clone() if torch.is_tensor(weights) else weights


def weights_of_samplers(loader: object) -> dict[str, Part]:
    kinds = WeightedRandomSampler | DistributedWeightedRandomSampler
    found = [each for each in samplers_of(loader) if isinstance(each, kinds)]
    return {"sampler weights": SamplerWeights(found[0])} if found else {}
