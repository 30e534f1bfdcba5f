"""`set_epoch` on map-style datasets."""

from typing import Any

from torch.utils.data import IterableDataset

from epochwise.utils.walk import reachable


def datasets_with_epochs(root: Any) -> list[Any]:
    """The outermost only, as a wrapper that has `set_epoch` passes it on."""
    found: list[Any] = []
    inner: set[int] = set()
    for thing in reachable(root):
        map_style = hasattr(type(thing), "__getitem__") and not isinstance(thing, IterableDataset)
        if map_style and callable(getattr(type(thing), "set_epoch", None)) and id(thing) not in inner:
            found.append(thing)
            inner.update(map(id, reachable(thing)))
    return found


class EpochTeller:
    """Calls `set_epoch`, unless the user's own code is seen to do so."""

    def __init__(self) -> None:
        self._left_at: dict[int, list[Any]] = {}  # by a dataset's id: what its `set_epoch` sets
        self._users_own = False

    def look(self, data: Any) -> list[Any]:
        datasets = datasets_with_epochs(getattr(data, "dataset", data if isinstance(data, IterableDataset) else None))
        self._left_at = {id(each): self._left_at.get(id(each), _settings(each)) for each in datasets}
        self._users_own |= any(self._left_at[id(each)] != _settings(each) for each in datasets)
        return datasets

    def tell(self, data: Any, number: int) -> int | None:
        """`number` if the datasets have been told it."""
        datasets = self.look(data)
        if self._users_own or not datasets:
            return None
        for each in datasets:
            each.set_epoch(number)
            self._left_at[id(each)] = _settings(each)
        return number


def _settings(dataset: Any) -> list[Any]:
    names = getattr(getattr(dataset.set_epoch, "__code__", None), "co_names", ())
    return [value for name, value in getattr(dataset, "__dict__", {}).items() if name in names and type(value) is int]
