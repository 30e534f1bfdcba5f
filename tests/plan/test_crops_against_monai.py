"""The shortcuts for crops give stock MONAI's samples for every kind of label, with each shortcut on or off."""

import warnings

import pytest
import torch
from monai import transforms as T
from monai.data import Dataset, MetaTensor

from epochwise import SharedCache, SharedCacheDataset
from epochwise.cache.store import pages
from epochwise.plan import label_index, volume
from epochwise.utils.shortcuts import VARIABLE
from support.volumes import assert_same

KEYS = ("image", "label")
SHAPE = (130, 131)  # This is two blocks of the index, and large enough to be stored narrow.
FLOATS = [torch.float16, torch.float32, torch.float64]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS]


def record_of(layout, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(2, *SHAPE, generator=generator) - 0.5
    image[0, ::7] = torch.nan
    classes = (torch.rand(1, *SHAPE, generator=generator) * 4).floor() % 3
    label = {
        "classes": classes,
        "full": classes + 1,
        "empty": classes * 0,
        "one-hot": torch.cat([classes == each for each in range(3)]),
        "two channels": torch.cat([classes, classes * 2]),
        "negative": classes - 1,
        "nan": classes.masked_fill(classes == 2, torch.nan),
    }[layout]
    label = label.to(dtype) if dtype in FLOATS else label.nan_to_num(2).long().to(dtype)
    return {"image": MetaTensor(image), "label": MetaTensor(label)}


def pos_neg(**options):
    return T.RandCropByPosNegLabeld(KEYS, "label", 5, num_samples=6, **options)


def by_class(**options):
    return T.RandCropByLabelClassesd(KEYS, "label", 5, num_classes=3, num_samples=6, **options)


def samples_of(kind, record, steps, *cache):
    pipeline = T.Compose([T.Identityd(KEYS), *steps]).set_random_state(1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return kind([{key: each.clone() for key, each in record.items()}], pipeline, *cache)[0]
    except RuntimeError as error:
        return type(error.__cause__)


def assert_as_in_monai(record, make_steps, cache):
    assert_same(samples_of(SharedCacheDataset, record, make_steps(), cache), samples_of(Dataset, record, make_steps()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout(dtype, cache):
    choices = [{}, {"image_key": "image"}, {"image_key": "image", "image_threshold": -0.2}]
    for layout in ("classes", "full", "empty", "one-hot", "two channels", "negative", "nan"):
        for crop in (pos_neg, by_class):
            for options in choices:
                assert_as_in_monai(record_of(layout, dtype), lambda: [crop(**options)], cache)  # noqa: B023
    assert cache.stats()["hits"] >= 35


def test_a_record_that_does_not_fit():
    with SharedCache(max_bytes=0) as cache:
        assert_as_in_monai(record_of("classes", torch.uint8), lambda: [pos_neg()], cache)
        assert cache.stats()["entries"] == 0


def blank(record):
    record["label"].numpy()[:, :100] = 0
    return record


def blank_while_selecting(label):
    label.numpy()[:, :100] = 0
    return label >= 0


@pytest.mark.parametrize(
    "between",
    [
        lambda: T.FillHolesd("label"),
        lambda: T.RandCoarseDropoutd("image", 9, 60, fill_value=-1, prob=1),
        lambda: T.RandCoarseShuffled("label", 9, 60, prob=1),
        lambda: T.Lambda(blank),
        lambda: T.MaskIntensityd("image", mask_key="label", select_fn=blank_while_selecting),
    ],
)
@pytest.mark.parametrize("options", [{}, {"image_key": "image"}])
def test_a_volume_that_is_written_through_numpy_on_its_way_to_the_crop(between, options, cache):
    record = record_of("classes")
    record["image"] = record["image"].nan_to_num()
    for seed in range(2):  # The second time, the index of the first would be used.

        def steps(seed=seed):
            return [*[T.RandFlipd(KEYS, prob=0)] * (seed + 1), between(), pos_neg(**options)]

        assert_as_in_monai(record, steps, cache)


@pytest.mark.parametrize("name", ["", "all", "label_index", "plan", "narrow_labels", "huge_pages"])
def test_each_shortcut_can_be_turned_off(name, cache, monkeypatch):
    used = set()

    def note(owner, method, shortcut):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args, **more: used.add(shortcut) or original(*args, **more))

    note(label_index.LabelIndex, "count", "label_index")
    note(volume.Volume, "crop", "plan")
    note(pages, "_libc", "huge_pages")
    monkeypatch.setenv(VARIABLE, name)
    record = {"image": MetaTensor(torch.rand(1, 200, 200)), "label": MetaTensor(torch.eye(200)[None])}
    assert_as_in_monai(record, lambda: [T.RepeatChanneld(KEYS, 16), pos_neg()], cache)
    if cache.stats()["bytes"] < 800 * 800 * 8:
        used.add("narrow_labels")
    everything = {"label_index", "plan", "narrow_labels", "huge_pages"}
    assert everything - used == {"": set(), "all": everything, "plan": everything - {"huge_pages"}}.get(name, {name})
