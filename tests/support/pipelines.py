"""Pipelines of MONAI's random transforms, drawn from a seed with all their options, in both forms."""

import copy
import inspect
import random

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor

KEYS = ("image", "label")
SHAPES = [(20, 21), (20, 20), (11, 12, 10), (12, 12, 12)]
LARGE_SHAPES = [(370, 380), (52, 54, 56)]  # Samples of this size run alone, and take ways of their own.
EXACT = ("crop", "samples", "pos/neg", "classes", "pad", "flip", "axis flip", "turn", "cast", "ensure", "to tensor")
EXACT += ("lazy flip", "write", "write helper", "subclass")


class Case(T.Transform):
    """A record of white noise, in which any error of a coordinate shows."""

    def __init__(self, shape, dtype=torch.float32, is_dict=True, twins=False, meta=None, affine_size=4):
        self.shape, self.dtype, self.is_dict, self.twins = shape, dtype, is_dict, twins
        self.meta, self.affine_size = meta, affine_size

    def __call__(self, index):
        generator = torch.Generator().manual_seed(index)
        image = (torch.rand(2, *self.shape, generator=generator) - 0.3).clamp(min=0)
        label = (torch.rand(1, *self.shape, generator=generator) * 3).floor().to(self.dtype)
        affine = torch.eye(self.affine_size, dtype=torch.float64)
        affine[:-1] += torch.rand(affine[:-1].shape, generator=generator)
        volumes = {"image": image, "label": label, "helper": label.float().expand(3, *self.shape) / 2}
        record = {key: MetaTensor(each.clone(), affine, copy.deepcopy(self.meta)) for key, each in volumes.items()}
        record |= {"class": index} | ({"label": record["image"]} if self.twins else {})
        return record if self.is_dict else record["image"]


class OwnFlip(T.RandFlip):
    def __call__(self, img, randomize=True, lazy=None):
        return super().__call__(img, randomize, lazy) * 2


class OwnFlipd(T.RandFlipd):
    def __call__(self, data, lazy=None):
        return super().__call__(data, lazy) | {"seen": 1}


def add_one_in_place(volume):
    volume.numpy()[...] += 1
    return volume


def _steps(pick, shape):
    """For each name, the two forms of a transform and its options."""
    ndim, least = len(shape), min(shape)
    size = [pick(least - 3, least - 2) for _ in shape]
    linear = "bilinear" if ndim == 2 else "trilinear"
    grid = {"mode": pick("bilinear", "nearest"), "padding_mode": pick("zeros", "border", "reflection")}
    mode = pick("area", "nearest", "nearest-exact", linear, linear, *["bicubic"] * (ndim == 2))
    resizing = {"mode": mode, "align_corners": pick(None, True, False) if mode in (linear, "bicubic") else None}
    by_channel, count = {"channel_wise": pick(True, False)}, {"num_samples": pick(1, 2)}
    label = {"label": Case(shape)(0)["label"].as_tensor() > 0, "label_key": pick("label", "helper"), "warn": False}
    given = pick({}, {}, {"subtrahend": 0.25, "divisor": 2.0, "channel_wise": False})
    steps = {
        "crop": ("RandSpatialCrop", {"roi_size": size, "random_center": pick(True, True, False)}),
        "samples": ("RandSpatialCropSamples", {"roi_size": size, **count}),
        "pos/neg": (
            "RandCropByPosNegLabel",
            {"spatial_size": size, "image_key": pick(None, "image"), **label, **count},
        ),
        "classes": ("RandCropByLabelClasses", {"spatial_size": size, "num_classes": 3, **label, **count}),
        "pad": (
            "SpatialPad",
            {
                "spatial_size": least + 3,
                "method": pick("symmetric", "end"),
                "mode": pick("constant", "edge", "reflect", "wrap", "mean"),
            },
        ),
        "flip": ("RandFlip", {"spatial_axis": pick(0, -1, None, [0, 1])}),
        "lazy flip": ("RandFlip", {"spatial_axis": 1, "lazy": True}),
        "axis flip": ("RandAxisFlip", {}),
        "turn": ("RandRotate90", {"max_k": pick(3, 4), "spatial_axes": pick((0, 1), (-1, 0), (0, -1))}),
        "rotate": (
            "RandRotate",
            {
                "range_x": 0.6,
                "range_y": pick(0, 0.4),
                "range_z": 0.3,
                "keep_size": pick(True, True, True, False),
                "align_corners": pick(False, True),
                "dtype": pick(np.float32, np.float32, np.float64),
                **grid,
            },
        ),
        "zoom": (
            "RandZoom",
            {
                **pick({"min_zoom": 0.6, "max_zoom": 1.4}, {"min_zoom": (0.7, 0.8), "max_zoom": (1.3, 1.2)}),
                "keep_size": pick(True, True, True, False),
                "padding_mode": pick("edge", "constant", "reflect"),
                **resizing,
            },
        ),
        "affine": (
            "RandAffine",
            {
                "rotate_range": pick(0.5, (0.3, 0.3, 0.3)),
                "shear_range": pick(None, 0.2),
                "scale_range": pick(None, (0.2, 0.3)),
                "translate_range": pick(None, (3, 40)),
                "spatial_size": pick(None, None, [each - 2 for each in shape]),
                **grid,
            },
        ),
        "resize": (
            "Resize",
            {
                **pick({"spatial_size": [least + 5, *size[1:]]}, {"spatial_size": least - 4, "size_mode": "longest"}),
                **resizing,
            },
        ),
        "scale": (
            "RandScaleIntensity",
            {"factors": 0.3, "dtype": pick(np.float32, np.float32, np.float64), **by_channel},
        ),
        "shift": ("RandShiftIntensity", {"offsets": 0.3, **by_channel}),
        "noise": ("RandGaussianNoise", {"mean": 0.1, "sample_std": pick(True, False)}),
        "smooth": ("RandGaussianSmooth", {"approx": pick("erf", "sampled")}),
        "contrast": (
            "RandAdjustContrast",
            {"gamma": (1, 2), "invert_image": pick(True, False), "retain_stats": pick(True, False)},
        ),
        "range": (
            "ScaleIntensityRange",
            {"a_min": 0.1, "a_max": 0.6, **pick({}, {"b_min": -1, "b_max": 1, "clip": True})},
        ),
        "normalise": ("NormalizeIntensity", {"nonzero": pick(True, False), **by_channel, **given}),
        "cast": ("CastToType", {"dtype": pick(np.float32, torch.float64)}),
        "ensure": ("EnsureType", {"dtype": pick(None, torch.float32), "track_meta": pick(None, False)}),
        "to tensor": ("ToTensor", {}),
        "write": ("Lambda", {"func": add_one_in_place}),
        "write helper": ("Lambda", {"func": add_one_in_place, "keys": "helper"}),
    }
    forms = {name: (getattr(T, kind), getattr(T, f"{kind}d"), options) for name, (kind, options) in steps.items()}
    return forms | {"subclass": (OwnFlip, OwnFlipd, {})}


def drawn(seed, shapes=SHAPES):
    """The pipeline for this seed, and the names of its steps. Each call builds it anew."""
    draw = random.Random(seed)

    def pick(*choices):
        return draw.choice(choices)

    shape, is_dict = pick(*shapes), pick(True, True, False)
    dtype, meta = pick(torch.float32, torch.float32, torch.uint8, torch.int64), pick(None, {"pixdim": np.ones(8)})
    transforms = [Case(shape, dtype, is_dict, draw.random() < 0.05, meta, pick(len(shape) + 1, 4))]
    choices = list(_steps(pick, shape))
    later = [name for name in choices if name not in ("samples", "pos/neg", "classes")]
    names = [pick(*choices[:4], pick(*choices), "flip"), *draw.choices(later, k=draw.randint(1, 4))]
    for name in names:
        array, dictionary, options = _steps(pick, shape)[name]
        kind = dictionary if is_dict else array
        is_spatial = name in EXACT or name in ("rotate", "zoom", "affine", "resize")
        offered = {"keys": KEYS if is_spatial or draw.random() < 0.1 else "image", "prob": 0.7, **options}
        if name == "ensure" and "keys" not in options:
            offered["keys"] = (*KEYS, "class")
        transforms.append(kind(**{key: offered[key] for key in inspect.signature(kind).parameters if key in offered}))
    if draw.random() < 0.2:
        transforms[-2:] = [T.Compose(transforms[-2:])]
    return T.Compose(transforms, lazy=pick(False, False, None)).set_random_state(seed), names


def usual(shape, chance=0.7):
    """Most of what the plan knows, with the options that tutorials have."""
    size, linear = [each - 4 for each in shape], "bilinear" if len(shape) == 2 else "trilinear"
    return T.Compose(
        [
            Case(shape),
            T.DeleteItemsd("helper"),
            T.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=2),
            T.RandAffined(KEYS, prob=chance, rotate_range=0.3, scale_range=0.1, mode=("bilinear", "nearest")),
            T.RandRotated(KEYS, 0.3, prob=chance, mode=("bilinear", "nearest")),
            T.RandZoomd(KEYS, chance, mode=(linear, "nearest")),
            T.RandFlipd(KEYS, chance, 0),
            T.RandGaussianSmoothd("image", prob=chance),
            T.RandAdjustContrastd("image", chance, (1, 2), retain_stats=True),
            T.NormalizeIntensityd("image", channel_wise=True),
            T.RandShiftIntensityd("image", 0.1, prob=chance),
            T.RandGaussianNoised("image", chance),
            T.EnsureTyped(KEYS),
        ]
    )
