"""The records' voxels, and the stock MONAI transforms that crop and augment them. Nothing here knows epochwise."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor

KEYS = ("image", "label")
VALIDATION_IDS = (100, 101, 102)

_LARGE = 256 * 1024  # bytes
_SIDE = 32
_MARGIN = (4, 4, 8)  # by which a volume is larger than its crop
_SPACING = 1009  # between the places at which two records begin in the strip
# A measured mean would differ from MONAI's by rounding, and the trials compare bits.
_NORMALIZATION = {"subtrahend": 3.0, "divisor": 32.0, "nonzero": True}
_FACTOR, _OFFSET = 0.5, 3.0
_HELPER_SHAPE = (1, 41, 40, 40)  # This is just over 256 KB.


class Sample(NamedTuple):
    id: int
    corner: tuple[int, ...]  # where the sample's first voxel is within the record's volume
    axes: tuple[int, ...] = (1, 2, 3)  # the volume's axis along each of the sample's, negative if it runs backwards


def crop_shape(plan):
    """Just large enough that the image and the label of each rank's full batch both have 256 KB."""
    samples = plan.batch // max(layout.ranks for layout in plan.layouts) * plan.crops
    voxel_bytes = min(getattr(torch, plan.label_type).itemsize, torch.float32.itemsize)
    return _SIDE, _SIDE, math.ceil(_LARGE / (samples * voxel_bytes * _SIDE**2))


def volume_shape(plan):
    return tuple(size + margin for size, margin in zip(crop_shape(plan), _MARGIN))


@functools.lru_cache(maxsize=8)
def _strip(voxels):
    """Random whole numbers, from which each record takes a stretch of its own."""
    generator = np.random.default_rng(0)
    length = voxels + max(VALIDATION_IDS) * _SPACING
    image = generator.integers(-20, 100, length, np.int8)
    label = generator.integers(-3, 3, length, np.int8).clip(0)  # two thirds of it are background
    return torch.from_numpy(image), torch.from_numpy(label)


def _stretches(number, shape):
    voxels, start = math.prod(shape), number * _SPACING
    return [each[start : start + voxels].view(1, *shape) for each in _strip(voxels)]


def _typed(image, label, label_type):
    return image.to(torch.float32), label.to(getattr(torch, label_type))


def voxels_of(sample, plan):
    """The image and the label that this sample must have."""
    image, label = _typed(
        *(_cut(each, sample, plan) for each in _stretches(sample.id, volume_shape(plan))), plan.label_type
    )
    if plan.augments and sample.id not in VALIDATION_IDS:
        image = image * (1 + _FACTOR) + _OFFSET
        if plan.normalises:
            image = T.NormalizeIntensity(**_NORMALIZATION)(image).as_subclass(torch.Tensor)
    return image, label


def _cut(volume, sample, plan):
    volume = volume.permute(0, *map(abs, sample.axes))
    for place, (axis, size) in enumerate(zip(sample.axes, crop_shape(plan)), 1):
        first = sample.corner[abs(axis) - 1]
        volume = (
            volume.narrow(place, first, size) if axis > 0 else volume.narrow(place, first - size + 1, size).flip(place)
        )
    return volume.contiguous()


def samples_of(batch):
    """What a batch says that it holds. Crops, flips and turns are in the affine, which travels on its own."""
    affines = batch["image"].affine.reshape(-1, 4, 4).round().long()
    corners = affines[:, :3, 3].tolist()
    axes = (torch.tensor([1, 2, 3]) @ affines[:, :3, :3]).tolist()
    return [
        Sample(number, *map(tuple, place)) for number, *place in zip(batch["id"].tolist(), corners, axes, strict=True)
    ]


def wrong_voxels(batch, plan):
    """A line for each tensor of a sample that is not what its id and its affine say."""
    lines = []
    for row, sample in enumerate(samples_of(batch)):
        for key, expected in zip(KEYS, voxels_of(sample, plan)):
            found = batch[key].as_subclass(torch.Tensor)[row]
            if found.dtype != expected.dtype or not torch.equal(found, expected):
                lines.append(f"the {key} of record {sample.id}")
        if batch["image"].meta["number"].reshape(-1)[row] != sample.id:
            lines.append(f"the header of record {sample.id}")
        if "helper" in batch and batch["helper"][row] != sample.id + 1:
            lines.append(f"the helper of record {sample.id}")
    return lines


class Scan(T.Transform):
    def __init__(self, plan):
        self.shape = volume_shape(plan)
        self.label_type = plan.label_type
        self.bad = plan.bad

    def __call__(self, record):
        if record["id"] in self.bad:
            raise ValueError(f"scan {record['id']} is unreadable")
        image, label = _typed(*_stretches(record["id"], self.shape), self.label_type)
        image = MetaTensor(image, meta={"number": np.array(record["id"], np.int32)})  # as in a file's header
        return {"id": record["id"], "image": image, "label": label}


def training_transform(plan):
    shape = crop_shape(plan)
    guided = {"num_samples": plan.crops, "image_key": "image" if plan.image_key else None}
    if plan.crop == "pos_neg":
        crop = T.RandCropByPosNegLabeld(KEYS, "label", shape, **guided)
    elif plan.crop == "classes":
        classes = 2 if plan.label_type == "bool" else 3
        crop = T.RandCropByLabelClassesd(KEYS, "label", shape, num_classes=classes, **guided)
    elif plan.crops > 1:
        crop = T.RandSpatialCropSamplesd(KEYS, shape, plan.crops)
    else:
        crop = T.RandSpatialCropd(KEYS, shape)
    before, after = ([T.Lambda(_with_helper)], [T.Lambdad("helper", _counted_up)]) if plan.helper else ([], [])
    return T.Compose([Scan(plan), *before, crop, *after, *_augmentations(plan)])


def _with_helper(record):
    return record | {"helper": torch.full(_HELPER_SHAPE, float(record["id"]))}


def _counted_up(helper):
    """One more than the record's id, unless another sample has written into the same memory."""
    return helper.add_(1).max().item()


def _augmentations(plan):
    if not plan.augments:
        return []
    return [
        *(T.RandFlipd(KEYS, 0.5, axis) for axis in range(3)),
        T.RandRotate90d(KEYS, 0.5),
        T.RandRotated("image", prob=0.3, mode="nearest"),  # Its angle is zero, so each voxel stays known.
        T.RandScaleIntensityd("image", (_FACTOR, _FACTOR), prob=1),
        T.RandShiftIntensityd("image", (_OFFSET, _OFFSET), prob=1),
        *([T.NormalizeIntensityd("image", **_NORMALIZATION)] if plan.normalises else []),
    ]


def validation_transform(plan):
    return T.Compose([Scan(plan), T.SpatialCropd(KEYS, roi_start=(0, 0, 0), roi_end=crop_shape(plan))])
