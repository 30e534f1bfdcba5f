"""Gives each record its own random numbers, whichever rank, worker or thread loads it."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from monai.data import SmartCacheDataset, ZipDataset
from monai.transforms import Randomizable, Transform
from torch.utils.data import StackDataset

from epochwise.cache.pipeline import is_sequence
from epochwise.cache.wrapper import CachedPipeline
from epochwise.order.seeds import derive
from epochwise.utils.generators import (
    GENERATOR_TYPES,
    GlobalState,
    get_state,
    globals_borrowed,
    seed_generator,
    seed_globals,
    set_state,
)
from epochwise.utils.walk import reachable


class RecordSeeder:
    """Finds everything in a pipeline that draws random numbers, once, and reseeds it for each record.

    `Compose.set_random_state` costs a hundred times as much, and misses transforms that are not in a `Compose`.
    """

    def __init__(self, pipeline: object, *, use_globals: bool = True) -> None:
        # What a class holds is shared by all threads, so it can no more be seeded for a record than a global generator.
        things = list(reachable(pipeline, through_classes=use_globals))
        self._use_globals = use_globals  # False in threads, which share the global generators with the training step.
        self._randomizables = [thing for thing in things if _draws(thing)]
        theirs = {id(vars(thing).get("R")) for thing in things if isinstance(thing, Randomizable)}
        self._generators = [each for each in things if isinstance(each, GENERATOR_TYPES) and id(each) not in theirs]
        self._numbers = _numbers(things, self._randomizables)
        self._states = [np.random.RandomState() for _ in self._randomizables]
        # A user's own `set_random_state` may seed something that cannot be seen from outside.
        self._custom = [
            not getattr(type(thing).set_random_state, "__module__", "").startswith("monai.")
            for thing in self._randomizables
        ]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Wrap the loading of records, to restore every generator afterwards."""
        with ExitStack() as stack:
            if self._use_globals:
                stack.enter_context(globals_borrowed())
            for thing in self._randomizables:
                stack.callback(setattr, thing, "R", thing.R)
            for generator in self._generators:
                stack.callback(set_state, generator, get_state(generator))
            yield

    def seed(self, seed: int) -> None:
        if self._use_globals:
            seed_globals(seed)
        for index, generator in enumerate(self._generators):
            seed_generator(generator, derive(seed, "generator", index))
        for index, (thing, state) in enumerate(zip(self._randomizables, self._states)):
            own = derive(seed, self._numbers[index]) % 2**32
            state.seed(own)
            thing.R = state
            if self._custom[index]:
                thing.set_random_state(seed=own)

    def capture(self) -> list[object]:
        """The state of all generators, so that another process can finish a record."""
        own = (*(thing.R for thing in self._randomizables), *self._generators)
        return [GlobalState.capture() if self._use_globals else None, *map(get_state, own)]

    def has_drawn(self, seed: int) -> bool:
        """Whether anything has drawn since `seed(seed)`. The generators are seeded again."""
        after = self.capture()
        self.seed(seed)
        return pickle.dumps(after) != pickle.dumps(self.capture())

    def resume(self, captured: list[Any]) -> None:
        shared, *own = captured
        if shared is not None:
            shared.restore()
        for thing, state in zip(self._randomizables, self._states):
            thing.R = state
        for generator, state in zip((*self._states, *self._generators), own, strict=True):
            set_state(generator, state)


def seed_transforms(dataset: object, seed: int) -> None:
    """Seed the transforms of an opaque dataset. Its own generator is left alone, as its workers may rely on it."""
    things = reachable(dataset, through_classes=True)
    transforms = (thing for thing in things if isinstance(thing, Transform) and _draws(thing))
    for index, transform in enumerate(transforms):
        vars(transform)["R"] = np.random.RandomState(derive(seed, index) % 2**32)


def _numbers(things: list[object], randomizables: list[object]) -> list[int]:
    """The number from which each randomizable's seed is derived.

    Matching transforms of zipped pipelines get the same number, and so the same draws, as under MONAI's loader.
    """
    numbers = {id(thing): number for number, thing in enumerate(randomizables)}
    for zipped in (thing for thing in things if isinstance(thing, ZipDataset | StackDataset)):
        parts = zipped.data if isinstance(zipped, ZipDataset) else zipped.datasets
        firsts: dict[tuple[int, int], int] = {}  # by the place in the pipeline, and the place within that transform
        for part in parts.values() if isinstance(parts, dict) else parts:
            left, place = [thing for thing in reachable(part) if _draws(thing)], 0
            while left:
                inner = [id(thing) for thing in reachable(left[0]) if _draws(thing)]
                for depth, key in enumerate(inner):
                    numbers[key] = firsts.setdefault((place, depth), numbers[key])
                left, place = [thing for thing in left if id(thing) not in inner], place + 1
    return [numbers[id(thing)] for thing in randomizables]


def _draws(thing: object) -> bool:
    only_passes_seeds_on = is_sequence(thing) or isinstance(thing, CachedPipeline)
    # SmartCacheDataset's generator shuffles its list, and must stay the same on all ranks.
    return isinstance(thing, Randomizable) and not only_passes_seeds_on and not isinstance(thing, SmartCacheDataset)
