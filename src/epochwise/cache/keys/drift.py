"""Tells a transform that its user has changed from one that has changed itself by running.

A change by the user needs a new key. A change by running, such as of a call counter or a lazily built kernel, must keep
the key, or no other process would find the entries. So a variable that changes during a call is described from then on
by the value that it had before.
"""

import operator
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from epochwise.cache.keys.describe import Undescribable
from epochwise.utils.tensors import times_written

_VALUES = frozenset({str, int, bool, type(None)})
_FIXED = _VALUES | {float, bytes}
_CONTAINERS = (list, tuple, dict, set, deque)
# All that a transform holds is checked before each read. Beyond this, that could take longer than the transform.
_MOST_BYTES, _BYTES_OF_AN_ITEM = 2**24, 64

# For each holder's id: the holder itself, so that its id is not reused, and the first description of each variable that
# has changed by running. That description is None if the variable did not exist yet.
_pinned: dict[int, tuple[object, dict[str, str | None]]] = {}


Read = Callable[[], Mapping[str, object]]


@dataclass
class _Holder:
    """An object, a class, a closure or a module: anything that has named variables."""

    thing: object
    read: Read
    texts: dict[str, str]
    snapshots: dict[str, object]

    def changed(self) -> list[str]:
        snapshots = _snapshots(self.read(), [])
        if snapshots == self.snapshots:
            return []
        pinned = _pinned.get(id(self.thing), (None, {}))[1]
        names = (snapshots.keys() | self.snapshots.keys()) - pinned.keys()
        return [
            name
            for name in names
            if name not in snapshots or name not in self.snapshots or snapshots[name] != self.snapshots[name]
        ]


class Drift:
    """Remembers the variables that went into a description, and notices when one is set again or written into."""

    def __init__(self) -> None:
        self._holders: list[_Holder] = []
        self._bytes = 0
        self._kept: list[object] = []  # the objects whose ids are in the snapshots, so that no id is reused
        self._looks: list[Read] = []
        self._views: list[Any] = []  # of each container among those objects
        self._arrays: list[Any] = []
        self._unchanged: tuple[list[object], list[int | None]] = ([], [None])  # the last glance that showed no change

    def describe(self, thing: object, read: Read, text: Callable[[object], str], look: Read | None = None) -> str:
        """`look` is a quicker `read`, which may give other variables too."""
        variables = read()
        pinned = _pinned.get(id(thing), (None, {}))[1]
        texts = {name: pinned[name] if name in pinned else text(value) for name, value in variables.items()}
        present = {name: each for name, each in texts.items() if each is not None}
        kept: list[list[object]] = []
        snapshots = _snapshots(variables, kept)
        self._bytes += sum(map(_bytes_to_check, kept))
        if self._bytes > _MOST_BYTES:
            raise Undescribable(
                f"over {_MOST_BYTES // 2**20} MB that may be written to, which is too much to check on each read (an "
                "array needs no check after array.setflags(write=False))"
            )
        self._holders.append(_Holder(thing, read, present, snapshots))
        self._looks.append(look or read)
        self._kept += (held := list(chain.from_iterable(kept)))
        self._views += [
            view for each in held if isinstance(each, list | dict | set | deque) for view in _views_of(each)
        ]
        self._arrays += [each for each in held if isinstance(each, np.ndarray | torch.Tensor)]
        return in_order(present)

    def changed(self) -> bool:
        """It begins with a glance at what the snapshots cover, which needs no search: objects, lengths and marks."""
        variables = [look() for look in self._looks]
        views = (*variables, *[each.values() for each in variables], *self._views)
        objects, numbers = list(chain.from_iterable(views)), [*map(len, views), *map(_mark_of, self._arrays)]
        before = self._unchanged
        if numbers == before[1] and all(map(operator.is_, objects, before[0])):
            return False
        if any(holder.changed() for holder in self._holders):
            return True
        self._unchanged = objects, numbers
        return False

    def pin_changes(self) -> None:
        """Attribute all changes since the description to the transform's own running, so that they keep the key."""
        for holder in self._holders if self.changed() else ():
            for name in holder.changed():
                _pinned.setdefault(id(holder.thing), (holder.thing, {}))[1][name] = holder.texts.get(name)


def in_order(texts: Mapping[str, str]) -> str:
    return "{" + ",".join(f"{name}={each}" for name, each in sorted(texts.items())) + "}"


def _snapshots(variables: Mapping[str, object], kept: list[list[object]]) -> dict[str, object]:
    return {name: value if type(value) in _VALUES else _snapshot(value, kept) for name, value in variables.items()}


def _snapshot(value: object, kept: list[list[object]]) -> list[object]:
    """The identity of a value and of all that it holds, a level at a time, and a checksum of each array."""
    snapshot: list[object] = []
    level, seen = [value], set[int]()
    while level:
        kept.append(level)
        snapshot.append(ids := list(map(id, level)))  # Each `id` is a call of the audit hook, if there is one.
        if _FIXED.issuperset(map(type, level)):
            break
        fresh = {key: each for key, each in zip(ids, level) if type(each) not in _FIXED and key not in seen}
        seen.update(fresh)
        snapshot += [_mark_of(each) for each in fresh.values() if isinstance(each, np.ndarray | torch.Tensor)]
        holders = [each for each in fresh.values() if isinstance(each, _CONTAINERS)]
        snapshot.append(list(map(len, holders)))
        level = [*chain.from_iterable(chain(x, x.values()) if isinstance(x, dict) else x for x in holders)]
    return snapshot


def _views_of(container: Any) -> list[Any]:
    return [container, container.values()] if isinstance(container, dict) else [container]


def _mark_of(array: np.ndarray | torch.Tensor) -> int | None:
    """A number that changes when something writes into the array. torch counts writes, and numpy does not."""
    if isinstance(array, torch.Tensor):
        return times_written(array)
    return zlib.crc32(array.tobytes()) if array.flags.writeable else None


def _bytes_to_check(level: list[object]) -> int:
    arrays = (each for each in level if isinstance(each, np.ndarray) and each.flags.writeable)
    return len(level) * _BYTES_OF_AN_ITEM + sum(each.nbytes for each in arrays)
