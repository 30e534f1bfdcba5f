"""Adapters for map-style datasets: how one splits into data and transform, and what identifies its records."""

import bisect
import numbers
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import ArrayDataset, Dataset, ImageDataset, SmartCacheDataset, ZipDataset
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset
from torch.utils.data import Dataset as TorchDataset

from epochwise.sources.load import Load
from epochwise.utils.walk import inherits, length_of

_IN_MEMORY = (list, tuple, range, np.ndarray, torch.Tensor)
_DEEPEST = 100
_rewritten: dict[int, dict[tuple[str, str], str]] = {}

Finder = Callable[[int], object]  # from an index to something cheap and stable that stands for the record


class Records(NamedTuple):
    """What a map-style dataset shows of its records without loading one."""

    find: Callable[[object], object] | None
    hidden: int  # Its length, if for some or all records `find` can show nothing but an index. Otherwise 0.
    # If the dataset's own code may write into records: from (key, text after loading) to the record's text before.
    # The notes last as long as the dataset does.
    rewritten: dict[tuple[str, str], str] | None


def is_plain(dataset: object) -> bool:
    """Whether `dataset[i]` is `dataset.transform(dataset.data[i])` and nothing else."""
    return inherits(dataset, Dataset, "__getitem__", "_transform")


def load_of(data: Any) -> Load:
    """The dataset as a `Load`. Datasets inside datasets become one chain of transforms over the innermost records."""
    return load_of(data.data).then(data.transform) if is_plain(data) else Load(data)


def records_in(dataset: object) -> Records:
    finder = _finder(dataset)
    parts = [(_finder(part), _is_users_own(part)) for part in _parts_of(dataset)]
    is_shown = finder is not None and all(shows for shows, _ in parts)
    rewritten = None
    if any(shows and is_own for shows, is_own in parts):
        if id(dataset) not in _rewritten:
            weakref.finalize(dataset, _rewritten.pop, id(dataset))
        rewritten = _rewritten.setdefault(id(dataset), {})

    def find(index: object) -> object:
        assert finder is not None
        return finder(int(index)) if type(index) is int or isinstance(index, numbers.Integral) else index

    return Records(find if finder else None, 0 if is_shown else length_of(dataset) or 0, rewritten)


def _finder(dataset: Any) -> Finder | None:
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


def _concatenated(dataset: ConcatDataset) -> Finder:
    finders = [_finder(part) or int for part in dataset.datasets]
    starts = [0, *dataset.cumulative_sizes]

    def find(index: int) -> object:
        part = bisect.bisect_right(starts, index % starts[-1]) - 1
        return finders[part](index % starts[-1] - starts[part])

    return find


def _parts_of(dataset: Any) -> list[object]:
    """The datasets at the bottom of the wrappers that are known here."""
    if isinstance(dataset, Subset | ArrayDataset):
        return _parts_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset | StackDataset | ZipDataset):
        parts = dataset.data if isinstance(dataset, ZipDataset) else dataset.datasets
        inner = parts.values() if isinstance(parts, dict) else parts
        return [each for part in inner for each in _parts_of(part)]
    return _parts_of(dataset.data) if is_plain(dataset) else [dataset]


def _is_users_own(dataset: object) -> bool:
    return not isinstance(dataset, _IN_MEMORY) and not type(dataset).__module__.startswith(
        ("monai.", "torch.", "epochwise.")
    )
