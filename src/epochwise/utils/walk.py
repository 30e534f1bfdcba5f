"""Finding things inside pipelines and inside records."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from torch.utils.data import DataLoader, Dataset

from epochwise.utils.code import closure_values, global_values

_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, PurePath)
_NOT_LOADING = (type, ModuleType, DataLoader, torch.optim.Optimizer, torch.nn.Module, logging.Logger)
_SHORT = 64


def reachable(root: Any, stop: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Every object that `root` holds, `root` first, in an order that is the same in every process."""
    seen: dict[int, Any] = {}  # holds each object, so that its id is not used again
    stack = [root]
    while stack:
        thing = stack.pop()
        if isinstance(thing, _DATA) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        yield thing
        if stop is None or not stop(thing):
            stack.extend(reversed(_parts(thing)))


def _parts(thing: Any) -> list[Any]:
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
    if hasattr(type(thing), "fire_event"):  # an engine, which leads to everything
        return []
    if hasattr(type(thing), "walked_parts"):  # our own wrappers leave out their bookkeeping
        return thing.walked_parts()
    return list(getattr(thing, "__dict__", {}).values())


def leaves_of(value: Any) -> Iterator[Any]:
    """All that nested dicts, lists and tuples hold."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item)
    else:
        yield value


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to all but dicts, lists and tuples. A container in which nothing changes is not copied."""
    if isinstance(value, dict):
        changed = {key: new for key, old in value.items() if (new := map_leaves(old, change)) is not old}
        if changed:
            value = copy.copy(value)
            value.update(changed)
        return value
    if isinstance(value, list | tuple):
        items = [map_leaves(item, change) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return change(value)


def replaced(thing: Any, **attributes: Any) -> Any:
    """A shallow copy with other attributes. The user's own objects are never changed."""
    twin = object.__new__(type(thing))
    vars(twin).update(vars(thing), **attributes)
    return twin


@contextmanager
def overridden(thing: Any, values: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(thing)[name] for name in values if name in vars(thing)}
    vars(thing).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(thing).pop(name, None)
        vars(thing).update(before)
