"""The three ways in which a source gives up its records. Every adapter returns one of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from epochwise.cache.dataset import own_copy
from epochwise.cache.pipeline import chain

Scan = Callable[[int, int], Iterable[Any]]  # (number of the pass, seed) -> keys


@dataclass
class Load:
    """The costly half of a dataset: `load[key]` is `transform(data[key])`. Without data, the key is the record."""

    data: Any = None
    transform: Any = None
    cached: Any = None  # stands in for `transform`
    cache_num: int | None = None  # only for keys below this

    def __getitem__(self, key: Any) -> Any:
        if self.transform is None:
            return self.record(key)
        return (self.cached if self.caches(key) else self.transform)(own_copy(self.record(key)))

    def __len__(self) -> int:
        return len(self.data)

    def caches(self, key: Any) -> bool:
        return self.cached is not None and (self.cache_num is None or key % len(self.data) < self.cache_num)

    def record(self, key: Any) -> Any:
        return key if self.data is None else self.data[key]

    def then(self, transform: Any) -> "Load":
        if transform is None:
            return self
        return Load(self.data, transform if self.transform is None else chain(self.transform, transform))


@dataclass
class Source:
    load: Any  # anything with `load[key]`
    dataset: Any = None  # what workers see as `get_worker_info().dataset`
    shuffle: int = 0  # the buffer size, if there is one
    length: int | None = None  # only a forecast, unless the records are indexed


@dataclass
class Scanned(Source):
    """The training process goes through cheap keys in order, and deals them before anything is loaded."""

    scan: Scan = lambda number, seed: ()
    record: Callable[[Any], Any] | None = lambda key: key  # a key's record, if that is cheap and stable
    indexed: bool = False
    iterator: Iterator[Any] | None = None  # the iterator at the bottom, which may not start again


@dataclass
class Sharded(Source):
    """Each reader opens shards of its own."""

    shards: Sequence[Any] = ()
    read: Callable[[Any], Iterable[Any]] = iter
    sizes: dict[int, int] = field(default_factory=dict)


@dataclass
class Opaque(Source):
    """An `IterableDataset` that loads as it yields. Each worker iterates it, and its items are dealt afterwards."""
