"""`Held`: one of MONAI's datasets with a cache of its own, whose random transforms get the plan."""

import weakref
from typing import Any

from monai import transforms as T
from monai.data import CacheDataset, PersistentDataset, SmartCacheDataset

from epochwise.cache.borrowing import Borrowed, name_volumes
from epochwise.cache.dataset import own_copy
from epochwise.cache.moving import move
from epochwise.cache.shared import SharedCache, default_cache, handle_of
from epochwise.plan.tail import Delivery, Tail
from epochwise.plan.volume import Unplannable
from epochwise.utils.code import loaded
from epochwise.utils.pipeline import is_sequence, leaves
from epochwise.utils.shortcuts import is_on
from epochwise.utils.walk import inherits

_GUIDED = (T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd)
_moved: dict[int, int] = {}  # by the id of a dataset, a hash of the ids of the entries that it was left with


def can_hold(dataset: Any) -> bool:
    """Whether `dataset[i]` is MONAI's own code, which looks an entry up and gives it to the random transforms."""
    if inherits(dataset, CacheDataset, "__getitem__", "__getitems__", "_transform"):
        return not dataset.runtime_cache and type(dataset._cache) is list
    return inherits(dataset, PersistentDataset, "__getitem__", "__getitems__", "_transform", "_post_transform")


def can_share(dataset: object) -> bool:
    keeps_its_own = isinstance(dataset, (SmartCacheDataset, loaded("monai.apps.datasets", "DecathlonDataset")))
    return isinstance(dataset, CacheDataset) and can_hold(dataset) and not keeps_its_own


def share(dataset: Any, cache: SharedCache) -> None:
    """Move what the dataset has computed into the cache, unless that has been done."""
    if id(dataset) not in _moved:
        weakref.finalize(dataset, _moved.pop, id(dataset), None)
    if _moved.get(id(dataset)) != hash(tuple(map(id, dataset._cache))):
        move(dataset._cache, dataset.data, handle_of(cache))
        _moved[id(dataset)] = hash(tuple(map(id, dataset._cache)))


class Held:
    """`held[i]` is `dataset[i]`. It looks at the dataset anew for each item, so it follows `set_data` and the like."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.delivery = Delivery.TENSORS
        self._tails: dict[int, Tail] = {}
        self._facts = None
        if isinstance(dataset, CacheDataset) and any(
            type(each.transform) in _GUIDED for each in leaves(self.transform)
        ):
            name_volumes(dataset._cache)
            self._facts = handle_of(default_cache())  # The workers of all epochs share the label indices through it.
            self._facts.join_job()

    @property
    def transform(self) -> Any:
        return self.dataset.transform

    def walked_parts(self) -> list[object]:
        return [self.dataset]  # Each transform gets the seed that it has without this wrapper.

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> object:
        dataset, tail = self.dataset, self.tail()
        if tail is None or not hasattr(index, "__index__") or not is_on("plan"):
            return dataset[index]
        if isinstance(dataset, PersistentDataset):
            return tail(dataset._cachecheck(dataset.data[index]), None, self.delivery)
        if (slot := self._slot(index)) is None:
            return self._from(0)(own_copy(dataset.data[index]), None, self.delivery)
        if dataset._cache[slot] is None:
            dataset._cache[slot] = dataset._load_cache_item(slot)
        try:
            borrowed = Borrowed(dataset._cache[slot], self._facts, copies=dataset.copy_cache is True)
        except Unplannable:
            return dataset[index]
        return tail(borrowed.record, borrowed, self.delivery, borrowed.loans)

    def tail(self) -> Tail | None:
        """What runs on an entry, or None if that is left to the dataset."""
        for start, each in enumerate(self.transform.transforms if is_sequence(self.transform) else ()):
            if isinstance(each, T.RandomizableTrait) or not isinstance(each, T.Transform):
                return self._from(start)
        return None

    def _from(self, start: int) -> Tail:
        if start not in self._tails or self._tails[start].transform is not self.transform:
            self._tails[start] = Tail(self.transform, start)
        return self._tails[start]

    def _slot(self, index: int) -> int | None:
        dataset = self.dataset
        if not dataset.hash_as_key:
            return index if index % len(dataset) < dataset.cache_num else None
        key = dataset.hash_func(dataset.data[index])
        return dataset._hash_keys.index(key) if key in dataset._hash_keys else None
