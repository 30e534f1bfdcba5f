"""Gives each record its own random numbers, whichever rank, worker or thread loads it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from monai.data import SmartCacheDataset
from monai.transforms import Randomizable, Transform

from epochwise.cache.pipeline import is_sequence
from epochwise.order.seeds import derive
from epochwise.utils.generators import GENERATOR_TYPES, GlobalState, globals_kept, seed_generator, seed_globals
from epochwise.utils.walk import reachable


class RecordSeeder:
    """Finds all that draws random numbers in a pipeline once, and reseeds it for each record.

    `Compose.set_random_state` costs a hundred times as much, and misses transforms that are not in a `Compose`.
    """

    def __init__(self, pipeline: Any, *, use_globals: bool = True) -> None:
        things = list(reachable(pipeline))
        self._use_globals = use_globals  # threads share the global generators with the training step
        self._randomizables = [thing for thing in things if _draws(thing)]
        theirs = {id(vars(thing).get("R")) for thing in things if isinstance(thing, Randomizable)}
        self._generators = [each for each in things if isinstance(each, GENERATOR_TYPES) and id(each) not in theirs]
        self._states = [np.random.RandomState() for _ in self._randomizables]
        # A user's own `set_random_state` may seed something that cannot be seen from outside.
        self._custom = [
            not getattr(type(thing).set_random_state, "__module__", "").startswith("monai.")
            for thing in self._randomizables
        ]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Afterwards, every generator is as it was before."""
        with ExitStack() as stack:
            if self._use_globals:
                stack.enter_context(globals_kept())
            for thing in self._randomizables:
                stack.callback(setattr, thing, "R", thing.R)
            for generator in self._generators:
                stack.callback(_set_state, generator, _get_state(generator))
            yield

    def seed(self, seed: int) -> None:
        if self._use_globals:
            seed_globals(seed)
        for index, generator in enumerate(self._generators):
            seed_generator(generator, derive(seed, "generator", index))
        for index, (thing, state) in enumerate(zip(self._randomizables, self._states)):
            own = derive(seed, index) % 2**32
            state.seed(own)
            thing.R = state
            if self._custom[index]:
                thing.set_random_state(seed=own)

    def capture(self) -> list[Any]:
        """The state of all generators, to go on with a record in another process."""
        own = (*(thing.R for thing in self._randomizables), *self._generators)
        return [GlobalState.capture() if self._use_globals else None, *map(_get_state, own)]

    def resume(self, captured: list[Any]) -> None:
        shared, *own = captured
        if shared is not None:
            shared.restore()
        for thing, state in zip(self._randomizables, self._states):
            thing.R = state
        for generator, state in zip((*self._states, *self._generators), own, strict=True):
            _set_state(generator, state)


def seed_transforms(dataset: Any, seed: int) -> None:
    """For a dataset that loads as it yields. Its own generator is left alone: its workers may rely on it."""
    transforms = (thing for thing in reachable(dataset) if isinstance(thing, Transform) and _draws(thing))
    for index, transform in enumerate(transforms):
        vars(transform)["R"] = np.random.RandomState(derive(seed, index) % 2**32)


def _draws(thing: Any) -> bool:
    # SmartCacheDataset's generator shuffles its list, and must stay the same on all ranks.
    return isinstance(thing, Randomizable) and not is_sequence(thing) and not isinstance(thing, SmartCacheDataset)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)
