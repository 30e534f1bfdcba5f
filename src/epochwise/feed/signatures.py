"""Gives a function the fields of an options class as its arguments, for editors, type checkers and `help`."""

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
OptionsT = TypeVar("OptionsT")
FirstT = TypeVar("FirstT")
LoaderT = TypeVar("LoaderT", contravariant=True)
ResultT = TypeVar("ResultT", covariant=True)


class LoaderFunction(Protocol[LoaderT, P, ResultT]):
    def __call__(self, loader: LoaderT, *args: P.args, **kwargs: P.kwargs) -> ResultT: ...


def method_with(
    options: Callable[P, OptionsT],
) -> Callable[[Callable[[FirstT, OptionsT], None]], Callable[Concatenate[FirstT, P], None]]:
    """A decorator that turns `method(self, options)` into `method(self, <each option>)`."""
    return lambda method: _spread(method, options, by_name=False)


def function_with(
    options: Callable[P, OptionsT],
) -> Callable[[Callable[[FirstT, OptionsT], ResultT]], LoaderFunction[FirstT, P, ResultT]]:
    """A decorator that turns `function(loader, options)` into `function(loader, *, <each option>)`."""
    return lambda function: _spread(function, options, by_name=True)


def _spread(
    function: Callable[[FirstT, OptionsT], ResultT], options: Callable[..., OptionsT], *, by_name: bool
) -> Callable[..., ResultT]:
    written = inspect.signature(function)
    first = next(iter(written.parameters.values()))
    named = inspect.signature(options).parameters
    rest = [each.replace(kind=each.KEYWORD_ONLY) if by_name else each for each in named.values()]
    signature = written.replace(parameters=[first, *rest])

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> ResultT:
        if unknown := [name for name in kwargs if name not in signature.parameters]:
            raise TypeError(f"The options are those of PipelineHandler, got {', '.join(unknown)}.")
        given = signature.bind(*args, **kwargs).arguments
        return function(given.pop(first.name), options(**given))

    vars(call)["__signature__"] = signature
    return call
