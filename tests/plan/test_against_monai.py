"""The plan gives stock MONAI's voxels and metadata, and leaves its draws, for pipelines and options drawn at random."""

import warnings

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset, MetaTensor, decollate_batch, list_data_collate, set_track_meta

from epochwise import SharedCache, SharedCacheDataset, ThreadLoader, prepare
from epochwise.cache.transform import CachedTransform
from epochwise.loading.buffers import Buffers
from epochwise.loading.delivery import deliver
from epochwise.loading.stacking import collate_into
from epochwise.plan import table, trial
from epochwise.plan.tail import Delivery
from epochwise.plan.volume import Volume
from epochwise.sources.load import Load
from epochwise.utils.shortcuts import VARIABLE
from support.launching import python
from support.pipelines import EXACT, KEYS, LARGE_SHAPES, SHAPES, Case, drawn, usual
from support.volumes import assert_same

TOLERANCE = 1e-5
RECORDS = [1, 2, 3]
CPU = torch.device("cpu")


def outcome(read):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return read()
        except (RuntimeError, KeyError, TypeError) as error:
            return type(error)


def our_batch(pipeline, cache=None, device=None, records=RECORDS):
    load = Load(records, pipeline, cache and CachedTransform(pipeline, cache), delivery=Delivery.PLANS)
    batch, _ = collate_into(Buffers(), list_data_collate, [load[index] for index in range(len(records))], device)
    batch, arrive = deliver(batch, device)
    arrive()
    return batch


def compare(seed, shapes):
    (ours, names), (stock, _) = drawn(seed, shapes), drawn(seed, shapes)
    tolerance = 0 if set(names) <= set(EXACT) else TOLERANCE
    with SharedCache() as cache:
        found = outcome(lambda: SharedCacheDataset([1], ours, cache)[0])
        assert_same(found, outcome(lambda: stock(1)), f"{seed} {names}", tolerance)
        # The pipelines go on from where they are, so a draw that was left out shows here.
        for way in ((cache, None), (None, CPU if seed % 2 else None)) if not isinstance(found, type) else ():
            expected = outcome(lambda: list_data_collate([stock(each) for each in RECORDS]))
            assert_same(outcome(lambda: our_batch(ours, *way)), expected, f"{seed} {names} batch", tolerance)  # noqa: B023
            if isinstance(expected, type):
                break


@pytest.mark.parametrize(("seeds", "shapes"), [(range(120), SHAPES), (range(120, 132), LARGE_SHAPES)])
def test_samples_and_batches_are_monais(seeds, shapes):
    for seed in seeds:
        compare(seed, shapes)


def compare_long_axes():
    """Far from the centre, the last bit of a coordinate shows in white noise."""
    for shape in ((640, 600), (640, 24, 20)):
        for make in (lambda: T.RandRotated(KEYS, 0.5, 0.1, 0.1, 1), lambda: T.RandAffined(KEYS, None, 1, [0.1] * 3)):
            ours, stock = (T.Compose([Case(shape), make()]).set_random_state(0) for _ in range(2))
            expected = list_data_collate([stock(each) for each in RECORDS])
            assert_same(our_batch(ours), expected, f"{shape} {ours.transforms[1]}", TOLERANCE)


def test_coordinates_are_rounded_as_monai_rounds_them_on_this_processor():
    compare_long_axes()


@pytest.mark.slow
def test_and_on_a_processor_that_has_no_fused_multiply_add(monkeypatch):
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    python("-c", f"import runpy; runpy.run_path({__file__!r})['compare_long_axes']()")


@pytest.mark.parametrize(
    "values",
    [
        [np.array(1, np.int16), np.array(2, np.int16)],
        [np.ones((2, 3), np.float32).T, np.zeros((3, 2), np.float32)],
        [np.ones(2, np.uint8), np.full(2, 0.5)],
        [np.ones(2), np.ones(3)],
        [np.array(["a"]), np.array(["b"])],
        [np.float32(1), np.float32(2)],
        [{"inner": np.ones(2)}, {"inner": np.zeros(2)}],
        ["a", None],
        ["only here", KeyError],
    ],
)
def test_a_batchs_metadata_is_monais_whatever_the_samples_hold(values):
    metas = [{} if each is KeyError else {"odd": each} for each in values]
    records = [{"image": MetaTensor(torch.rand(1, 4, 5), meta=each)} for each in metas]
    pipeline = T.Compose([T.RandFlipd("image", 1)])
    expected = outcome(lambda: list_data_collate(pipeline(records)))
    assert_same(outcome(lambda: our_batch(pipeline, records=records)), expected)


def test_without_metadata():
    set_track_meta(False)
    try:
        for seed in range(200, 230):
            compare(seed, SHAPES)
    finally:
        set_track_meta(True)


@pytest.mark.parametrize("kind", table.TABLE, ids=lambda kind: kind.__name__)
def test_this_release_of_monai_passes_each_trial(kind):
    assert trial.is_faithful(kind)


def test_a_class_that_works_in_another_way_runs_its_own_code(monkeypatch):
    original = T.RandFlipd.__call__
    monkeypatch.setattr(T.RandFlipd, "__call__", lambda self, data, lazy=None: original(self, original(self, data)))
    monkeypatch.setattr(trial, "_is_faithful", trial._is_faithful.__wrapped__)
    ours, stock = (T.Compose([Case((9, 8)), T.RandFlipd(KEYS, 1)]) for _ in range(2))
    assert_same(our_batch(ours), list_data_collate([stock(each) for each in RECORDS]))


def epoch(pipeline, kind=DataLoader, batch_size=3, options=None, **more):
    loader = kind(Dataset(range(6), pipeline), batch_size=batch_size, **more)
    with prepare(loader, seed=1, **options or {}) as prepared:
        return list(prepared)


def test_the_usual_transforms_are_all_planned():
    for sample in Load([1], usual((20, 21), 1), delivery=Delivery.PLANS)[0]:
        assert [type(sample[key]) for key in KEYS] == [Volume] * 2
        assert len({each.stage for each in sample["image"].operations}) == 9


@pytest.mark.parametrize("kind", [DataLoader, ThreadLoader])
@pytest.mark.parametrize("cache", [False, True])
def test_in_workers_and_threads(kind, cache, monkeypatch):
    found = epoch(usual((14, 15, 16)), kind, num_workers=2, options={"cache": cache}, collate_fn=list_data_collate)
    monkeypatch.setenv(VARIABLE, "all")
    assert_same(found, epoch(usual((14, 15, 16))), tolerance=TOLERANCE)


@pytest.mark.parametrize(("last", "hits", "rows"), [(19, 20, 20), (20, 19, 20), (3, 20, 20), (21, 19, 19)])
def test_a_large_batch_of_hits_that_ends_with_a_hit_a_miss_a_repeat_or_an_error(last, hits, rows, monkeypatch):
    def batch(cache, order):
        dataset = Dataset([*range(21), "bad"], [Case((9, 8)), T.RandSpatialCropd(KEYS, 6), T.RandFlipd(KEYS, 0.5)])
        with prepare(DataLoader(dataset, batch_size=20, sampler=order), seed=1, cache=cache, max_skipped=1) as loader:
            return outcome(lambda: list(loader)), loader.report["cache_hits"]

    with SharedCache() as cache:
        batch(cache, range(20))
        found, counted = batch(cache, [*range(19), last])
    monkeypatch.setenv(VARIABLE, "all")
    assert_same(found, batch(False, [*range(19), last])[0])
    assert (len(found[0]["image"]), counted) == (rows, hits)


@pytest.mark.parametrize("shape", [(20, 21), (14, 15, 16), (48, 46, 47)])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_sample_does_not_depend_on_its_batch(shape, device):
    whole, apart = (epoch(usual(shape), batch_size=size, options={"device": device}) for size in (6, 1))
    for key in KEYS:
        assert torch.equal(whole[0][key].as_tensor(), torch.cat([each[key].as_tensor() for each in apart]))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_batch_is_inverted_as_monais_is(device, monkeypatch):
    def restored():
        pipeline = T.Compose([Case((14, 15, 16)), T.RandSpatialCropd(KEYS, 12), *usual((14, 15, 16)).transforms[3:-2]])
        samples = decollate_batch(epoch(pipeline, num_workers=2, options={"device": device})[0])
        invert = T.Invertd("pred", pipeline, orig_keys="image", nearest_interp=False)
        return [invert(each | {"pred": each["image"].clone()})["pred"] for each in samples]

    found = restored()
    monkeypatch.setenv(VARIABLE, "all")
    assert_same(found, restored(), tolerance=TOLERANCE)
    assert found[0].shape == (2, 14, 15, 16)


def test_noise_from_a_seed_has_the_size_that_was_asked_for_and_is_new_for_each_record():
    zeros = T.Lambda(lambda _: {key: MetaTensor(torch.zeros(1, 100, 100)) for key in KEYS})
    pipeline = T.Compose([zeros, T.RandGaussianNoised(KEYS, 1, mean=2, std=0.5, sample_std=False)])
    (batch,) = epoch(pipeline, batch_size=6, options={"device": "cpu"})
    noise = batch["image"].as_tensor().flatten(1)
    assert torch.equal(noise, batch["label"].as_tensor().flatten(1)), "MONAI adds the same noise under each key"
    torch.testing.assert_close(
        (noise.mean(1), noise.std(1)), (torch.full([6], 2.0), torch.full([6], 0.5)), rtol=0, atol=0.02
    )
    assert (torch.corrcoef(noise) - torch.eye(6)).abs().max() < 0.05


class HelperIsTheImage(Case):
    def __call__(self, index):
        record = super().__call__(index)
        return record | {"helper": record["image"]}


@pytest.mark.parametrize("case", [Case((40, 44, 42)), HelperIsTheImage((40, 44, 42))])
@pytest.mark.parametrize("count", [1, 2])
def test_a_write_into_a_volume_that_is_not_cropped_shows_nowhere_else(case, count, cache):
    def pipeline():
        crop = T.RandCropByLabelClassesd(KEYS, "helper", 28, num_samples=count, warn=False)
        return T.Compose([case, crop, T.Lambdad("helper", lambda each: each.add_(1)), T.RandFlipd(KEYS, 0.5)])

    ours, stock = (pipeline().set_random_state(0) for _ in range(2))
    for _ in range(2):
        assert_same(our_batch(ours, cache), list_data_collate([stock(each) for each in RECORDS]))
    started = (transform := CachedTransform(ours, cache)).start(1)
    cache.clear()
    assert_same(transform.finish(started), stock(1))


def test_a_volume_in_a_buffer_that_is_used_again_is_copied_before_the_next_record(cache):
    buffer = torch.empty(2, 40, 44, 42)

    def pipeline():
        into_buffer = T.RandLambdad("image", lambda image: MetaTensor(buffer.copy_(image.as_tensor())))
        return T.Compose([Case((40, 44, 42)), into_buffer, T.RandFlipd(KEYS, 1)])

    assert_same(our_batch(pipeline(), cache), list_data_collate([pipeline()(each) for each in RECORDS]))


@pytest.mark.parametrize(
    ("device", "text"),
    [("meta", "CPU or a CUDA"), ("gpu", "got 'gpu'"), ("cuda:9", "needs that GPU"), (True, "Name the device")],
)
def test_a_device_that_cannot_be_used_is_an_error(device, text):
    with pytest.raises((ValueError, RuntimeError), match=text):
        epoch(usual((20, 21)), options={"device": device})


@pytest.mark.parametrize(
    "options", [{"kind": ThreadLoader}, {"multiprocessing_context": "spawn"}], ids=["threads", "spawn"]
)
def test_copies_of_the_transforms_leave_no_trace_that_another_takes_for_its_own(options):
    crop = T.RandSpatialCropSamplesd(KEYS, 12, 2)
    pipeline = T.Compose([Case((14, 15)), T.RandRotated(KEYS, 0.3, prob=1), crop])

    def restored(**more):
        samples = decollate_batch(epoch(pipeline, collate_fn=list_data_collate, **more)[0])
        return [T.Invertd("image", pipeline, "image")(each)["image"] for each in samples]

    assert_same(restored(num_workers=2, **options), restored(), tolerance=TOLERANCE)


@pytest.mark.parametrize("fill", [{"value": -1024}, {"constant_values": -1}, {"value": 1}])
def test_a_fill_that_a_labels_dtype_may_not_hold(fill):
    pipeline = T.Compose([Case((9, 8), torch.uint8), T.RandFlipd(KEYS, 1), T.SpatialPadd(KEYS, 12, **fill)])
    assert_same(our_batch(pipeline), list_data_collate([pipeline(each) for each in RECORDS]))
