"""The private parts of Ignite's `Engine` that epochwise uses. Only instances are changed, never a class."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine

Fire = Callable[[], None]


def wrap_events(engine: Engine, around: Callable[[Any, Fire], None]) -> None:
    """`around(event, fire)` acts before and after all handlers of an event, in whatever order they were attached."""
    fire = engine._fire_event
    vars(engine)["_fire_event"] = lambda event, *args, **kwargs: around(event, lambda: fire(event, *args, **kwargs))


def wrap_step(engine: Engine, around: Callable[[Callable[[], Any]], Any]) -> None:
    step = engine._process_function
    engine._process_function = functools.wraps(step)(lambda engine, batch: around(lambda: step(engine, batch)))


def step_function(engine: Engine) -> Any:
    return getattr(engine._process_function, "__wrapped__", engine._process_function)


def feed_from(engine: Engine, batches: Iterator[Any], on_set_data: Callable[[Any], None]) -> None:
    """The engine takes its batches from `batches`, while `state.dataloader` stays the user's own object."""

    def set_data(data: Any) -> None:
        engine.state.dataloader = data
        engine._dataloader_iter = batches
        on_set_data(data)

    length_of = engine._get_data_length
    vars(engine).update(
        set_data=set_data,
        _setup_dataloader_iter=lambda: setattr(engine, "_dataloader_iter", batches),
        _get_data_length=lambda data: length_of(data) or None,  # one rank may well have nothing
    )


def enter_epoch(engine: Engine, batches: Iterator[Any], steps_done: int) -> None:
    engine._dataloader_iter, engine._init_iter = batches, steps_done


def decide_end_of_run(engine: Engine, is_done: Callable[[], bool]) -> None:
    vars(engine)["_is_done"] = lambda state: is_done()


def is_paused(engine: Engine) -> bool:
    """Whether `run` has returned because of `interrupt`."""
    return engine._internal_run_generator is not None


def forget_failed_run(engine: Engine) -> None:
    """Ignite keeps the dead generator of a run that raised, and the next `run` would return without running."""
    engine._internal_run_generator = None


def knows_event(engine: Engine, event: Any) -> bool:
    return event in engine._allowed_events


def handlers_on(engine: Engine, event: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each handler of an event, with the arguments that it was attached with."""
    return [(handler, args) for handler, args, _ in engine._event_handlers.get(event, ())]


def owner_of(handler: Any) -> Any:
    """The object behind a handler, which may be a bound method under an event filter."""
    handler = getattr(handler, "__wrapped__", handler) if hasattr(handler, "_parent") else handler
    return getattr(handler, "__self__", handler)


@contextmanager
def rerouted(engine: Engine, event: Any, choose: Callable[[Any], Callable[..., Any] | None]) -> Iterator[None]:
    """For one firing, call `choose(handler)` in place of each handler for which that gives a function."""
    originals: dict[Any, Any] = {}

    def stand_in(handler: Any) -> Any:
        if (other := choose(handler)) is None:
            return handler
        proxy = functools.partial(other)
        vars(proxy)["_parent"] = getattr(handler, "_parent", lambda: handler)  # so that it can still be removed
        originals[proxy] = handler
        return proxy

    def swap(change: Callable[[Any], Any]) -> None:
        entries = engine._event_handlers.get(event, [])
        entries[:] = [(change(handler), args, kwargs) for handler, args, kwargs in entries]

    swap(stand_in)
    try:
        yield
    finally:
        swap(lambda handler: originals.get(handler, handler) if isinstance(handler, functools.partial) else handler)


def skip(*args: Any, **kwargs: Any) -> None:
    """A stand-in for a handler that must not run."""
