"""MONAI's datasets with a cache of their own give what they give alone, and their cache is never written to."""

import copy
import gc
import json
import warnings

import numpy as np
import psutil
import pytest
import torch
from monai import data as D
from monai import transforms as T
from monai.apps import DecathlonDataset
from torch.utils.data import ConcatDataset, Subset

from epochwise import SharedCache, ThreadLoader, prepare
from epochwise.cache.shared import default_cache
from epochwise.loading.buffers import Buffers
from epochwise.loading.stacking import collate_into
from epochwise.plan.label_index import LabelIndex
from epochwise.plan.tail import Delivery
from epochwise.plan.volume import Volume
from epochwise.sources.rewire import Caching, delivering
from support.pipelines import EXACT, KEYS, LARGE_SHAPES, SHAPES, Case, add_one_in_place, drawn, usual
from support.ranks import rank, run_ranks
from support.volumes import assert_same

SHAPE = (14, 15, 16)
FILLED = {"progress": False}


def outcome(read, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return read(*arguments)
        except (RuntimeError, KeyError, TypeError) as error:
            return type(error)


def batch_of(load):
    return collate_into(Buffers(), D.list_data_collate, [load[0], load[1]])[0]


def spoil(item):
    for sample in item if isinstance(item, list) else [item]:
        for each in sample.values() if isinstance(sample, dict) else [sample]:
            if isinstance(each, D.MetaTensor):
                each.affine.zero_()
                each.applied_operations.append({})
            if isinstance(each, torch.Tensor):
                each.numpy()[...] = 7


@pytest.mark.parametrize(("seeds", "shapes"), [(range(300, 370), SHAPES), (range(370, 378), LARGE_SHAPES)])
def test_drawn_pipelines_give_monais_results_and_leave_the_entries_alone(seeds, shapes, cache):
    for seed in seeds:
        (pipeline, names), (twin, _) = drawn(seed, shapes), drawn(seed, shapes)
        ours = D.CacheDataset([1, 2], pipeline, copy_cache=seed % 3 > 0, **FILLED)
        # A `CacheDataset` is no oracle here, as a transform's write into the header's `pixdim` reaches its entry.
        stock, entries = D.Dataset([1, 2], twin), D.CacheDataset([1, 2], twin, **FILLED)._cache
        load = Caching(cache, everything=seed % 2 == 0)(ours)
        tolerance = 0 if set(names) <= set(EXACT) else 1e-5
        item = outcome(load.__getitem__, 0)
        assert_same(item, outcome(stock.__getitem__, 0), f"{seed} {names}", tolerance)
        if not isinstance(item, type):
            spoil(item)
            expected = outcome(lambda stock: D.list_data_collate([stock[0], stock[1]]), stock)
            assert_same(outcome(batch_of, delivering(load, Delivery.PLANS)), expected, f"{seed} {names}", tolerance)
        assert_same(ours._cache, entries, f"{seed} {names} entries")


@pytest.mark.parametrize("write", [T.Lambdad("image", add_one_in_place), T.NormalizeIntensityd("image", nonzero=True)])
def test_a_write_into_one_crop_shows_in_those_that_overlap_it_as_under_monai(write):
    def dataset():
        steps = [Case(SHAPE), T.RandSpatialCropSamplesd(KEYS, 12, 3), write]
        return D.CacheDataset([1], T.Compose(steps).set_random_state(0), **FILLED)

    ours, stock = Caching(None, everything=False)(dataset()), dataset()
    for _ in range(2):
        assert_same(ours[0], stock[0], tolerance=1e-5)


def test_a_hit_copies_no_volume():
    dataset = D.CacheDataset([1], usual(SHAPE), **FILLED)
    for sample in delivering(Caching(None, everything=False)(dataset), Delivery.PLANS)[0]:
        assert type(sample["image"]) is Volume
        assert np.shares_memory(sample["image"].source, dataset._cache[0]["image"].numpy())


def decathlon(pipeline, folder):
    (folder / "Task09_Spleen").mkdir(exist_ok=True)
    listed = {"training": [{"image": "a", "label": "b", "number": each} for each in range(5)]}
    listed |= dict.fromkeys(("name", "description", "reference", "licence", "tensorImageSize", "modality"), "")
    listed |= dict.fromkeys(("labels", "numTraining", "numTest"), "")
    (folder / "Task09_Spleen/dataset.json").write_text(json.dumps(listed))
    return DecathlonDataset(folder, "Task09_Spleen", "training", numbered(pipeline), **FILLED)


def records():
    return [{"number": each} for each in (0, 1, 2, 1)]


def numbered(pipeline):
    return T.Compose([T.Lambda(lambda record: record["number"]), *pipeline.transforms])


DATASETS = {
    "whole": lambda pipeline, _: D.CacheDataset(range(4), pipeline, **FILLED),
    "half": lambda pipeline, _: D.CacheDataset(range(4), pipeline, cache_rate=0.5, as_contiguous=False, **FILLED),
    "hashed": lambda pipeline, _: D.CacheDataset(records(), numbered(pipeline), 2, hash_as_key=True, **FILLED),
    "nested": lambda pipeline, _: D.CacheDataset(
        range(4), [pipeline.transforms[0], T.Compose(pipeline.transforms[1:])], **FILLED
    ),
    "wrapped": lambda pipeline, _: ConcatDataset(
        [Subset(D.CacheDataset(range(4), pipeline, **FILLED), [3, 1]), D.CacheDataset([7, 8], usual(SHAPE), **FILLED)]
    ),
    "inside": lambda pipeline, _: D.Dataset(D.CacheDataset(range(4), pipeline, **FILLED), T.RandFlipd(KEYS, 0.5)),
    "smart": lambda pipeline, _: D.SmartCacheDataset(list(range(6)), pipeline, cache_num=4, **FILLED),
    "persistent": lambda pipeline, folder: D.PersistentDataset(range(4), pipeline, folder),
    "lmdb": lambda pipeline, folder: D.LMDBDataset(range(4), pipeline, folder, **FILLED),
    "decathlon": decathlon,
}


def epochs(dataset, kind=D.DataLoader, workers=0, **options):
    with prepare(kind(dataset, batch_size=2, num_workers=workers, shuffle=True), seed=1, **options) as loader:
        return [list(loader) for _ in range(2)]


@pytest.mark.filterwarnings("ignore:.*cannot serve")
@pytest.mark.parametrize("name", DATASETS)
def test_each_record_keeps_the_seed_that_it_has_when_the_dataset_loads_it(name, tmp_path, monkeypatch):
    def run(folder, **options):
        (tmp_path / folder).mkdir()
        return epochs(DATASETS[name](usual(SHAPE), tmp_path / folder), **options)

    planned, real = [], Volume.of
    monkeypatch.setattr(Volume, "of", lambda *arguments: planned.append(1) or real(*arguments))
    found = [run("alone"), run("shared", cache=True)]
    assert planned
    monkeypatch.setattr("epochwise.sources.rewire.can_hold", lambda dataset: False)
    assert_same(found, [run("stock")] * 2, tolerance=1e-5)


@pytest.mark.parametrize("kind", [D.DataLoader, ThreadLoader])
def test_in_workers_and_threads(kind):
    found, expected = (DATASETS["half"](usual(SHAPE), None) for _ in range(2))
    assert_same(epochs(found, kind, 2, cache=True), epochs(expected), tolerance=1e-5)


class Doubled(D.CacheDataset):
    def _transform(self, index):
        return super()._transform(index) * 2


def test_a_subclass_keeps_its_own_loading():
    dataset = Doubled([torch.ones(1, 4, 4)] * 2, T.RandFlip(), **FILLED)
    assert epochs(dataset)[0][0].unique().tolist() == [2]


def test_the_workers_of_all_epochs_count_a_label_once_until_it_is_written_to(log, monkeypatch):
    real = LabelIndex.count

    def count(index):
        with open(log, "a") as file:
            file.write("x")
        return real(index)

    crop = T.RandCropByPosNegLabeld(KEYS, "label", 1, pos=1, neg=0)
    dataset = D.CacheDataset([1, 2], [Case(SHAPE), crop], **FILLED)
    monkeypatch.setattr(LabelIndex, "count", count)
    epochs(dataset, workers=1)
    assert log.read_text() == "xx"
    for entry in dataset._cache:
        entry["label"].zero_()[0, 3, 4, 5] = 9
    assert all(batch["label"].unique().tolist() == [9] for epoch in epochs(dataset, workers=1) for batch in epoch)


def test_a_write_into_a_moved_entry_and_new_data_reach_the_loader():
    dataset = D.CacheDataset(
        [1, 2], [T.Lambda(lambda each: torch.full((1, 600, 600), 1.0 * each)), T.RandFlip()], **FILLED
    )
    assert epochs(dataset, cache=True)[0][0].unique().tolist() == [1, 2]
    dataset._cache[0].add_(4)
    assert epochs(dataset, cache=True)[0][0].unique().tolist() == [2, 5]
    dataset.set_data([8, 9])
    assert epochs(dataset, cache=True)[0][0].unique().tolist() == [8, 9]
    assert default_cache().stats()["entries"] == 4


def test_what_does_not_fit_the_shared_cache_stays_where_it_is():
    dataset = D.CacheDataset(range(4), usual(LARGE_SHAPES[1]), **FILLED)
    entries = copy.deepcopy(dataset._cache)
    with pytest.warns(UserWarning, match=r"MB of a CacheDataset stay"):
        epochs(dataset, cache=SharedCache(max_bytes=2**21 + 2**19))
    assert_same(dataset._cache, entries)


def share_a_dataset(count, side):
    """Each rank has computed the same records, but for the last one."""
    calls = []

    def load(number):
        calls.append(number)
        return torch.full((1, side, side), number + (number == count - 1) * rank(), dtype=torch.float32)

    def private():
        gc.collect()
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    dataset = D.CacheDataset(range(count), [T.Lambda(load), T.RandSpatialCrop(2)], **FILLED)
    before = private()
    with prepare(D.DataLoader(dataset, batch_size=count), cache=True, uneven="free") as loader:
        list(loader)
    assert [int(dataset[each].max()) for each in (1, -1)] == [1, count - 1 + rank()]
    torch.distributed.barrier()
    return len(calls), before - private(), default_cache().stats()["bytes"]


@pytest.mark.parametrize(("count", "side"), [(16, 1024), (1024, 128)])
def test_the_ranks_hold_one_copy_and_compute_nothing_again(count, side):
    size = count * side * side * 4
    for calls, freed, stored in run_ranks(3, share_a_dataset, count, side):
        assert calls == count
        assert freed > 0.7 * size
        assert size <= stored < 1.3 * size
