"""Tells a transform that its user has changed from one that has changed itself by running.

A change by the user needs a new key. A change by running, such as of a call counter or a lazily built kernel, must keep
the key, or no other process would find the entries. So a variable that changes during a call is described from then on
by the value that it had before.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from epochwise.utils.tensors import times_written

_LONG, _LONGEST, _DEEPEST = 64, 4096, 4  # These bound the time of a check, which comes before each record.
_VALUES = frozenset({str, int, bool, type(None)})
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


class Watch:
    """Remembers the variables that went into a description, and notices cheaply when one is set again."""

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


def _snapshot(value: object, kept: list[object], depth: int = 0) -> object:
    if type(value) in _VALUES:
        return value
    kept.append(value)
    if isinstance(value, _CONTAINERS):
        items = list(value.values() if isinstance(value, dict) else value) if len(value) <= _LONGEST else []
        if len(items) <= _LONG and depth < _DEEPEST:
            return id(value), len(value), [x if type(x) in _VALUES else _snapshot(x, kept, depth + 1) for x in items]
        kept.append(items)  # Of a long one, only the exchange of an item is noticed.
        return id(value), len(value), list(map(id, items))
    if isinstance(value, torch.nn.Parameter):
        return id(value), times_written(value)
    return (id(value),)
