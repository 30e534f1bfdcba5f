"""The three global random generators: Python's, numpy's and torch's (CPU)."""

import os
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from epochwise.order.seeds import Seeds

T = TypeVar("T")

_SEED_BYTES = 8  # torch's state begins with the number that it was seeded with.

RandomGenerator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class GlobalState(NamedTuple):
    python: tuple[object, ...]
    numpy: Any
    torch: np.ndarray

    @classmethod
    def capture(cls) -> "GlobalState":
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())

    def restore(self) -> None:
        random.setstate(self.python)
        kind, words, *rest = self.numpy
        np.random.set_state((kind, words.tolist(), *rest))  # numpy reads a list several times faster
        torch.set_rng_state(torch.from_numpy(self.torch))

    def moved(self, *, but_for_the_seed: bool = False) -> bool:
        """Whether anything has drawn from a global generator since this state was captured."""
        now = self.capture()
        same_numpy = self.numpy[2:] == now.numpy[2:] and self.numpy[1].tobytes() == now.numpy[1].tobytes()
        start = _SEED_BYTES if but_for_the_seed else 0
        same_torch = self.torch[start:].tobytes() == now.torch[start:].tobytes()
        return not (same_numpy and same_torch and self.python == now.python)


def device_states() -> list[bytes]:
    """The state of each CUDA device's generator."""
    generators: Iterable[torch.Generator] = torch.cuda.default_generators  # none until CUDA is in use
    return [each.get_state().numpy().tobytes() for each in generators]


def seed_globals(seed: int | Seeds) -> None:
    seeds = seed if isinstance(seed, Seeds) else Seeds.equal(seed)
    # Each gets different bits of its seed, because from one 32-bit seed Python and torch would draw what numpy draws.
    random.seed(seeds.python)
    np.random.seed(seeds.numpy % 2**32)
    torch.default_generator.manual_seed(seeds.torch >> 31)


def seed_generator(generator: RandomGenerator, seed: int) -> None:
    """Seed one object of `GENERATOR_TYPES` in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def get_state(generator: RandomGenerator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.get_state() if isinstance(generator, np.random.RandomState) else generator.getstate()


def set_state(generator: RandomGenerator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the global generators as they were found."""
    state = GlobalState.capture()
    try:
        yield
    finally:
        state.restore()


Turn = AbstractContextManager[object]  # a lock on the global generators

_shared_turn = threading.RLock()
_loading_turn: ContextVar[Turn | None] = ContextVar("loading_turn", default=None)
# A worker has generators of its own, and nobody would release its copy of the lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _loading_turn.set(None))


def own_turn() -> Turn:
    """The lock that a step holds, so that a thread that fetches ahead does not seed the generators meanwhile."""
    return _shared_turn


@contextmanager
def loading_in(turn: Turn) -> Iterator[None]:
    """Make this thread's loading code wait for `turn` before it touches the global generators."""
    token = _loading_turn.set(turn)
    try:
        yield
    finally:
        _loading_turn.reset(token)


@contextmanager
def globals_borrowed() -> Iterator[None]:
    """Give loading code sole use of the global generators, and restore them afterwards."""
    with _loading_turn.get() or nullcontext(), globals_kept():
        yield


def isolated(items: Iterable[T], seeds: Seeds) -> Iterator[T]:
    """Iterate with a private state of the global generators, so that all ranks draw alike and training is
    unaffected.
    """
    with globals_borrowed():
        seed_globals(seeds)
        iterator = iter(items)
        own = GlobalState.capture()
    while True:
        with globals_borrowed():
            own.restore()
            try:
                item = next(iterator)
            except StopIteration:
                return
            own = GlobalState.capture()
        yield item
