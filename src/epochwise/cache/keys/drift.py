"""Tells a transform that its user has changed from one that has changed itself by running.

A change by the user needs a new key. A change by running, such as of a call counter or a lazily built kernel, must keep
the key, or no other process would find the entries. So a variable that changes during a call is described from then on
by the value that it had before.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from epochwise.formats.codec import raw_bytes
from epochwise.utils.tensors import plain, times_written

_VALUES = frozenset({str, int, bool, type(None)})
_FIXED = _VALUES | {float, bytes}
_CONTAINERS = (list, tuple, dict, set)

# For each holder's id: the holder itself, so that its id is not reused, and the first description of each variable that
# has changed by running. That description is None if the variable did not exist yet.
_pinned: dict[int, tuple[object, dict[str, str | None]]] = {}


@dataclass
class _Holder:
    """An object, a class, a closure or a module: anything that has named variables."""

    thing: object
    read: Callable[[], Mapping[str, object]]
    texts: dict[str, str]
    snapshots: dict[str, object]
    kept: list[object]  # the objects whose ids are in the snapshots, so that no id is reused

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

    def describe(self, thing: object, read: Callable[[], Mapping[str, object]], text: Callable[[object], str]) -> str:
        variables = read()
        pinned = _pinned.get(id(thing), (None, {}))[1]
        texts = {name: pinned[name] if name in pinned else text(value) for name, value in variables.items()}
        present = {name: each for name, each in texts.items() if each is not None}
        kept: list[object] = []
        self._holders.append(_Holder(thing, read, present, _snapshots(variables, kept), kept))
        return "{" + ",".join(f"{name}={each}" for name, each in sorted(present.items())) + "}"

    def changed(self) -> bool:
        return any(holder.changed() for holder in self._holders)

    def pin_changes(self) -> None:
        """Attribute all changes since the description to the transform's own running, so that they keep the key."""
        for holder in self._holders:
            for name in holder.changed():
                _pinned.setdefault(id(holder.thing), (holder.thing, {}))[1][name] = holder.texts.get(name)


def _snapshots(variables: Mapping[str, object], kept: list[object]) -> dict[str, object]:
    return {name: value if type(value) in _VALUES else _snapshot(value, kept) for name, value in variables.items()}


def _snapshot(value: object, kept: list[object]) -> list[object]:
    """The identity of a value and of all that it holds, a level at a time, and a checksum of each array."""
    snapshot: list[object] = []
    level, seen = [value], set[int]()
    while level:
        kept.append(level)
        snapshot.append(list(map(id, level)))
        if _FIXED.issuperset(map(type, level)):
            break
        fresh = {id(each): each for each in level if type(each) not in _FIXED and id(each) not in seen}
        seen.update(fresh)
        snapshot += [_mark_of(each) for each in fresh.values() if isinstance(each, np.ndarray | torch.Tensor)]
        holders = [each for each in fresh.values() if isinstance(each, _CONTAINERS)]
        snapshot.append(list(map(len, holders)))
        level = [*chain.from_iterable(chain(x, x.values()) if isinstance(x, dict) else x for x in holders)]
    return snapshot


def _mark_of(array: np.ndarray | torch.Tensor) -> int | None:
    """A number that changes when something writes into the array. One that is read-only needs none."""
    if isinstance(array, np.ndarray):
        return zlib.crc32(array.tobytes()) if array.flags.writeable else None
    is_readable = array.is_cpu and array.layout == torch.strided and not array.is_quantized
    if isinstance(array, torch.nn.Parameter) or not is_readable:
        return times_written(array)
    return zlib.crc32(raw_bytes(plain(array).detach()).data)
