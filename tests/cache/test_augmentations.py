"""The shortcuts for augmentations give stock MONAI's voxels, metadata and layout in memory, and leave its draws."""

import copy
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import Dataset, MetaTensor, list_data_collate

from epochwise import SharedCache, SharedCacheDataset
from epochwise.cache.crops import deferral, first_crop, flips, idle, masks, rotation, views
from epochwise.cache.transform import CachedTransform
from epochwise.loading.buffers import Buffers
from epochwise.loading.stacking import collate_into
from epochwise.sources.load import Load
from epochwise.utils.shortcuts import VARIABLE
from support.volumes import assert_same

KEYS = ("image", "label")
# The shape of a volume, and that of its crop.
SIZES = {(40, 44, 42): (28, 28, 28), (41, 40, 42): (24, 30, 26), (270, 280): (150, 150), (20, 21): (9, 8)}


class Case(T.Transform):
    def __init__(self, shape=(40, 44, 42), dtype=torch.float32, twins=False, meta=None, affine_size=4):
        self.shape, self.dtype, self.twins, self.meta, self.affine_size = shape, dtype, twins, meta, affine_size

    def __call__(self, index):
        generator = torch.Generator().manual_seed(index)
        image = (torch.rand(2, *self.shape, generator=generator) - 0.3).clamp(min=0)
        label = (torch.rand(1, *self.shape, generator=generator) * 3).floor().to(self.dtype)
        affine = torch.eye(self.affine_size, dtype=torch.float64)
        affine[:-1] += torch.rand(affine[:-1].shape, generator=generator)
        volumes = {"image": image, "label": label, "helper": label.float().expand(3, *self.shape) / 2}
        record = {key: MetaTensor(each.clone(), affine, copy.deepcopy(self.meta)) for key, each in volumes.items()}
        return record | {"label": record["image"]} if self.twins else record


def add_one_in_place(volume):
    volume.numpy()[...] += 1
    return volume


CROPS = {
    "none": lambda size: T.RandFlipd("helper", 0),
    "plain": lambda size: T.RandSpatialCropd(KEYS, size),
    "any size": lambda size: T.RandSpatialCropd(KEYS, size, random_size=True),
    "centred": lambda size: T.RandSpatialCropd(KEYS, size, random_center=False),
    "samples": lambda size: T.RandSpatialCropSamplesd(KEYS, size, 2),
    "one by helper": lambda size: T.RandCropByLabelClassesd(KEYS, "helper", size, warn=False),
    "pos/neg": lambda size: T.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=2),
    "by helper": lambda size: T.RandCropByLabelClassesd(KEYS, "helper", size, num_samples=2, warn=False),
}
STEPS = {
    "flip first": lambda keys: T.RandFlipd(keys, 0.6, 0),
    "flip last": lambda keys: T.RandFlipd(keys, 0.6, -1),
    "flip all": lambda keys: T.RandFlipd(keys, 0.6),
    "lazy flip": lambda keys: T.RandFlipd(keys, 0.6, 1, lazy=True),
    "turn": lambda keys: T.RandRotate90d(keys, 0.8),
    "turn last": lambda keys: T.RandRotate90d(keys, 0.8, spatial_axes=(-1, 0)),
    "turn fully": lambda keys: T.RandRotate90d(keys, 0.8, max_k=4),
    "scale": lambda keys: T.RandScaleIntensityd(keys, 0.3, 0.7),
    "scale channels": lambda keys: T.RandScaleIntensityd(keys, 0.3, 0.7, channel_wise=True),
    "scale to half": lambda keys: T.RandScaleIntensityd(keys, 0.3, 0.7, dtype=np.float16),
    "shift": lambda keys: T.RandShiftIntensityd(keys, 0.3, prob=0.7),
    "shift channels": lambda keys: T.RandShiftIntensityd(keys, 0.3, prob=0.7, channel_wise=True),
    "rotate": lambda keys: T.RandRotated(keys, 0.3, prob=0.3, mode="nearest"),
    "rotate often": lambda keys: T.RandRotated(keys, 0.3, 0.2, prob=0.9, align_corners=True),
    "rotate and grow": lambda keys: T.RandRotated(keys, 0.1, prob=0.9, keep_size=False, padding_mode="zeros"),
    "rotate in double": lambda keys: T.RandRotated(keys, 0.3, prob=0.9, dtype=np.float64),
    "zoom": lambda keys: T.RandZoomd(keys, 0.3, mode="nearest"),
    "noise": lambda keys: T.RandGaussianNoised(keys, 0.3),
    "smooth": lambda keys: T.RandGaussianSmoothd(keys, prob=0.2),
    "normalise": lambda keys: T.NormalizeIntensityd(keys, nonzero=True),
    "normalise channels": lambda keys: T.NormalizeIntensityd(keys, nonzero=True, channel_wise=True),
    "normalise all": lambda keys: T.NormalizeIntensityd(keys),
    "write": lambda keys: T.Lambdad(keys, add_one_in_place),
    "write helper": lambda keys: T.Lambdad("helper", add_one_in_place),
    "nested": lambda keys: T.Compose([T.RandFlipd(keys, 0.6, 1), T.RandShiftIntensityd("image", 0.3, prob=0.7)]),
}


@st.composite
def pipelines(draw):
    shape = draw(st.sampled_from(list(SIZES)))
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.uint8, torch.int64]))
    twins, meta = (
        draw(st.sampled_from([False, False, False, True])),
        draw(st.sampled_from([None, {"pixdim": np.ones(8)}])),
    )
    case = Case(shape, dtype, twins, meta, draw(st.sampled_from([len(shape) + 1, 4])))
    crop, lazy = draw(st.sampled_from(list(CROPS))), draw(st.sampled_from([False, False, None]))
    steps = draw(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([KEYS, KEYS, "image"])), min_size=2))
    return case, crop, steps[:6], lazy


def pipeline_of(case, crop, steps, lazy=False, seed=0):
    transforms = [case, CROPS[crop](SIZES[case.shape]), *(STEPS[name](keys) for name, keys in steps)]
    return T.Compose(transforms, lazy=lazy).set_random_state(seed)


def outcome(read):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return read()
        except RuntimeError as error:
            return type(error.__cause__)


def axes_in_memory(result):
    samples = result if isinstance(result, list) else [result] * isinstance(result, dict)
    return [np.argsort(sample[key].stride()[1:]).tolist() for sample in samples for key in KEYS]


def our_batch(pipeline, cache):
    load = Load([1, 2], pipeline, CachedTransform(pipeline, cache))
    return collate_into(Buffers(), list_data_collate, [load.for_stacking(0), load.for_stacking(1)])[0]


@settings(max_examples=50)
@given(pipelines(), st.integers(0, 99))
def test_samples_and_batches_are_monais(recipe, seed):
    ours, stock = (pipeline_of(*recipe, seed) for _ in range(2))
    with SharedCache() as cache:
        found, expected = outcome(lambda: SharedCacheDataset([1], ours, cache)[0]), outcome(lambda: stock(1))
        assert_same(found, expected)
        assert axes_in_memory(found) == axes_in_memory(expected)
        # The pipelines go on from where they are, so a draw that was left out shows here.
        assert_same(outcome(lambda: our_batch(ours, cache)), outcome(lambda: list_data_collate([stock(1), stock(2)])))


FUNCTIONS = {
    "deferred_voxels": (deferral, "deferred"),
    "flip_traces": (flips, "noted"),
    "idle_transforms": (idle, "skipped"),
    "numpy_masks": (masks, "_write"),
    "plain_rotations": (rotation, "without_subclass_hooks"),
    "remapping": (first_crop, "_copies"),
}
WRITING_TRACES = {"idle_transforms": idle, "flip_traces": flips, "plain_rotations": rotation}


@pytest.mark.parametrize("name", ["", "all", *FUNCTIONS])
def test_each_shortcut_is_taken_and_can_be_turned_off(name, cache, monkeypatch):
    used = set()

    def note(shortcut, owner, function):
        original = getattr(owner, function)
        monkeypatch.setattr(owner, function, lambda *args: used.add(shortcut) or original(*args))

    for shortcut, place in FUNCTIONS.items():
        note(shortcut, *place)
    for module in WRITING_TRACES.values():
        monkeypatch.setattr(module, "_matches", {})
    monkeypatch.setenv(VARIABLE, name)
    steps = [
        (each, KEYS) for each in ("write helper", "flip last", "rotate often", "turn", "zoom", "shift", "normalise")
    ]
    ours, stock = (pipeline_of(Case(), "by helper", steps) for _ in range(2))
    assert_same(our_batch(ours, cache), list_data_collate([stock(1), stock(2)]))
    unused = {"": set(), "all": FUNCTIONS.keys(), "deferred_voxels": {name, "flip_traces"}}
    assert FUNCTIONS.keys() - used == unused.get(name, {name})
    for shortcut, module in WRITING_TRACES.items():
        if shortcut in used:  # It has compared its first result with MONAI's.
            assert set(module._matches.values()) == {True}, f"MONAI's traces have changed, so {shortcut} is off"


@pytest.mark.parametrize("step", ["write", "normalise"])
def test_a_write_into_labels_that_overlap(step, cache):
    ours, stock = (pipeline_of(Case(), "pos/neg", [(step, KEYS)]) for _ in range(2))
    assert_same(SharedCacheDataset([1], ours, cache)[0], stock(1))


class HelperIsTheImage(Case):
    def __call__(self, index):
        record = super().__call__(index)
        return record | {"helper": record["image"]}


@pytest.mark.parametrize("case", [Case(), HelperIsTheImage()])
@pytest.mark.parametrize("crop", ["one by helper", "by helper"])
def test_a_write_into_a_volume_that_is_not_cropped_shows_nowhere_else(case, crop, cache):
    ours, stock = (pipeline_of(case, crop, [("write helper", KEYS), ("flip last", KEYS)]) for _ in range(2))
    for _ in range(2):
        assert_same(our_batch(ours, cache), list_data_collate([stock(1), stock(2)]))


def test_a_sample_can_be_inverted_by_the_users_own_transforms(cache):
    steps = [(each, KEYS) for each in ("flip first", "turn", "flip last", "flip all")]
    for seed in range(3):
        ours, stock = (pipeline_of(Case(), "plain", steps, seed=seed) for _ in range(2))
        assert_same(ours.inverse(SharedCacheDataset([1], ours, cache)[0]), stock.inverse(Dataset([1], stock)[0]))
    assert views._matches[T.RandSpatialCrop], "MONAI's traces have changed, so the views are not used"


def test_a_volume_in_a_buffer_that_is_used_again_is_not_deferred_until_the_batch(cache):
    buffer = torch.empty(2, 40, 44, 42)

    def pipeline():
        into_buffer = T.RandLambdad("image", lambda image: MetaTensor(buffer.copy_(image.as_tensor())))
        return T.Compose([Case(), into_buffer, T.RandFlipd(KEYS, 1)])

    assert_same(our_batch(pipeline(), cache), list_data_collate([pipeline()(1), pipeline()(2)]))


def test_a_helper_volume_whose_entry_is_gone_is_copied(cache):
    ours, stock = (pipeline_of(Case(), "by helper", [("write helper", KEYS)]) for _ in range(2))
    transform = CachedTransform(ours, cache)
    started = transform.start(1)
    cache.clear()
    assert_same(transform.finish(started), stock(1))
