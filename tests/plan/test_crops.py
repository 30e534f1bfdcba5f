"""Label-guided crops over the cache give what MONAI gives, for the same random state."""

import warnings

import monai
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import DataLoader, Dataset, MetaTensor, decollate_batch
from monai.transforms.croppad import array as croppers

from epochwise import PipelineHandler, SharedCache, SharedCacheDataset
from support.toys import batches_of
from support.volumes import assert_same, loading, write_volumes

KEYS = ("image", "label")


class Case(T.Transform):
    def __init__(self, shape=(30, 34, 33), kind="classes", dtype=torch.float32, meta=True):
        self.shape, self.kind, self.dtype, self.meta = shape, kind, dtype, meta

    def __call__(self, index):
        generator = torch.Generator().manual_seed(index)
        image = torch.rand(2, *self.shape, generator=generator) - 0.4
        label = (torch.rand(1, *self.shape, generator=generator) ** 9 * 3).floor()
        label = {
            "classes": label,
            "empty": label * 0,
            "full": label + 1,
            "one-hot": torch.cat([label == each for each in range(3)]),
            "soft": label / 2,
            "wide": label * 200 - 200,
            "negative zero": -label,
        }[self.kind].to(self.dtype)
        affine = torch.diag(torch.tensor([-2.0, 1.5, 0.7][: len(self.shape)] + [1.0]))
        pixdim = np.ones(8) if self.meta == "wrong pixdim" else np.r_[1, affine.diag().abs(), 0, 0]
        wrap = (lambda each: MetaTensor(each, affine, {"pixdim": pixdim.copy()})) if self.meta else (lambda each: each)
        return {"id": index, "image": wrap(image), "label": wrap(label), "notes": ["kept"]}


class OwnCrop(T.RandCropByPosNegLabeld):
    def randomize(self, label, *rest):
        super().randomize(label == 2, *rest)


def zero_in_place(label):
    label.numpy()[:, :20] = 0
    return label


@st.composite
def pipelines(draw):
    shape = draw(st.sampled_from([(30, 34, 33), (150, 131), (9, 7, 5)]))
    kinds = ["classes", "empty", "full", "one-hot", "soft", "wide", "negative zero"]
    dtypes = [torch.float32, torch.float32, torch.int64, torch.float16]
    case = Case(shape, *(draw(st.sampled_from(each)) for each in (kinds, dtypes, [True, True, "wrong pixdim", False])))
    size, lazy = [draw(st.sampled_from([8, 11, -1])) for _ in shape], draw(st.sampled_from([False, False, True]))
    options = {
        "num_samples": 3,
        "allow_smaller": draw(st.booleans()),
        "image_key": draw(st.sampled_from([None, "image"])),
    }
    options["image_threshold"], most = draw(st.sampled_from([0, 0.3])), draw(st.sampled_from([None, 1, 50]))
    keys = draw(st.sampled_from([KEYS, KEYS, ["image"]]))
    crop = draw(
        st.sampled_from(
            [
                lambda: T.RandCropByPosNegLabeld(keys, "label", size, 2, 1, **options),
                lambda: T.RandCropByLabelClassesd(keys, "label", size, None, 3, max_samples_per_class=most, **options),
                lambda: OwnCrop(keys, "label", size, **options),
                lambda: T.RandSpatialCropSamplesd(keys, size, 2),
            ]
        )
    )
    befores = [list, list, lambda: [T.RandShiftIntensityd("image", 0.2, prob=0.5)], lambda: [T.RandFlipd(KEYS, 0.5)]]
    before = draw(st.sampled_from([*befores, lambda: [T.RandLambdad("label", zero_in_place)]]))
    after = draw(
        st.sampled_from([list, lambda: [T.RandShiftIntensityd(draw_keys, 0.2, prob=0.5)], lambda: [T.RandFlipd(KEYS)]])
    )
    draw_keys = draw(st.sampled_from(["image", KEYS]))
    return lambda: T.Compose([case, *before(), crop(), *after()], lazy=lazy and bool(case.meta))


def result_of(read):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return read()
        except RuntimeError as error:
            while error.__cause__ is not None:
                error = error.__cause__
            return repr(error)


@settings(max_examples=80)
@given(pipelines(), st.integers(0, 99))
def test_values_dtypes_keys_affines_and_traces_are_monais(make, seed):
    with SharedCache() as cache:
        ours, stock = SharedCacheDataset([1], make(), cache), Dataset([1], make())
        for turn in range(2):
            ours.transform.set_random_state(seed + turn), stock.transform.set_random_state(seed + turn)
            assert_same(result_of(lambda: ours[0]), result_of(lambda: stock[0]))


def test_the_label_is_not_searched_again_is_stored_narrow_and_serves_validation_too(cache, monkeypatch):
    crop = T.RandCropByPosNegLabeld(KEYS, "label", [8] * 3, num_samples=2, image_key="image")
    training = SharedCacheDataset([1], [Case(), crop], cache)
    monkeypatch.delattr(croppers, "map_binary_to_indices")
    assert [sample["label"].dtype for sample in training[0] + training[0]] == [torch.float32] * 4
    assert cache.stats()["bytes"] < 30 * 34 * 33 * (2 * 4 + 1) + 4096
    assert_same(SharedCacheDataset([1], Case(), cache)[0], Case()(1))
    assert cache.stats()["misses"] == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_equal_monais_and_can_be_inverted(tmp_path, workers):
    def steps():
        labels = [T.CopyItemsd("image", names="label"), T.AsDiscreted("label", threshold=0.5)]
        crop = T.RandCropByPosNegLabeld(KEYS, "label", [34, 28, 26], num_samples=6)
        return T.Compose([*loading(), *labels, crop, T.RandShiftIntensityd("image", 0.1, prob=0.5)])

    def own_collate(items):
        return DataLoader([]).collate_fn(items)

    data, pipeline = write_volumes(tmp_path, 5, (30, 32, 44)), steps()
    ours = DataLoader(Dataset(data, pipeline), batch_size=2, num_workers=workers)
    found = batches_of(ours, PipelineHandler(seed=1, cache=True), epochs=2)
    stock = DataLoader(Dataset(data, steps()), batch_size=2, collate_fn=own_collate)
    for batch, expected in zip(found, batches_of(stock, PipelineHandler(seed=1), epochs=2), strict=True):
        assert_same(batch, expected)
    if monai.__version__.startswith("1.5."):  # which cannot invert this crop at all
        return
    sample = decollate_batch(found[-1])[0]
    restored = T.Invertd("pred", pipeline, orig_keys="image")(sample | {"pred": sample["image"].clone()})
    assert restored["pred"].shape == (1, 30, 32, 44)
