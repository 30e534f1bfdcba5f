"""Gives each record its own random numbers, whichever rank, worker or thread loads it.

*Twins* are transforms or generators of one class that the script has seeded alike, as it does to give an image and its
label the same crop. They must get one seed here too.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch
from monai.data import SmartCacheDataset, ZipDataset
from monai.transforms import Randomizable, Transform
from torch.utils.data import Dataset, StackDataset

from epochwise.cache.wrapper import CachedPipeline
from epochwise.order.seeds import derive
from epochwise.utils.generators import (
    GENERATOR_TYPES,
    GlobalState,
    RandomGenerator,
    device_states,
    get_state,
    globals_borrowed,
    seed_generator,
    seed_globals,
    set_state,
)
from epochwise.utils.pipeline import is_sequence
from epochwise.utils.walk import reachable


class RecordSeeder:
    """Finds everything in a pipeline that draws random numbers, once, and reseeds it for each record.

    `Compose.set_random_state` costs a hundred times as much, and misses transforms that are not in a `Compose`.
    """

    def __init__(self, pipeline: object, *, use_globals: bool = True, twins_in: object = None) -> None:
        # What a class holds is shared by all threads, so it can no more be seeded for a record than a global generator.
        things = list(reachable(pipeline, through_classes=use_globals))
        self._use_globals = use_globals  # False in threads, which share the global generators with the training step.
        self._randomizables = [thing for thing in things if _draws(thing)]
        theirs = {id(vars(thing).get("R")) for thing in things if isinstance(thing, Randomizable)}
        self._generators = [each for each in things if isinstance(each, GENERATOR_TYPES) and id(each) not in theirs]
        self.notes_draws = self.drew_globally = False  # With the first, the second says if a global generator moved.
        self._seeded: GlobalState | None = None
        self._seed = 0
        self._devices: list[tuple[torch.Generator, torch.Tensor]] = []  # CUDA's generators, with the states to restore
        self._drawers: list[Any] = [*self._randomizables, *self._generators]
        self._labels: list[tuple[int | str, ...]] = [(number,) for number in _numbers(things, self._randomizables)]
        self._labels += [("generator", index) for index in range(len(self._generators))]
        self._twins = _twins(twins_in, self._drawers)  # those that still have seeds of their own
        self._states = [np.random.RandomState() for _ in self._randomizables]
        # A user's own `set_random_state` may seed something that cannot be seen from outside.
        self._custom = [
            not getattr(type(thing).set_random_state, "__module__", "").startswith("monai.")
            for thing in self._randomizables
        ]

    @property
    def drawers(self) -> set[int]:
        """The ids of all that it seeds."""
        return set(map(id, self._drawers))

    @property
    def has_missed_cuda(self) -> bool:
        """Whether CUDA has been started since the last seeding, so that its generators were not seeded."""
        return self._use_globals and not self._devices and torch.cuda.is_initialized()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Wrap the loading of records, to restore every generator afterwards."""
        with ExitStack() as stack:
            if self._use_globals:
                stack.enter_context(globals_borrowed())
                stack.callback(self._restore_devices)
                stack.callback(self._note_draws)
            for thing in self._randomizables:
                stack.callback(setattr, thing, "R", thing.R)
            for generator in self._generators:
                stack.callback(set_state, generator, get_state(generator))
            yield

    def seed(self, seed: int) -> None:
        self._seed = seed
        if self._use_globals:
            self._note_draws()
            seed_globals(seed)
            self._seed_devices(seed)
        count = len(self._randomizables)
        for index in (*range(count, len(self._drawers)), *range(count)):
            self._seed_one(index)
        if self.notes_draws:
            self._seeded = GlobalState.capture()

    def joins_twins(self) -> bool:
        """Give twins one seed from now on, if two have drawn for this record. It must then be loaded again.

        Those that serve different records keep their own seeds, on which checkpoints rely.
        """
        if not any(sum(map(self._has_moved, group)) > 1 for group in self._twins):
            return False
        while self._twins:
            first, *others = self._twins.pop()
            for index in others:
                self._labels[index] = self._labels[first]
        return True

    def capture(self) -> list[object]:
        """The state of all generators, so that another process can finish a record."""
        own = (*(thing.R for thing in self._randomizables), *self._generators)
        return [self._seed, GlobalState.capture() if self._use_globals else None, *map(get_state, own)]

    def has_drawn(self, seed: int) -> bool:
        """Whether anything has drawn since `seed(seed)`. The generators are seeded again."""
        after = self.capture(), device_states() if self._devices else []
        self.seed(seed)
        return pickle.dumps(after) != pickle.dumps((self.capture(), device_states() if self._devices else []))

    def resume(self, captured: list[Any]) -> None:
        seed, shared, *own = captured
        if shared is None:
            seed_globals(seed)
        else:
            shared.restore()
        self._seed_devices(seed)
        for thing, state in zip(self._randomizables, self._states):
            thing.R = state
        for generator, state in zip((*self._states, *self._generators), own, strict=True):
            set_state(generator, state)

    def _seed_one(self, index: int) -> None:
        thing, own = self._drawers[index], derive(self._seed, *self._labels[index])
        if index >= len(self._states):
            seed_generator(thing, own)
            return
        thing.R = self._states[index]
        thing.R.seed(own % 2**32)
        if self._custom[index]:
            thing.set_random_state(seed=own % 2**32)

    def _has_moved(self, index: int) -> bool:
        """It compares the next number with the first, as numpy takes ten times as long to show a state."""
        numbers = []
        for _ in range(2):
            generator = _generator_of(self._drawers[index])
            if isinstance(generator, torch.Generator):
                numbers.append(torch.rand((), generator=generator, device=generator.device).item())
            else:
                numbers.append(generator.random())
            self._seed_one(index)
        return numbers[0] != numbers[1]

    def _seed_devices(self, seed: int) -> None:
        if torch.cuda.is_initialized():  # Seeding must not start CUDA, least of all in a worker.
            self._devices = self._devices or [(each, each.get_state()) for each in torch.cuda.default_generators]
            for generator, _ in self._devices:
                generator.manual_seed(derive(seed, "device"))

    def _restore_devices(self) -> None:
        while self._devices:
            generator, state = self._devices.pop()
            generator.set_state(state)

    def _note_draws(self) -> None:
        if self._seeded is not None:
            self.drew_globally |= self._seeded.moved()
            self._seeded = None


def seed_transforms(dataset: object, seed: int) -> None:
    """Seed the transforms of an opaque dataset. Its own generator is left alone, as its workers may rely on it."""
    things = reachable(dataset, through_classes=True)
    transforms = [thing for thing in things if isinstance(thing, Transform) and _draws(thing)]
    # Nothing shows here which transforms draw for one record, so those of an inner dataset keep their own seeds.
    twins = _twins(dataset, transforms, lambda each: each is not dataset and isinstance(each, Dataset))
    firsts = {index: group[0] for group in twins for index in group}
    for index, transform in enumerate(transforms):
        own = derive(seed, firsts.get(index, index)) % 2**32
        state = vars(transform)["R"] = _Seeded(own)
        state.first_seed = own


class _Seeded(np.random.RandomState):
    """Twins that have been seeded here stay twins, even if one of them draws more than the other."""

    first_seed: int


def _twins(root: object, drawers: Sequence[object], stop: Callable[[object], bool] | None = None) -> list[list[int]]:
    """Each group of twins, as indices of `drawers`. Only code that is not MONAI's or torch's can pair them by hand."""
    indices = {id(each): index for index, each in enumerate(drawers)}

    def groups_among(things: Iterable[object]) -> list[list[int]]:
        groups, users = defaultdict[object, list[int]](list), Counter[object]()
        for thing in (each for each in things if id(each) in indices):
            generator = _generator_of(thing)
            if not isinstance(generator, GENERATOR_TYPES):
                continue
            state = generator.first_seed if isinstance(generator, _Seeded) else pickle.dumps(get_state(generator))
            # Those that share one generator draw after each other, so they are no twins.
            users[type(thing), id(generator)] += 1
            groups[type(thing), state, users[type(thing), id(generator)]].append(indices[id(thing)])
        return [sorted(group) for group in groups.values() if len(group) > 1]

    if root is None or not groups_among(drawers):
        return []
    holders = filter(_is_other_code, reachable(root, lambda each: _is_other_code(each) or bool(stop and stop(each))))
    return [group for each in holders for group in groups_among(reachable(each, stop, through_classes=True))]


def _is_other_code(thing: object) -> bool:
    package = type(thing).__module__.partition(".")[0]
    return isinstance(thing, FunctionType) or package not in ("builtins", "epochwise", "monai", "torch")


def _generator_of(drawer: Any) -> RandomGenerator:
    return drawer.R if isinstance(drawer, Randomizable) else drawer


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
