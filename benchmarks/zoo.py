"""The shapes of pipeline that MONAI's model zoo uses, over full-size volumes made from the ICBM152 template."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import transforms as T

from common import KEYS, loading, template

VOLUMES, SLICES = 4, 512
CUBE, LARGE, SLICE = (96, 96, 96), (224, 224, 144), (64, 64)


@dataclass
class Shape:
    name: str
    data: str  # a key of what `write_data` returns
    steps: Callable[[bool], list]  # with True, as an expert would tune it by hand
    size: tuple[int, ...] = CUBE  # of a sample
    samples: int = 1  # from each record
    batch: int = 2  # records
    epoch: int = 16  # records. An epoch comes to each volume several times.
    turns: int = 5  # of each contender
    turn_seconds: float = 0.6  # A contender runs whole epochs until this time is up.
    is_in_mean: bool = True  # whether it is one of the six 3D shapes of the model zoo


def write_data(folder):
    """The datalists. In each label, 0 is background, 1 grey matter and 2 white matter."""
    affine = nibabel.load(template("t1")).affine
    t1, grey, white = (nibabel.load(template(kind)).get_fdata(dtype=np.float32) for kind in ("t1", "gm", "wm"))
    grey, white = grey / grey.max(), white / white.max()
    tissue = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)

    def save(name, voxels):
        nibabel.save(nibabel.Nifti1Image(voxels, affine), Path(folder, f"{name}.nii"))
        return f"{folder}/{name}.nii"

    def datalist(name, image, label):
        files = {"image": save(f"{name}_image", image), "label": save(f"{name}_label", label)}
        return [files | {"id": number} for number in range(VOLUMES)]

    to_brats_size = T.ResizeWithPadOrCrop((240, 240, 155))
    *channels, label = to_brats_size(np.stack([t1, grey, white, t1 * grey, tissue])).numpy()
    slices = []
    for number in range(SLICES):
        left, top, depth = 40 + number // 128 * 16, 80, 30 + number % 128
        np.save(f"{folder}/{number}.npy", t1[left : left + SLICE[0], top : top + SLICE[1], depth])
        slices.append({"image": f"{folder}/{number}.npy", "label": number % 6})
    return {
        "one channel": datalist("one", t1, tissue),
        "four channels": datalist("four", np.stack(channels, -1), label.astype(np.uint8)),
        "slices": slices,
    }


def flips(chance):
    return [T.RandFlipd(KEYS, chance, axis) for axis in range(3)]


def pos_neg(tuned):
    stored = [T.FgBgToIndicesd("label", image_key="image")] if tuned else []
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"} if tuned else {}
    return [*loading(), *stored, T.RandCropByPosNegLabeld(KEYS, "label", CUBE, 1, 1, 4, image_key="image", **indices)]


def augmented_pos_neg(tuned):
    return [*pos_neg(tuned), *flips(0.1), T.RandRotate90d(KEYS, 0.1), T.RandShiftIntensityd("image", 0.1, prob=0.5)]


def random_crop(tuned):
    return [*loading(), T.RandSpatialCropd(KEYS, CUBE)]


def normalized_crop(tuned):
    return [*random_crop(tuned), *flips(0.5), T.RandRotate90d(KEYS, 0.5), T.NormalizeIntensityd("image", nonzero=True)]


def large_crop(tuned):
    return [
        T.LoadImaged(KEYS, ensure_channel_first=True),
        T.ConvertToMultiChannelBasedOnBratsClassesd("label"),
        T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        T.RandSpatialCropd(KEYS, LARGE),
        *flips(0.5),
        T.RandScaleIntensityd("image", 0.1, prob=1),
        T.RandShiftIntensityd("image", 0.1, prob=1),
    ]


def class_masks(label):
    return torch.cat([label == each for each in range(3)]).float()


def helper_crop(tuned):
    helper = [T.CopyItemsd("label", names="helper"), T.Lambdad("helper", class_masks)]
    if tuned:
        crop = T.RandCropByLabelClassesd(KEYS, "label", CUBE, num_classes=3, indices_key="helper_cls_indices")
        cropping = [T.ClassesToIndicesd("helper"), T.DeleteItemsd("helper"), crop]
    else:
        cropping = [T.RandCropByLabelClassesd(KEYS, "helper", CUBE, num_classes=3), T.Lambdad("helper", lambda _: 0)]
    sigma = (0.5, 1.15)
    return [
        *loading(),
        *helper,
        *cropping,
        T.RandRotated(KEYS, 0.3, 0.3, 0.3, prob=0.2, mode=("bilinear", "nearest")),
        T.RandZoomd(KEYS, 0.16, 0.8, 1.2, mode=("trilinear", "nearest")),
        T.RandGaussianSmoothd("image", sigma, sigma, sigma, prob=0.15),
        T.RandGaussianNoised("image", 0.15, std=0.01),
        *flips(0.5),
    ]


def affine_crop(tuned):
    modes = ("bilinear", "nearest")
    return [*random_crop(tuned), T.RandAffined(KEYS, CUBE, 1, (0.3,) * 3, scale_range=(0.1,) * 3, mode=modes)]


def rotated_crop(tuned):
    rotation = T.RandRotated(KEYS, 0.3, 0.3, 0.3, prob=1, mode=("bilinear", "nearest"))
    return [*random_crop(tuned), rotation, T.RandZoomd(KEYS, 1, 0.8, 1.2, mode=("trilinear", "nearest"))]


def small_images(tuned):
    return [
        T.LoadImaged("image", ensure_channel_first=True),
        T.ScaleIntensityd("image"),
        T.RandRotated("image", math.pi / 12, prob=0.5),
        T.RandFlipd("image", 0.5, 0),
        T.RandZoomd("image", 0.5, 0.9, 1.1),
    ]


SHAPES = [
    Shape("Four pos/neg crops", "one channel", pos_neg, samples=4),
    Shape("Four pos/neg crops, augmented", "one channel", augmented_pos_neg, samples=4),
    # Sixteen of its records take 50 ms, of which the start of the engine's run would be a tenth.
    Shape("One random crop", "one channel", random_crop, epoch=32),
    Shape("One random crop, normalised", "one channel", normalized_crop),
    Shape("Large crop of 7 channels", "four channels", large_crop, LARGE, batch=1, epoch=4),
    # Its rare transforms take most of the time, so it needs more records for a steady mean.
    Shape("Crop by a helper volume", "one channel", helper_crop, epoch=8, turn_seconds=2),
    Shape("Affine in every sample", "one channel", affine_crop, epoch=8, is_in_mean=False),
    Shape("Rotation and zoom in every sample", "one channel", rotated_crop, epoch=8, is_in_mean=False),
    Shape("2D images", "slices", small_images, SLICE, batch=256, epoch=2048, turns=3, is_in_mean=False),
]
