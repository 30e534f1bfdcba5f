"""A hit is what the pipeline gives uncached, and entries are shared just when they should be."""

import copy
import functools
import multiprocessing
import random
import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from monai import transforms as T
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset, MetaTensor, set_track_meta

from epochwise import PipelineHandler, SharedCache, SharedCacheDataset
from support.ranks import rank, run_ranks
from support.toys import Log, batches_of, logged, records
from support.values import Pair, odd_values
from support.volumes import assert_same, loading, write_volumes


class Make(T.Transform):
    def __init__(self, make):
        self.make = make

    def __call__(self, record):
        return self.make()


@pytest.fixture(params=["memory", "disk"])
def either_cache(request, tmp_path):
    with SharedCache(directory=tmp_path / "cache" if request.param == "disk" else None, types=[Pair]) as shared:
        yield shared


@pytest.mark.filterwarnings("error:epochwise")
def test_a_hit_equals_a_miss_for_any_value(either_cache):
    dataset = SharedCacheDataset([0], Make(odd_values), either_cache)
    assert_same(dataset[0], odd_values())
    assert_same(dataset[0], odd_values())
    assert (either_cache.stats()["hits"], either_cache.stats()["misses"]) == (1, 1)


@pytest.mark.parametrize("image_only", [True, False])
def test_volumes_keep_their_affine_metadata_and_operations(either_cache, tmp_path, image_only):
    data = write_volumes(tmp_path, 1)
    pipeline = T.Compose([T.LoadImaged("image", ensure_channel_first=True, image_only=image_only), *loading()[1:]])
    dataset = SharedCacheDataset(data, pipeline, either_cache)
    for _ in range(2):
        assert_same(dataset[0], pipeline(data[0]))
    assert either_cache.stats()["hits"] == 1


@pytest.mark.parametrize("size", [10, 100_000])
def test_nothing_can_spoil_an_entry(either_cache, size):
    def spoil(record):
        record["image"].add_(1).meta["name"].append("changed")
        record["array"] += 1
        return record

    fresh = Make(lambda: {"image": MetaTensor(torch.zeros(size), meta={"name": []}), "array": np.zeros(size)})
    dataset = SharedCacheDataset([0], [fresh, spoil], either_cache)
    kept = [dataset[0] for _ in range(3)]
    either_cache.clear()
    for each in kept:
        assert (each["image"].sum().item(), each["array"].sum(), each["image"].meta["name"]) == (
            size,
            size,
            ["changed"],
        )


def invert_on_other_rank(data):
    pipeline = T.Compose([*loading(), T.RandFlipd("image", prob=1.0, spatial_axis=0)])
    dataset = SharedCacheDataset(data, pipeline)
    if rank() == 0:
        dataset[0]
    dist.barrier()
    record = dataset[0]
    restored = T.Invertd("pred", pipeline, orig_keys="image")(record | {"pred": record["image"].clone()})["pred"]
    return tuple(restored.shape), restored.affine.diag().tolist(), dataset.cache.stats()["misses"], record["id"]


def test_invertd_works_on_an_entry_that_another_rank_wrote(tmp_path):
    found = run_ranks(2, invert_on_other_rank, write_volumes(tmp_path, 1))
    assert found == [((1, 28, 30, 26), [-2.0, 1.5, 1.0, 1.0], misses, 0) for misses in (1, 0)]


def rotation(**options):
    return T.RandRotated("image", range_x=0.4, prob=1.0, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Compose([*loading(), rotation()], lazy=True),
        lambda: T.Compose([*loading(), T.ScaleIntensityd("image"), T.Flipd("image"), rotation()], lazy=True),
        lambda: T.Compose([*loading(), T.RandGaussianNoised("image", 1.0), rotation()], lazy=True),
        lambda: T.Compose([T.Compose(loading()), T.Compose([T.Zoomd("image", 1.2), rotation()])], lazy=True),
        lambda: T.Compose([*loading(), T.Compose([rotation()])], lazy=True, overrides={"image": {"mode": "nearest"}}),
        lambda: T.Compose([loading()[0], T.Spacingd("image", [1.2] * 3, lazy=True), rotation(lazy=True)], lazy=None),
        lambda: T.Compose([*loading(), T.Compose([T.RandSpatialCropSamplesd("image", [4] * 3, 2), rotation()])]),
    ],
)
def test_lazy_and_nested_pipelines_give_the_voxels_that_they_give_uncached(tmp_path, cache, make):
    data = write_volumes(tmp_path, 1)
    cached, uncached = SharedCacheDataset(data, make(), cache), Dataset(data, make())
    for seed in range(2):
        cached.transform.set_random_state(seed)
        uncached.transform.set_random_state(seed)
        assert_same(cached[0], uncached[0], tolerance=1e-5)
    assert cache.stats()["hits"] == 1


def test_the_cached_part_ends_at_the_first_random_transform_inside_nested_composes(tmp_path, cache):
    before, after = tmp_path / "before", tmp_path / "after"
    inner = T.Compose([Log(before), T.Compose([Log(before), T.RandFlipd("none", allow_missing_keys=True)]), Log(after)])
    dataset = SharedCacheDataset(records(1), T.Compose([Log(before), inner, Log(after)]), cache)
    assert [dataset[0]["id"] for _ in range(3)] == [0, 0, 0]
    assert (len(logged(before)), len(logged(after))) == (3, 6)


class Jitter(T.Transform):
    def __init__(self, kind):
        self.kind = kind

    def __call__(self, record):
        draws = {"torch": lambda: torch.rand(1).item(), "numpy": np.random.rand, "python": random.random}
        return record | {"noise": draws[self.kind]()}


@pytest.mark.parametrize("kind", ["torch", "numpy", "python"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_that_draws_from_a_global_generator_is_named_and_not_frozen(log, kind, workers):
    def noise(**options):
        loader = DataLoader(Dataset(records(4), [Log(log), Jitter(kind)]), num_workers=workers)
        return [batch["noise"].item() for batch in batches_of(loader, PipelineHandler(seed=0, **options), epochs=3)]

    with pytest.warns(UserWarning, match="Caching ends before Jitter") as caught:
        found = noise(cache=True)
    assert len([each for each in caught if "Jitter" in str(each.message)]) == 1
    # The first result in each process holds the draw, and so is not stored.
    assert sorted(Counter(logged(log)).values()) == [1] * (4 - max(workers, 1)) + [2] * max(workers, 1)
    assert found == noise()
    assert len(set(found)) == 12


def test_a_transform_that_draws_for_some_records_only(cache):
    dataset = SharedCacheDataset(
        [0, 1], [T.Lambda(abs), T.Lambda(lambda x: x and random.random()), T.Lambda(str)], cache
    )
    with pytest.warns(UserWarning, match="Caching ends before Lambda"):
        found = [dataset[index] for index in (0, 1, 1, 0, 1)]
    assert found[0] == found[3] == "0"
    assert len(set(found)) == 4


SCALE = 2


class Scale(T.Transform):
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, value):
        self.calls += 1
        self.kernel = getattr(self, "kernel", None) or [self.factor]
        return value * self.factor


def scale_class(offset):
    class Shift(T.Transform):
        def __call__(self, value):
            return value + offset

    return Shift()


def bundled(expression, factor=2):
    parser = ConfigParser({"factor": factor, "other": object(), "t": {"_target_": "Lambda", "func": expression}})
    return parser.get_parsed_content("t")


def times(value, factor):
    return value * factor


VARIANTS = {
    "attribute": lambda n: Scale(n),
    "array attribute": lambda n: Scale(torch.cat([torch.ones(9000), torch.tensor([n])])),
    "class closure": scale_class,
    "lambda code": lambda n: T.Lambda((lambda x: x * 2) if n == 2 else (lambda x: x * 3)),
    "lambda default": lambda n: T.Lambda(lambda x, factor=n: x * factor),
    "lambda closure": lambda n: T.Lambda(lambda x: x * n),
    "partial": lambda n: T.Lambda(functools.partial(times, factor=n)),
    "method": lambda n: T.Lambda(Scale(n).__call__),
    "ufunc": lambda n: T.Lambda(np.sqrt if n == 2 else np.exp),
    "bundle lambda": lambda n: bundled(f"$lambda x: x * {n}"),
    "bundle reference": lambda n: bundled("$lambda x: x * @factor", n),
    "MONAI option": lambda n: T.ShiftIntensity(n),
    "network": lambda n: T.Lambda(torch.nn.PReLU(init=n).requires_grad_(False)),
}


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize("name", VARIANTS)
def test_equal_configurations_share_entries_and_others_do_not(cache, name):
    data = [-torch.ones(1, 1)] if name == "network" else [torch.full((1, 1), 4.0)]
    for number, misses in ((2, 1), (2, 1), (3, 2), (2, 2)):
        found = SharedCacheDataset(data, VARIANTS[name](number), cache)[0]
        assert found.tolist() == VARIANTS[name](number)(data[0]).tolist()
        assert cache.stats()["misses"] == misses


def test_a_key_follows_the_users_changes_but_not_a_transforms_own(cache, monkeypatch):
    scale = Scale(2)
    dataset = SharedCacheDataset([1, 5], [scale, T.Lambda(lambda value: value * SCALE)], cache)
    assert [dataset[0], dataset[1], dataset[0], scale.calls] == [4, 20, 4, 4]  # Two of the calls are checks.
    assert (SharedCacheDataset([1], dataset.transform, cache)[0], copy.deepcopy(dataset)[1], scale.calls) == (4, 20, 4)
    scale.factor = 3
    assert dataset[0] == 6
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 10)
    assert dataset[0] == 30
    dataset.transform.transforms += (str,)
    assert dataset[0] == "30"


def test_what_cannot_be_copied_may_pass_between_transforms(cache):
    dataset = SharedCacheDataset([3], [T.Lambda(lambda n: (each for each in range(n))), T.Lambda(sum)], cache)
    assert (dataset[0], dataset[0], cache.stats()["hits"]) == (3, 3, 1)


def test_training_and_validation_share_and_use_does_not_change_the_key(tmp_path, cache):
    def deterministic():
        scale = [T.ScaleIntensityd("image"), T.NormalizeIntensityd("image"), T.CropForegroundd("image", "image")]
        return [
            *loading(),
            *scale,
            T.Resized("image", [8] * 3),
            T.SpatialPadd("image", [9] * 3),
            T.EnsureTyped("image"),
        ]

    data, used = write_volumes(tmp_path, 2), T.Compose(deterministic())
    used(data[1])
    SharedCacheDataset(data, [*deterministic(), T.RandFlipd("image")], cache)[0]
    SharedCacheDataset(data[::-1], used, cache)[1]
    assert cache.stats()["misses"] == 1
    set_track_meta(False)
    assert type(SharedCacheDataset(data, T.LoadImaged("image"), cache)[0]["image"]) is torch.Tensor
    set_track_meta(True)
    assert type(SharedCacheDataset(data, T.LoadImaged("image"), cache)[0]["image"]) is MetaTensor


class Holding(T.Transform):
    def __init__(self, thing):
        self.thing = thing

    def __call__(self, record):
        return record


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: multiprocessing.Value("i"), "before Holding: .* no reliable key"),
        (lambda: (each for each in ()), "before Holding: .* no reliable key"),
        (np.random.default_rng, "before Holding: it holds a Generator"),
        (T.RandFlip, "before Holding: it holds a RandFlip"),
    ],
)
def test_a_transform_without_a_reliable_key_ends_the_cached_part(tmp_path, cache, make, message):
    with pytest.warns(UserWarning, match=message):
        dataset = SharedCacheDataset([1], [Log(tmp_path / "a"), Holding(make()), Log(tmp_path / "b")], cache)
    assert [dataset[0], dataset[0]] == [1, 1]
    assert (logged(tmp_path / "a"), logged(tmp_path / "b")) == ([1], [1, 1])


def test_records_and_results_that_cannot_be_cached_are_said_once_and_still_served(cache):
    cases = [
        ("Records are not cached", [{"x": (each for each in ())}], T.Lambda(len)),
        ("A result is not cached", [1], T.Lambda(lambda x: lambda: x)),
        ("wrap it in monai.transforms.Lambda", [1], abs),
    ]
    for message, data, transform in cases:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dataset = SharedCacheDataset(data, transform, cache)
            assert [each() if callable(each) else each for each in (dataset[0], dataset[0])] == [1, 1]
        assert [message in str(each.message) for each in caught] == [True]
    assert cache.stats()["entries"] == 0
