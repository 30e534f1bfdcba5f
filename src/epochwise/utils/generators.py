"""The three global random generators: Python's, numpy's and torch's (CPU)."""

import os
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from epochwise.utils.frames import frame_of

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


def seed_globals(seed: int) -> None:
    # Each gets different bits of the seed, because from one 32-bit seed Python and torch would draw what numpy draws.
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed >> 31)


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


class _Turns:
    """A lock on the global generators, so that a thread that fetches ahead does not seed them during a step."""

    def __init__(self) -> None:
        self.start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.start_afresh)

    def start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._holder = 0

    @contextmanager
    def own_turn(self) -> Iterator[None]:
        lock = self._lock
        while not lock.acquire(timeout=0.05):
            # Go on without the lock, because its holder may be waiting for the very batch that this thread is to load.
            if self._holder_is_blocked():
                yield
                return
        self._holder = threading.get_ident()
        try:
            yield
        finally:
            lock.release()

    def _holder_is_blocked(self) -> bool:
        frame = frame_of(self._holder)
        return frame is None or frame.f_code is threading.Condition.wait.__code__


own_turn = _Turns().own_turn


@contextmanager
def globals_borrowed() -> Iterator[None]:
    """Give loading code sole use of the global generators, and restore them afterwards."""
    with own_turn(), globals_kept():
        yield


def isolated(items: Iterable[T], seed: int) -> Iterator[T]:
    """Iterate with a private state of the global generators, so that all ranks draw alike and training is
    unaffected.
    """
    with globals_borrowed():
        seed_globals(seed)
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
