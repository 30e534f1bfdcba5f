"""A record that holds its volume is cached only where that pays, and is never served stale."""

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import Dataset

from epochwise import SharedCache, SharedCacheDataset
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
def test_it_is_left_uncached_before_light_transforms(zeros, cache):
    with pytest.warns(UserWarning, match="over 1 MB of arrays are not cached") as caught:
        assert read_around_a_write(zeros((1, 600, 600)), [T.ScaleIntensityd("image")], cache) == (0, 0)
    assert len(caught) == 1


def test_it_is_cached_before_resampling(cache):
    assert read_around_a_write(torch.zeros(1, 600, 600), [T.Spacingd("image", (2, 2))], cache) == (1, 2)


def test_a_small_one_is_cached(cache):
    assert read_around_a_write(torch.zeros(1, 400, 400), [T.ScaleIntensityd("image")], cache) == (1, 2)


def test_it_is_cached_on_disk(tmp_path):
    with SharedCache(directory=tmp_path) as cache:
        assert read_around_a_write(torch.zeros(1, 600, 600), [T.ScaleIntensityd("image")], cache) == (1, 2)


def test_the_remedy_of_the_warning_works(cache):
    volumes = {"first": torch.rand(1, 600, 600)}
    dataset = SharedCacheDataset([{"image": "first"}], T.Lambdad("image", lambda name: volumes[name]), cache)
    assert torch.equal(dataset[0]["image"], dataset[0]["image"])
    assert cache.stats()["hits"] == 1
