"""`set_epoch` on map-style datasets."""

import dis
from types import CodeType
from typing import Any

from torch.utils.data import IterableDataset

from epochwise.utils.walk import defines, reachable


def datasets_with_epochs(root: object) -> list[Any]:
    """The map-style datasets that have `set_epoch`. Only the outermost count, as a wrapper passes the call on."""
    found: list[Any] = []
    inner: set[int] = set()
    for thing in reachable(root):
        map_style = defines(thing, "__getitem__") and not isinstance(thing, IterableDataset)
        if map_style and callable(getattr(type(thing), "set_epoch", None)) and id(thing) not in inner:
            found.append(thing)
            inner.update(map(id, reachable(thing)))
    return found


class SetEpoch:
    """Calls `set_epoch`, unless the user's own code is seen to do so.

    The user's call shows as a change in one of the integer attributes that `set_epoch` sets. Each call by epochwise
    shows which attributes those are. Before the first call, they are taken to be those that the method's code assigns.
    """

    def __init__(self) -> None:
        # For each dataset's id, the attributes that its `set_epoch` sets, with the values that they were left at.
        self._left_at: dict[int, dict[tuple[int, str], int]] = {}
        self._users_own = False

    def notice_users_calls(self, data: object) -> list[Any]:
        """Check whether the user has called `set_epoch`, and return the datasets that have that method."""
        datasets = datasets_with_epochs(getattr(data, "dataset", data if isinstance(data, IterableDataset) else None))
        left_at = {}
        for each in datasets:
            now = _numbers(each)
            assigned = {place: now[place] for place in _assigned(each) if place in now}
            left_at[id(each)] = self._left_at.get(id(each), assigned)
            self._users_own |= any(now.get(place, number) != number for place, number in left_at[id(each)].items())
        self._left_at = left_at
        return datasets

    def call(self, data: object, number: int) -> int | None:
        """Call `set_epoch(number)` and return `number`. Returns None if the user calls it, or if no dataset has it."""
        datasets = self.notice_users_calls(data)
        if self._users_own or not datasets:
            return None
        for each in datasets:
            before = _numbers(each)
            each.set_epoch(number)
            self._left_at[id(each)] = {
                place: now
                for place, now in _numbers(each).items()
                if place in self._left_at[id(each)] or (now == number and now != before.get(place))
            }
        return number


def _numbers(dataset: object) -> dict[tuple[int, str], int]:
    """Each whole number that the dataset or something inside it holds, by its holder's id and its name."""
    numbers = {}
    for thing in reachable(dataset):
        attributes = getattr(thing, "__dict__", None)
        if isinstance(attributes, dict):
            numbers.update({(id(thing), name): value for name, value in attributes.items() if type(value) is int})
    return numbers


def _assigned(dataset: Any) -> list[tuple[int, str]]:
    code = getattr(dataset.set_epoch, "__code__", None)
    instructions = dis.get_instructions(code) if isinstance(code, CodeType) else ()
    return [(id(dataset), each.argval) for each in instructions if each.opname == "STORE_ATTR"]
