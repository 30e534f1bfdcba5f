"""Copies a dataset, with other loads in place of the innermost ones. The user's dataset is not changed."""

import itertools
from collections.abc import Callable
from typing import Any

from monai.data import ArrayDataset, CacheDataset, Dataset, PersistentDataset, SmartCacheDataset, ZipDataset
from torch.utils.data import ConcatDataset, Subset

from epochwise.cache.dataset import SharedCacheDataset
from epochwise.cache.shared import SharedCache, default_cache
from epochwise.cache.transform import CachedTransform
from epochwise.cache.wrapper import CachedPipeline
from epochwise.plan.tail import Delivery
from epochwise.sources.held import Held, can_hold, can_share, share
from epochwise.sources.indexed import is_plain, load_of
from epochwise.sources.load import Load, Loadable
from epochwise.utils.messages import warn
from epochwise.utils.pipeline import is_deterministic, leaves, targets_accelerator
from epochwise.utils.walk import inherits, length_of, reachable, replaced


def rewire(dataset: Any, change: Callable[[Any], object], *, last_only: bool = False) -> Any:
    """Apply `change` to each dataset at the bottom. With `last_only`, only where no transform follows it."""

    def visit(inner: object) -> object:
        return rewire(inner, change, last_only=last_only)

    def copy_with(name: str, old: Any, new: object) -> object:
        same = all(a is b for a, b in zip(old, new)) if isinstance(new, list) else old is new
        return dataset if same else replaced(dataset, **{name: new})

    if inherits(dataset, Subset, "__getitem__") or inherits(dataset, ArrayDataset, "__getitem__"):
        return copy_with("dataset", dataset.dataset, visit(dataset.dataset))
    if inherits(dataset, ConcatDataset, "__getitem__"):
        return copy_with("datasets", dataset.datasets, [visit(each) for each in dataset.datasets])
    if inherits(dataset, ZipDataset, "__getitem__", "_transform") and not (last_only and leaves(dataset.transform)):
        return copy_with("data", dataset.data, [visit(each) for each in dataset.data])
    if isinstance(dataset, Load) and dataset.transform is None and dataset.data is not None:
        return copy_with("data", dataset.data, visit(dataset.data))
    return change(dataset)


def delivering(dataset: Loadable, delivery: Delivery) -> Loadable:
    """The dataset with plans for items, wherever nothing comes between a pipeline and the batch."""

    def change(load: object) -> object:
        if not isinstance(load, Load | Held) or load.transform is None:
            return load
        twin = replaced(load, delivery=delivery)
        twin.tail()  # Workers then inherit its trials.
        return twin

    return rewire(dataset, change, last_only=True)


class Caching:
    """Routes datasets through the shared cache, and remembers which cache it used."""

    def __init__(self, cache: SharedCache | None, *, everything: bool) -> None:
        self.cache = cache
        self._everything = everything  # if False, only datasets that ask for a runtime cache are served
        self.spares_devices = False  # whether to leave alone a runtime cache that holds its results on a device

    def __call__(self, dataset: Loadable) -> Loadable:
        return rewire(rewire(dataset, self._serve), _held)

    def _serve(self, dataset: Any) -> object:
        if _is_runtime_cached(dataset):
            start = itertools.takewhile(is_deterministic, leaves(dataset.transform))
            on_device = any(targets_accelerator(leaf.transform) for leaf in start)
            if on_device and self.spares_devices and isinstance(dataset, CacheDataset):
                return dataset
            own = isinstance(dataset, SharedCacheDataset) and (dataset.has_own_cache or self.cache is None)
            cache = dataset.cache if own else self.cache or default_cache()
            self.cache = self.cache or cache
            limit = min(int(dataset.set_num), int(len(dataset.data) * dataset.set_rate))
            track_meta = dataset.track_meta if isinstance(dataset, SharedCacheDataset) else None
            return self._cached(load_of(dataset.data).then(dataset.transform), cache, limit, track_meta)
        if self._everything and self.cache is not None and can_share(dataset):
            share(dataset, self.cache)
            return dataset
        load = dataset if isinstance(dataset, Load) else load_of(dataset)
        if load.data is dataset:  # It cannot be taken apart.
            if self._everything and not any(isinstance(each, CachedPipeline) for each in reachable(dataset)):
                warn(_advice(dataset))
            return dataset
        if _has_own_loading(load.data):  # The costly part is in an inner dataset, so that is the one to cache.
            inner = rewire(load.data, self._serve)
            return dataset if inner is load.data else Load(inner, load.transform)
        if self._everything and self.cache is not None and load.transform is not None:
            return self._cached(load, self.cache, None)
        return load

    def _cached(self, load: Load, cache: SharedCache, limit: int | None, track_meta: bool | None = None) -> Load:
        cached = CachedTransform(load.transform, cache, track_meta)
        if (length := length_of(load.data)) is not None:
            cached.expect(load.data, length if limit is None else min(limit, length))
        return Load(load.data, load.transform, cached, limit)


def _is_runtime_cached(dataset: Any) -> bool:
    """Whether the dataset asks for a cache that fills as it is read, and can use the shared cache for that."""
    if inherits(dataset, SharedCacheDataset, "__getitem__", "_transform"):
        return True
    stock = inherits(dataset, CacheDataset, "__getitem__", "_transform", "_load_cache_item")
    return stock and dataset.runtime_cache not in (False, None)


def _held(dataset: object) -> object:
    load = Load(dataset.data, dataset.transform) if type(dataset) is Dataset and is_plain(dataset) else dataset
    if isinstance(load, Load) and load.cached is None and load.data is not None:
        inner = rewire(load.data, _held)
        return dataset if inner is load.data else replaced(load, data=inner)
    return Held(dataset) if can_hold(dataset) else dataset


def _has_own_loading(data: object) -> bool:
    if isinstance(data, Subset | ConcatDataset):  # These may also wrap plain lists, as they do after `random_split`.
        return any(map(_has_own_loading, [data.dataset] if isinstance(data, Subset) else data.datasets))
    return isinstance(data, Dataset)


def _advice(dataset: object) -> str:
    name = type(dataset).__name__
    if isinstance(dataset, SmartCacheDataset):
        remedy = "it rotates a cache of its own. To share one, use SharedCacheDataset with cache_rate="
    elif isinstance(dataset, PersistentDataset):
        remedy = "it has a cache of its own. To replace it, use SharedCacheDataset with SharedCache(directory=...)"
    elif can_hold(dataset):
        remedy = "it keeps a copy of its own on each rank. To share one, pass it runtime_cache=True"
    else:
        remedy = (
            "its loading is not a plain transform of cheap records. Put the loading into a transform, and wrap that "
            "in epochwise.cached(transform) in the dataset's __init__. Or use epochwise.Stream, SharedCacheDataset or "
            "MONAI's Dataset"
        )
    return f"The shared cache cannot serve {name}: {remedy}."
