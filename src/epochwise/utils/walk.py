"""Finding things inside pipelines and inside records."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from monai.transforms import Transform
from torch.utils.data import DataLoader, Dataset

from epochwise.utils.code import closure_values, global_values
from epochwise.utils.messages import warn

T = TypeVar("T")

_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, PurePath)
_NOT_LOADING = (type, ModuleType, DataLoader, torch.optim.Optimizer, torch.nn.Module, logging.Logger)
_SHORT = 64
_LONGEST_SEARCHED = 10_000
_MOST_THINGS = 1_000_000


def reachable(root: object, stop: Callable[[object], bool] | None = None) -> Iterator[Any]:
    """Every object that `root` holds, `root` first, in an order that is the same in every process."""
    seen: dict[int, object] = {}  # holds each object, so that its id is not used again
    stack = [root]
    long_lists: list[Any] = []
    while stack or long_lists:
        # Long lists are searched last, so that they cannot shift the order of the walk, which decides each transform's
        # seed.
        if not stack:
            stack.extend(reversed(_actors_in(long_lists.pop(0))))
            continue
        thing = stack.pop()
        if isinstance(thing, _DATA) or id(thing) in seen:
            continue
        if len(seen) == _MOST_THINGS:
            warn(
                f"A {type(root).__name__} leads to more than {_MOST_THINGS:,} objects, and the rest were not looked "
                "at. A random transform among them is not seeded for each record. Keep it closer to the dataset."
            )
            return
        seen[id(thing)] = thing
        # The parts are taken before the yield, because a mock gains a part whenever the caller asks it for one.
        parts = parts_in(thing)
        yield thing
        if stop is None or not stop(thing):
            stack.extend(reversed(parts))
            if not parts and isinstance(thing, dict | list | tuple):
                long_lists.append(thing)


def defines(thing: object, name: str) -> bool:
    """Whether the class of `thing` has this attribute. Unlike `hasattr`, it runs no code that could invent one."""
    return any(name in vars(base) for base in type(thing).__mro__)


def _actors_in(records: Any) -> list[object]:
    """The callables and datasets in a long list that begins with something else."""
    if len(records) > _LONGEST_SEARCHED:
        return []
    values = records.values() if isinstance(records, dict) else records
    kinds = {kind for kind in set(map(type, values)) if issubclass(kind, Dataset | Callable)}
    return [value for value in values if type(value) in kinds] if kinds else []


def parts_in(thing: Any) -> list[Any]:
    """What `thing` holds directly."""
    if isinstance(thing, dict | list | tuple):
        values = thing.values() if isinstance(thing, dict) else thing
        # A long list of anything but transforms or datasets is a list of records. Walking it would cost seconds.
        records = len(thing) > _SHORT and not (callable(first := next(iter(values))) or isinstance(first, Dataset))
        return [] if records else list(values)
    if isinstance(thing, FunctionType):
        return [*closure_values(thing).values(), *global_values(thing).values(), *(thing.__defaults__ or ())]
    if isinstance(thing, MethodType):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, _NOT_LOADING) and not isinstance(thing, Transform):
        return []
    if defines(thing, "fire_event"):  # This is an engine, which would lead to everything.
        return []
    if defines(thing, "walked_parts"):  # epochwise's own wrappers list their parts, to leave out their bookkeeping.
        return thing.walked_parts()
    return list(getattr(thing, "__dict__", {}).values())


def leaves_of(value: object, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """All that nested dicts, lists and tuples hold. `outer` has the ids of those around it, as one may hold itself."""
    if not isinstance(value, dict | list | tuple):
        yield value
    elif id(value) not in outer:
        outer = (*outer, id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item, outer)


def map_leaves(value: object, change: Callable[[Any], Any], outer: tuple[int, ...] = ()) -> Any:
    """Apply `change` to all but dicts, lists and tuples. A container in which nothing changes is not copied."""
    if not isinstance(value, dict | list | tuple):
        return change(value)
    if id(value) in outer:
        return value
    outer = (*outer, id(value))
    if isinstance(value, dict):
        changed = {key: new for key, old in value.items() if (new := map_leaves(old, change, outer)) is not old}
        if changed:
            value = copy.copy(value)
            value.update(changed)
        return value
    items = [map_leaves(item, change, outer) for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def replaced(thing: T, **attributes: object) -> T:
    """A shallow copy with other attributes. The user's own objects are never changed."""
    twin = object.__new__(type(thing))
    vars(twin).update(vars(thing), **attributes)
    return twin


@contextmanager
def overridden(thing: object, values: Mapping[str, object]) -> Iterator[None]:
    before = {name: vars(thing)[name] for name in values if name in vars(thing)}
    vars(thing).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(thing).pop(name, None)
        vars(thing).update(before)
