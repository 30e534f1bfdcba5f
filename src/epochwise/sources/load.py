"""The costly half of a dataset."""

from dataclasses import dataclass
from typing import Any

from epochwise.cache.dataset import own_copy
from epochwise.cache.pipeline import chain


@dataclass
class Load:
    """`load[key]` is `transform(data[key])`. Without data, the key is the record."""

    data: Any = None
    transform: Any = None
    cached: Any = None  # stands in for `transform`
    cache_num: int | None = None  # only for keys below this

    def __getitem__(self, key: Any) -> Any:
        if self.transform is None:
            return self.record(key)
        return (self.cached if self.caches(key) else self.transform)(own_copy(self.record(key)))

    def lean(self, key: Any) -> Any:
        """`self[key]` for `collate_into`, which widens labels itself."""
        return (
            self.cached.finish(self.cached.start(own_copy(self.record(key))), lean=True)
            if self.caches(key)
            else self[key]
        )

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
