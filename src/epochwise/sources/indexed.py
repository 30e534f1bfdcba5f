"""Adapters for map-style datasets: how one splits into data and transform, and what identifies its records."""

import bisect
import numbers
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.data import ArrayDataset, CacheDataset, Dataset, ImageDataset, SmartCacheDataset, ZipDataset
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset
from torch.utils.data import Dataset as TorchDataset

from epochwise.cache.dataset import SharedCacheDataset
from epochwise.sources.load import Load

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor)
_DEEPEST = 100
_rewritten: dict[int, dict[tuple[str, str], str]] = {}


def inherits(thing: object, base: type, *methods: str) -> bool:
    """Whether `thing` is a `base` that has not overridden these methods."""
    return isinstance(thing, base) and all(
        getattr(type(thing), name, None) is getattr(base, name, None) and name not in vars(thing) for name in methods
    )


def is_plain(dataset: object) -> bool:
    """Whether `dataset[i]` is `dataset.transform(dataset.data[i])` and nothing else."""
    return inherits(dataset, Dataset, "__getitem__", "_transform")


def is_runtime_cached(dataset: Any) -> bool:
    """Whether the dataset asks for a cache that fills as it is read, and can use the shared cache for that."""
    if inherits(dataset, SharedCacheDataset, "__getitem__", "_transform"):
        return True
    stock = inherits(dataset, CacheDataset, "__getitem__", "_transform", "_load_cache_item")
    return stock and dataset.runtime_cache not in (False, None)


def load_of(data: Any) -> Load:
    """The dataset as a `Load`. Datasets inside datasets become one chain of transforms over the innermost records."""
    return load_of(data.data).then(data.transform) if is_plain(data) else Load(data)


def record_finder(dataset: object) -> Callable[[Any], object] | None:
    """A function from an index to something cheap and stable that stands for the record, if there is one."""
    find = _finder(dataset)
    return find and (lambda index: find(index) if type(index) is int or isinstance(index, numbers.Integral) else index)


def _finder(dataset: Any) -> Callable[[Any], object] | None:
    if isinstance(dataset, _IN_MEMORY):
        return dataset.__getitem__
    if isinstance(dataset, Subset):
        inner = _finder(dataset.dataset) or int
        return lambda index: inner(dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        return _concatenated(dataset)
    if isinstance(dataset, ArrayDataset):
        return _finder(dataset.dataset)
    if isinstance(dataset, ZipDataset | TensorDataset):
        parts = dataset.tensors if isinstance(dataset, TensorDataset) else dataset.data
        finders = [find for find in map(_finder, parts) if find]
        return (lambda index: [find(index) for find in finders]) if finders else None
    data = dataset.image_files if isinstance(dataset, ImageDataset) else getattr(dataset, "data", None)
    if not isinstance(data, (*_IN_MEMORY, Dataset, Subset, ConcatDataset)) or getattr(data, "ndim", 1) == 0:
        return None
    if _leads_back(dataset):
        return None
    return _finder(data) if isinstance(dataset, SmartCacheDataset) or len(data) == len(dataset) else None


def _leads_back(dataset: object) -> bool:
    """Whether following `data` never comes to an end."""
    for _ in range(_DEEPEST):
        if not isinstance(dataset, TorchDataset):
            return False
        dataset = getattr(dataset, "dataset" if isinstance(dataset, Subset) else "data", None)
    return True


def _concatenated(dataset: ConcatDataset) -> Callable[[Any], object]:
    finders = [_finder(part) or int for part in dataset.datasets]
    starts = [0, *dataset.cumulative_sizes]

    def find(index: int) -> object:
        part = bisect.bisect_right(starts, index % starts[-1]) - 1
        return finders[part](index % starts[-1] - starts[part])

    return find


def parts_of(dataset: Any) -> list[Any]:
    """The datasets at the bottom of the wrappers that are known here."""
    if isinstance(dataset, Subset | ArrayDataset):
        return parts_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset | StackDataset | ZipDataset):
        parts = dataset.data if isinstance(dataset, ZipDataset) else dataset.datasets
        inner = parts.values() if isinstance(parts, dict) else parts
        return [each for part in inner for each in parts_of(part)]
    return parts_of(dataset.data) if is_plain(dataset) else [dataset]


def hides_records(dataset: object) -> bool:
    """Whether two datasets like this may give different items although `record_finder` shows the same records."""
    finders = (_finder(dataset), *map(_finder, parts_of(dataset)))
    return None in finders or any(_is_users_own(part) for part in parts_of(dataset))


def rewritten_records(dataset: object) -> dict[tuple[str, str], str] | None:
    """The notes of what records were before the dataset's own code wrote into them, or None if it has no such code.

    The notes last as long as the dataset does.
    """
    if not any(_is_users_own(part) and _finder(part) for part in parts_of(dataset)):
        return None
    if id(dataset) not in _rewritten:
        weakref.finalize(dataset, _rewritten.pop, id(dataset))
    return _rewritten.setdefault(id(dataset), {})


def _is_users_own(dataset: object) -> bool:
    return not isinstance(dataset, _IN_MEMORY) and not type(dataset).__module__.startswith(
        ("monai.", "torch.", "epochwise.")
    )
