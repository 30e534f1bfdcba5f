"""Finding things inside pipelines and inside records."""

import copy
import functools
import logging
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch.utils.data import DataLoader, Dataset

from epochwise.utils.code import closure_values, global_values, is_users, values_taken

T = TypeVar("T")

_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, PurePath)
_NOT_LOADING = (type, ModuleType, DataLoader, torch.optim.Optimizer, torch.nn.Module, logging.Logger)
_DRAWING = (Randomizable, random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_SHORT = 64


def reachable(
    root: object, stop: Callable[[object], bool] | None = None, *, through_classes: bool = False
) -> Iterator[Any]:
    """Every object that `root` holds, `root` first, in an order that is the same in every process.

    Of a long list it yields only what is callable, draws or is a dataset, at any depth. With `through_classes`, it also
    follows the attributes and methods of the user's classes and modules, and looks into sets and networks.

    The order decides each transform's seed, so it is part of the stored formats. New places to look in must come last.
    """
    seen: dict[int, object] = {}  # holds each object, so that its id is not used again
    stack = [root]
    long_lists = deque[Iterable[object]]()
    last: list[object] = []
    while stack or long_lists or last:
        if not stack:
            if long_lists:
                stack = _actors_in(list(long_lists.popleft()))[::-1]
            else:
                stack, last = last[::-1], []
            continue
        thing = stack.pop()
        if issubclass(type(thing), _DATA) or id(thing) in seen or _attribute(thing, "__class__") is None:
            continue
        seen[id(thing)] = thing
        # The parts are taken before the yield, because a mock gains a part whenever the caller asks it for one.
        parts, others = parts_in(thing, through_classes=through_classes)
        yield thing
        if stop is not None and stop(thing):
            continue
        if isinstance(thing, dict | list | tuple) and len(parts) > _SHORT and not _is_step(parts[0]):
            long_lists.append(parts)
        else:
            stack.extend(reversed(parts))
        last += others


def defines(thing: object, name: str) -> bool:
    """Whether the class of `thing` has this attribute. Unlike `hasattr`, it runs no code that could invent one."""
    return any(name in vars(base) for base in type(thing).__mro__)


def inherits(thing: object, base: type, *methods: str) -> bool:
    """Whether `thing` is a `base` that has not overridden these methods."""
    return isinstance(thing, base) and all(
        getattr(type(thing), name, None) is getattr(base, name, None) and name not in vars(thing) for name in methods
    )


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _is_step(thing: object) -> bool:
    return callable(thing) or isinstance(thing, Dataset)


def parts_in(thing: Any, *, through_classes: bool) -> tuple[list[object], list[object]]:
    """What `thing` holds directly: what is walked at once, and what is walked last."""
    if isinstance(thing, dict | list | tuple):
        return list(thing.values() if isinstance(thing, dict) else thing), []
    if isinstance(thing, deque):
        return [], [list(thing)]
    if isinstance(thing, FunctionType):
        parts = [*closure_values(thing).values(), *global_values(thing).values(), *(thing.__defaults__ or ())]
        modules = (each for each in parts if type(each) is ModuleType and is_users(each.__name__))
        return parts, [value for each in modules if through_classes for value in values_taken(thing, each).values()]
    if isinstance(thing, MethodType):
        return [thing.__self__], []
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()], []
    if through_classes and isinstance(thing, set | frozenset):
        return [], sorted(filter(callable, thing), key=lambda each: type(each).__name__)
    if through_classes and isinstance(thing, torch.nn.Module) and not isinstance(thing, Transform):
        return [], list(_variables(thing))
    if isinstance(thing, _NOT_LOADING) and not isinstance(thing, Transform):
        return [], []
    if defines(thing, "fire_event"):  # This is an engine, which would lead to everything.
        return [], []
    if defines(thing, "walked_parts"):  # epochwise's own wrappers list their parts, to leave out their bookkeeping.
        return thing.walked_parts(), []
    classes = [base for base in type(thing).__mro__ if through_classes and is_users(base.__module__)]
    members = [member for base in classes for name, member in vars(base).items() if name != "__init__"]
    return list(_variables(thing)), [*(_attribute(thing, name) for name in _slot_names(type(thing))), *members]


def _actors_in(level: list[Any]) -> list[object]:
    """What in a long list needs the walk's attention. It takes a level at a time, so a million records cost little."""
    found: list[object] = []
    seen: dict[int, object] = {}
    while kinds := [kind for kind in dict.fromkeys(map(type, level)) if not issubclass(kind, _DATA)]:
        if acting := set(filter(_acts, kinds)):
            found += [each for each in level if type(each) in acting]
        below: list[object] = []
        for kind in (kind for kind in kinds if kind not in acting):
            holders, parts = [each for each in level if type(each) is kind], _reader_of(kind)
            if all(issubclass(each, _DATA) for each in set(map(type, chain.from_iterable(map(parts, holders))))):
                continue
            fresh = {id(each): each for each in holders if id(each) not in seen}
            seen.update(fresh)
            below.extend(chain.from_iterable(map(parts, fresh.values())))
        level = below
    return found


def _acts(kind: type) -> bool:
    return issubclass(kind, Callable) or issubclass(kind, (Dataset, *_DRAWING, *_NOT_LOADING))  # type: ignore[arg-type]


def _reader_of(kind: type) -> Callable[[Any], Iterable[object]]:
    if issubclass(kind, dict | list | tuple | deque):
        return dict.values if issubclass(kind, dict) else iter
    slots = _slot_names(kind)
    return (lambda each: [*_variables(each), *(_attribute(each, name) for name in slots)]) if slots else _variables


def attribute_reader(thing: object) -> Callable[[], dict[str, object]]:
    """A function that gives its attributes as they are then, those in slots included."""
    slots = _slot_names(type(thing))
    return lambda: _namespace(thing) | {name: _attribute(thing, name) for name in slots}


def _variables(thing: object) -> Iterable[object]:
    return _namespace(thing).values()


def _namespace(thing: object) -> dict[str, object]:
    variables = _attribute(thing, "__dict__")
    return variables if isinstance(variables, dict) else {}


def _slot_names(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _attribute(thing: object, name: str) -> object:
    """None where the look-up fails, as it does in a dead proxy, or in the part of an .npz file that takes any name."""
    try:
        return getattr(thing, name)
    except Exception:
        return None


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
