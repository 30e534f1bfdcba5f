"""A write into an array or a list is seen at the next read, whether a record holds it or a transform."""

import dataclasses
import functools
import multiprocessing
import operator
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import Dataset

from epochwise import SharedCache, SharedCacheDataset
from epochwise.cache.keys import files
from support.volumes import assert_same


def read_around_a_write(image, steps, cache):
    """Three reads, with one voxel changed before the last."""
    records = [{"image": image}]
    dataset = SharedCacheDataset(records, steps, cache)
    for voxel in (1, 1, 5):
        np.asarray(image)[0, 301, 7] = voxel
        assert_same(dataset[0], Dataset(records, steps)[0])
    return cache.stats()["hits"], cache.stats()["entries"]


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_write_into_a_records_volume(zeros, cache):
    assert read_around_a_write(zeros((1, 600, 600)), [T.ScaleIntensityd("image")], cache) == (1, 2)


class LookUp(T.Transform):
    def __init__(self, table, path):
        self.table, self.path = table, path

    def innermost(self):
        return functools.reduce(operator.getitem, self.path[:-1], self.table)

    def __call__(self, record):
        return float(self.innermost()[self.path[-1]])


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: np.zeros(9), [3]),
        (lambda: torch.zeros(9), [3]),
        (lambda: [0] * 5000, [4999]),
        (lambda: {number: [0] for number in range(100)}, [99, 0]),
        (lambda: [[[[[[[0]]]]]]], [0] * 7),
        (lambda: UserDict(size=0), ["size"]),
        (lambda: deque([0]), [0]),
    ],
)
def test_a_write_into_what_a_transform_holds(make, path, cache):
    transform = LookUp(make(), path)
    dataset = SharedCacheDataset([0], transform, cache)
    found = [dataset[0], dataset[0]]
    transform.innermost()[path[-1]] = 5
    assert ([*found, dataset[0]], cache.stats()["hits"]) == ([0, 0, 5], 1)


@dataclasses.dataclass(slots=True)
class Settings:
    size: int


@pytest.mark.parametrize("kind", [SimpleNamespace, Settings])
def test_a_setting_that_is_changed_in_a_namespace_or_a_slot(kind, cache):
    settings = kind(size=0)
    dataset = SharedCacheDataset([0], T.Lambda(lambda _: settings.size), cache)
    assert ([dataset[0] for settings.size in (0, 0, 5)], cache.stats()["hits"]) == ([0, 0, 5], 1)


def test_a_value_that_a_manager_holds_ends_the_cached_part(cache):
    with multiprocessing.get_context("fork").Manager() as manager:
        table = manager.dict(size=0)
        with pytest.warns(UserWarning, match="Caching ends before LookUp.*in another process"):
            dataset = SharedCacheDataset([0], LookUp(table, ["size"]), cache)
        assert [dataset[0] for table["size"] in (0, 0, 5)] == [0, 0, 5]


def test_an_array_that_is_too_large_to_check_ends_the_cached_part_until_it_is_read_only(cache):
    transform = LookUp(np.zeros(2**22), [3])
    with pytest.warns(UserWarning, match=r"Caching ends before LookUp.*setflags\(write=False\)"):
        SharedCacheDataset([0], transform, cache)[0]
    assert cache.stats()["entries"] == 0
    transform.table.setflags(write=False)
    SharedCacheDataset([0], transform, cache)[0]
    assert cache.stats()["entries"] == 1


def test_a_record_that_names_a_folder_of_very_many_files_is_not_cached_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_FILES", 3)
    (tmp_path / "all/deep").mkdir(parents=True)
    for name in "abc":
        (tmp_path / "all/deep" / name).touch()
    with SharedCache(directory=tmp_path / "cache") as cache:
        with pytest.warns(UserWarning, match="not cached.*a folder of over 3 files"):
            SharedCacheDataset([str(tmp_path / "all")], T.Identity(), cache)[0]
        assert cache.stats()["entries"] == 0
