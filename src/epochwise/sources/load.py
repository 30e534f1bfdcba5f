"""`Load`: the costly half of a dataset, which turns a key into an item."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from epochwise.cache.dataset import own_copy
from epochwise.cache.transform import CachedTransform, Started
from epochwise.plan.tail import Delivery, Tail
from epochwise.utils.pipeline import chain
from epochwise.utils.shortcuts import is_on

_MANY = 16  # records in a batch


class Loadable(Protocol):
    """A `Load` or a map-style dataset: `load[key]` is that record's item."""

    def __getitem__(self, key: Any, /) -> object: ...


@dataclass
class Load:
    """`load[key]` is `transform(data[key])`. Without data, the key is the record."""

    data: Any = None
    transform: Callable[[Any], object] | None = None
    cached: CachedTransform | None = None  # replaces `transform` if it is set
    cache_num: int | None = None  # if it is set, only keys below this are cached
    delivery: Delivery = Delivery.TENSORS
    _tail: Tail | None = field(default=None, init=False, repr=False, compare=False)

    def __getitem__(self, key: object) -> object:
        if self.transform is None:
            return self.record(key)
        record = own_copy(self.record(key))
        if (cached := self.cached_for(key)) is not None:
            return cached.finish(cached.start(record), self.delivery)
        return self.tail()(record, None, self.delivery)

    def loader_of(self, keys: Sequence[Any]) -> Callable[[object], object]:
        """`__getitem__` for one batch. It looks up the hits first, as Python is quicker at one job in a row."""
        cached, hits = self.cached, dict[object, Started]()
        # Other data may load or draw when it is asked for a record, which must happen under that record's seed.
        if cached is None or type(self.data) is not list or len(keys) < _MANY or not is_on("hits_first"):
            return self.__getitem__
        with contextlib.suppress(Exception):  # It is raised again when its record's turn has come.
            for key in dict.fromkeys(keys):
                if self.cached_for(key) is None or (hit := cached.hit(own_copy(self.data[key]))) is None:
                    break
                hits[key] = hit
        return lambda key: cached.finish(hits.pop(key), self.delivery) if hits and key in hits else self[key]

    def tail(self) -> Tail:
        """What runs the transform where the cache does not."""
        assert self.transform is not None
        if self._tail is None or self._tail.transform is not self.transform:
            self._tail = Tail(self.transform)
        return self._tail

    def __len__(self) -> int:
        return len(self.data)

    def cached_for(self, key: Any) -> CachedTransform | None:
        """The cached transform for this key, or None if the cache does not serve it."""
        if self.cached is None or (self.cache_num is not None and key % len(self.data) >= self.cache_num):
            return None
        return self.cached

    def record(self, key: object) -> object:
        return key if self.data is None else self.data[key]

    def then(self, transform: Callable[[object], object] | None) -> "Load":
        if transform is None:
            return self
        return Load(self.data, transform if self.transform is None else chain(self.transform, transform))


def as_load(load: Loadable) -> Load:
    return load if isinstance(load, Load) else Load(load)
