"""How the core tells the observers in `watch/` what happens, without knowing them.

An event is a frozen dataclass that stands beside the code that emits it. An observer returns nothing to the core, and
its errors do not reach the job.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

E = TypeVar("E")
A = TypeVar("A")
R = TypeVar("R")

Observer = Callable[[E], Iterator[None] | None]

_observers: defaultdict[type, list[Observer[object]]] = defaultdict(list)
_UNOBSERVED = contextlib.nullcontext()


def on(kind: type[E]) -> Callable[[Observer[E]], Observer[E]]:
    """A decorator that has a function called with each event of this kind."""

    def subscribe(observer: Observer[E]) -> Observer[E]:
        _observers[kind].append(cast(Observer[object], observer))
        return observer

    return subscribe


def emit(event: object) -> None:
    for observer in _observers[type(event)]:
        _guarded(observer, event)


def during(event: object) -> contextlib.AbstractContextManager[None]:
    """Emit an event that lasts as long as the block. An observer may yield once, to wait for its end."""
    return _observed(event) if _observers[type(event)] else _UNOBSERVED


@contextlib.contextmanager
def _observed(event: object) -> Iterator[None]:
    waiting = [rest for observer in _observers[type(event)] if (rest := _guarded(observer, event)) is not None]
    try:
        for rest in waiting:
            _guarded(_advance, rest)
        yield
    finally:
        for rest in reversed(waiting):
            _guarded(_advance, rest)


def _advance(observer: Iterator[None]) -> None:
    next(observer, None)


def _guarded(call: Callable[[A], R], argument: A) -> R | None:
    try:
        return call(argument)
    except Warning:  # The user has asked for warnings to be errors.
        raise
    except Exception:
        logging.getLogger("epochwise").exception("epochwise: a hint could not be given. The job is not affected.")
        return None
