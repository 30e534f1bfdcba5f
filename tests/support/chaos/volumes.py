"""The records' voxels, and the stock MONAI transforms that crop them. Nothing here knows epochwise."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from monai import transforms as T

KEYS = ("image", "label")
VALIDATION_IDS = (100, 101, 102)

_LARGE = 256 * 1024  # bytes
_SIDE = 32
_MARGIN = (4, 4, 8)  # by which a volume is larger than its crop
_SPACING = 1009  # between the places at which two records begin in the strip


class Sample(NamedTuple):
    id: int
    corner: tuple[int, ...]  # of the crop, within the record's volume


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
    box = [slice(start, start + size) for start, size in zip(sample.corner, crop_shape(plan))]
    image, label = (each[(slice(None), *box)] for each in _stretches(sample.id, volume_shape(plan)))
    return _typed(image, label, plan.label_type)


def samples_of(batch):
    """What a batch says that it holds. A crop notes its corner in the affine, which travels apart from the voxels."""
    affines = batch["image"].affine.reshape(-1, 4, 4)
    corners = affines[:, :3, 3].long().tolist()
    return [Sample(number, tuple(corner)) for number, corner in zip(batch["id"].tolist(), corners, strict=True)]


def wrong_voxels(batch, plan):
    """A line for each tensor of a sample that is not what its id and its corner say."""
    lines = []
    for row, sample in enumerate(samples_of(batch)):
        for key, expected in zip(KEYS, voxels_of(sample, plan)):
            found = batch[key].as_subclass(torch.Tensor)[row]
            if found.dtype != expected.dtype or not torch.equal(found, expected):
                lines.append(f"the {key} of record {sample.id}")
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
    return T.Compose([Scan(plan), crop])


def validation_transform(plan):
    return T.Compose([Scan(plan), T.SpatialCropd(KEYS, roi_start=(0, 0, 0), roi_end=crop_shape(plan))])
