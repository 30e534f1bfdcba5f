"""What happens to the cache between the building of a dataset and its later reads."""

import gc
import warnings

import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset, get_track_meta, set_track_meta

from epochwise import PipelineHandler, SharedCache, SharedCacheDataset, ThreadLoader
from epochwise.__main__ import main
from support.ranks import run_alone
from support.toys import Log, batches_of, logged, outcome
from support.volumes import assert_same, loading, write_volumes


def pipeline():
    return [*loading(), T.RandFlipd("image", prob=1)]


@pytest.mark.parametrize("max_bytes", [None, 0])
def test_tracking_that_is_turned_off_after_the_dataset_was_built(tmp_path, max_bytes):
    data = write_volumes(tmp_path, 2)
    stock = CacheDataset(data, pipeline(), progress=False)
    with SharedCache(max_bytes) as cache, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = SharedCacheDataset(data, pipeline(), cache)
        set_track_meta(False)
        expected = [each["image"][None] for each in stock]
        for loader in (DataLoader(ours, num_workers=1), ThreadLoader(ours, num_workers=2)):
            assert_same([batch["image"] for batch in batches_of(loader, PipelineHandler())], expected)
            cache.clear()
        assert_same(ours[0], stock[0])
    assert not get_track_meta()
    assert [each.message for each in caught if "track_meta" in str(each.message)] == []


def test_the_deterministic_start_is_tracked_also_where_caching_ends_early(tmp_path, cache):
    data, generator = write_volumes(tmp_path, 1), torch.Generator()
    load, *rest = pipeline()
    steps = [load, T.Lambdad("image", lambda image: image if generator else None), *rest]
    stock, (ours, said) = CacheDataset(data, steps, progress=False), outcome(SharedCacheDataset, data, steps, cache)
    assert ["Caching ends before Lambdad" in text for text in said] == [True]
    set_track_meta(False)
    assert_same(ours[0], stock[0])


def run_folds(log):
    for fold in range(3):
        records = [number for number in range(9) if number % 3 != fold]
        batches_of(DataLoader(Dataset(records, Log(log))), PipelineHandler(cache=True))
        gc.collect()


def test_folds_share_the_cache_whenever_garbage_is_collected(log):
    run_alone(run_folds, log)
    assert logged(log) == list(range(9))


@pytest.mark.filterwarnings("ignore:.*The cache is full")
def test_a_full_cache_fills_again_after_it_was_cleared_from_outside(tmp_path):
    with SharedCache(250_000, tmp_path) as cache:
        dataset = SharedCacheDataset(range(4), T.Lambda(lambda x: torch.full((25_000,), 1.0 * x)), cache)
        for _ in range(2):
            assert [dataset[index][0] for index in range(4)] == [0, 1, 2, 3]
            assert cache.stats()["entries"] == 2
            main(["cache", "clear", str(tmp_path)])
            assert cache.stats()["entries"] == 0
