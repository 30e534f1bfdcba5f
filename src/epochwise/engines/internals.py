"""The private parts of Ignite's `Engine` that epochwise uses. Only instances are changed, never a class of Ignite's."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine

Fire = Callable[[], None]
EventHandler = Callable[..., object]


def extend(engine: Engine, mixin: type) -> None:
    """Put `mixin`'s methods before the engine's own. Functions set on the instance would be reference cycles."""
    engine.__class__ = _subclass(type(engine), mixin)  # type: ignore[arg-type]


@functools.cache
def _subclass(base: type, mixin: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__, "__qualname__": base.__qualname__})


def wrap_step(engine: Engine, around: Callable[[Engine, Callable[[], object]], object]) -> None:
    step: Any = engine._process_function
    # MONAI's engines hold a bound method of their own. Keep only its function, to avoid a reference cycle.
    if getattr(step, "__self__", None) is engine:
        method = step.__func__
        engine._process_function = lambda engine, batch: around(engine, lambda: method(engine, engine, batch))
    else:
        wrapper = functools.wraps(step)(lambda engine, batch: around(engine, lambda: step(engine, batch)))
        engine._process_function = wrapper


def own_step(engine: Engine) -> object:
    """The step function that the engine was given. None if it is a method of the engine."""
    return getattr(engine._process_function, "__wrapped__", None)


def enter_epoch(engine: Engine, batches: Iterator[object], steps_done: int) -> None:
    engine._dataloader_iter = batches
    engine._init_iter = steps_done


def is_paused(engine: Engine) -> bool:
    """Whether `run` has returned because of `interrupt`."""
    return engine._internal_run_generator is not None


def forget_failed_run(engine: Engine) -> None:
    """Ignite keeps the dead generator of a run that raised, and the next `run` would return without running."""
    engine._internal_run_generator = None


def knows_event(engine: Engine, event: object) -> bool:
    return event in engine._allowed_events


def handlers_on(engine: Engine, event: object) -> list[tuple[EventHandler, tuple[object, ...]]]:
    """Each handler of an event, with the arguments that it was attached with."""
    return [(handler, args) for handler, args, _ in engine._event_handlers.get(event, ())]


def all_handlers(engine: Engine) -> list[object]:
    """The objects behind all handlers, and their arguments, in an order that is the same on every rank."""
    entries = (entry for event in engine._allowed_events for entry in engine._event_handlers.get(event, ()))
    return [each for handler, args, kwargs in entries for each in (owner_of(handler), *args, *kwargs.values())]


def owner_of(handler: object) -> object:
    """The object behind a handler, which may be a bound method under an event filter."""
    handler = getattr(handler, "__wrapped__", handler) if hasattr(handler, "_parent") else handler
    return getattr(handler, "__self__", handler)


@contextmanager
def rerouted(engine: Engine, event: object, choose: Callable[[EventHandler], EventHandler | None]) -> Iterator[None]:
    """For one firing, call `choose(handler)` in place of each handler for which that gives a function."""
    originals: dict[EventHandler, EventHandler] = {}

    def stand_in(handler: EventHandler) -> EventHandler:
        if (other := choose(handler)) is None:
            return handler
        proxy = functools.partial(other)
        # Ignite finds a handler by `_parent` when it is asked to remove it.
        vars(proxy)["_parent"] = getattr(handler, "_parent", lambda: handler)
        originals[proxy] = handler
        return proxy

    def swap(change: Callable[[EventHandler], EventHandler]) -> None:
        entries = engine._event_handlers.get(event, [])
        entries[:] = [(change(handler), args, kwargs) for handler, args, kwargs in entries]

    swap(stand_in)
    try:
        yield
    finally:
        swap(lambda handler: originals.get(handler, handler) if isinstance(handler, functools.partial) else handler)


def skip(*args: object, **kwargs: object) -> None:
    """A stand-in for a handler that must not run."""


def fire_plainly(engine: Engine, event: object) -> None:
    """Call an event's handlers, with nothing of epochwise around them."""
    Engine._fire_event(engine, event)
