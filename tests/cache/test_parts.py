"""A crop reads and checks only its own part of a large entry on disk, and no damaged voxel ever reaches a sample."""

import gc
import os
import warnings

import numpy as np
import psutil
import pytest
import torch
from monai import transforms as T
from monai.data import Dataset, MetaTensor, list_data_collate

from epochwise import SharedCache, SharedCacheDataset
from epochwise.cache.shared import handle_of
from epochwise.formats import codec
from support.pipelines import KEYS, OwnFlipd
from support.volumes import assert_same

SHAPE = (96, 100, 112)


class Scan(T.Transform):
    def __init__(self, shape=SHAPE, has_helper=True):
        self.shape, self.has_helper = shape, has_helper

    def __call__(self, index):
        image = torch.rand(1, *self.shape, generator=torch.Generator().manual_seed(index))
        record = {
            "image": MetaTensor(image, meta={"table": np.arange(3000.0)}),
            "label": MetaTensor((image * 2).floor()),
        }
        return record | {"helper": MetaTensor((image * 3).floor())} if self.has_helper else record


class Twins(Scan):
    def __call__(self, index):
        record = super().__call__(index)
        return record | {"nested": [record["image"]]}


def guided(label="label", **options):
    return T.RandCropByPosNegLabeld(KEYS, label, 60, num_samples=2, **options)


PIPELINES = {
    "crop": lambda: [Scan(), T.RandSpatialCropd(KEYS, 70), T.RandFlipd(KEYS, 1)],
    "samples": lambda: [Scan(), T.RandSpatialCropSamplesd(KEYS, 60, 2), T.NormalizeIntensityd("image", nonzero=True)],
    "guided": lambda: [Scan(), guided(image_key="image", image_threshold=0.2)],
    "by a helper": lambda: [Scan(), guided("helper"), OwnFlipd("helper", 1)],
    "array": lambda: [Scan(), T.Lambda(lambda record: record["image"]), T.RandSpatialCrop(80)],
    "not planned": lambda: [Scan(), T.Lambdad("label", lambda each: each[:, 1:]), T.RandSpatialCropd(KEYS, 70)],
    "twins": lambda: [Twins(), T.RandSpatialCropd(KEYS, 8)],
}


def datasets(steps, cache):
    ours, stock = (T.Compose(steps()).set_random_state(0) for _ in range(2))
    return SharedCacheDataset([1], ours, cache), Dataset([1], stock)


def damage(path, start, stop):
    """Change some bytes in each block of that share of the file."""
    data = np.fromfile(path, np.uint8)
    data[int(start * len(data)) : int(stop * len(data)) : 997] ^= 0x41
    path.unlink()
    data.tofile(path)


@pytest.mark.parametrize("name", PIPELINES)
def test_wherever_an_entry_is_damaged_the_samples_are_monais(name, tmp_path):
    with SharedCache(directory=tmp_path) as cache, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours, stock = datasets(PIPELINES[name], cache)
        for _ in range(2):
            assert_same(ours[0], stock[0], tolerance=1e-5)
        (path,) = tmp_path.rglob("*.entry")
        for share in ((0, 0.003), (0.05, 0.4), (0.47, 0.55), (0.6, 0.99), (0.9992, 1)):
            damage(path, *share)
            assert_same(ours[0], stock[0], f"{share}", 1e-5)
        assert any("damaged entry" in str(each.message) for each in said)


def test_a_label_index_is_not_counted_from_damaged_voxels_and_a_damaged_one_is_not_used(tmp_path):
    with SharedCache(directory=tmp_path) as cache:
        SharedCacheDataset([1], PIPELINES["crop"](), cache)[0]
        ours, stock = datasets(PIPELINES["guided"], cache)
        damage(next(tmp_path.rglob("*.entry")), 0.47, 0.55)
        with pytest.warns(UserWarning, match="damaged entry"):
            assert_same(ours[0], stock[0])
        assert handle_of(cache).keep("fact", lambda: b"the right bytes") == b"the right bytes"
    pack = next(tmp_path.rglob("pack"))
    pack.write_bytes(pack.read_bytes().replace(b"right", b"wrong"))
    with SharedCache(directory=tmp_path) as cache:
        assert handle_of(cache).keep("fact", lambda: b"the right bytes") == b"the right bytes"


def test_a_job_checks_each_block_once(tmp_path, monkeypatch):
    checked = []

    def check_blocks(entry, first, stop):
        checked.extend(range(first, stop))
        codec.check_blocks(entry, first, stop)

    with SharedCache(directory=tmp_path) as cache:
        ours, _ = datasets(PIPELINES["crop"], cache)
        ours[0], ours[0]
        os.utime(next(tmp_path.rglob("*.entry")))  # Now it is not the file that this job has written.
        monkeypatch.setattr("epochwise.cache.store.parts.check_blocks", check_blocks)
        monkeypatch.setattr("epochwise.cache.store.handle.available_memory", lambda: 0)
        for _ in range(5):
            ours[0]
    assert checked
    assert len(checked) == len(set(checked))


@pytest.mark.parametrize(("memory", "is_read_whole"), [(2**20, False), (2**30, True)])
def test_an_entry_that_stays_in_memory_is_read_whole_if_the_cache_fits_there(
    memory, is_read_whole, tmp_path, monkeypatch
):
    monkeypatch.setattr("epochwise.cache.store.handle.available_memory", lambda: memory)
    with SharedCache(directory=tmp_path) as cache:
        dataset = SharedCacheDataset([1], [Scan(), T.RandSpatialCropd(KEYS, 60, random_center=False)], cache)
        dataset[0], dataset[0]
        damage(next(tmp_path.rglob("*.entry")), 0.02, 0.03)  # The crop is not there.
        dataset[0]
        assert cache.stats()["misses"] == 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dataset[0]
        assert cache.stats()["misses"] == 1 + is_read_whole


def bytes_read(folder, work):
    gc.collect()
    for path in folder.rglob("*.entry"):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    work()
    return psutil.Process().io_counters().read_bytes - before


@pytest.mark.parametrize("crop", [T.RandSpatialCropd(KEYS, 48), T.RandCropByPosNegLabeld(KEYS, "label", 48)])
@pytest.mark.parametrize("is_new_job", [False, True])
def test_a_crop_reads_little_more_than_its_own_bytes(crop, is_new_job, tmp_path):
    with SharedCache(directory=tmp_path) as cache:
        dataset = SharedCacheDataset([1, 2], [Scan((200, 200, 150), has_helper=False), crop], cache)
        dataset.warm(0, progress=False)
        dataset[0]  # The first hit of a job is compared with a fresh record.
        path = next(tmp_path.rglob("*.entry"))
        if bytes_read(tmp_path, path.read_bytes) < path.stat().st_size:
            pytest.skip("needs a folder on a disk")
        if is_new_job:
            cache.close()
        assert 0 < bytes_read(tmp_path, lambda: list_data_collate([dataset[1]])) < 4 * (2 * 4 * 48**3)
