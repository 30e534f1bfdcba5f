"""The transforms that the plan knows. Each has one entry, for both its array form and its dictionary form."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from monai import config
from monai import transforms as T

from epochwise.plan import casts, crops, intensity, spatial
from epochwise.plan.sample import Planning, Values
from epochwise.plan.spatial import fires
from epochwise.plan.volume import require

Plan = Callable[[Any, Values, Planning], list[Values] | None]  # It returns the samples if it makes several of one.


@dataclass(frozen=True)
class Entry:
    array: type
    dictionary: type
    plan: Plan
    example: Mapping[str, object] = field(default_factory=dict)  # the arguments with which it is compared with MONAI


@dataclass(frozen=True)
class _Usual:
    """Plans a transform that draws once, and then works on each key by itself."""

    apply: Callable[..., None]
    check: Callable[..., None] | None = None  # It takes the same arguments, and may raise `Unplannable`.
    inner: str | None = None  # the attribute of the dictionary form that holds the array form
    options: tuple[str, ...] = ()  # what the dictionary form may set for each key
    casts: bool = False  # whether it gives float32 even if it does not fire

    def __call__(self, transform: Any, values: Values, planning: Planning) -> None:
        volumes = planning.volumes(transform, values)
        has_keys, is_random, is_traced = _traits_of(transform.__class__)
        inner = getattr(transform, self.inner) if self.inner and has_keys else transform
        options = {number: [_option(transform, inner, name, number) for name in self.options] for number in volumes}
        for number, volume in volumes.items() if self.check else ():
            self.check(inner, volume, *options[number])  # type: ignore[misc]
        require(not any(getattr(transform, "factor_key", ())))
        require(type(inner) is not T.RandGaussianNoise or len({each.shape for each in volumes.values()}) == 1)
        first, runs = next(iter(volumes.values())), True
        drawn: tuple[object, ...] = ()
        if is_random and inner is not transform:
            transform.randomize(None)
            runs = fires(transform)
        if is_random and (runs or is_traced):  # The spatial ones draw their settings even if they do not fire.
            if planning.seeds_noise and type(inner) is T.RandGaussianNoise:
                drawn = (intensity.draw_seed_of_noise(inner, first),)
            else:
                inner.randomize(first)
        for number, volume in volumes.items():
            volume.track(planning.tracks)
            if runs:
                self.apply(inner, volume, *options[number], *drawn)
            elif self.casts:
                volume.cast(torch.float32)
            if is_random and is_traced and inner is not transform:
                volume.wrap_trace(transform, has_run=runs)


@functools.cache
def _traits_of(kind: type) -> list[bool]:
    return [issubclass(kind, each) for each in (T.MapTransform, T.Randomizable, T.TraceableTransform)]


def _option(transform: object, inner: object, name: str, number: int) -> object:
    given = None if inner is transform else getattr(transform, name)[number]
    return getattr(inner, name) if given is None else given


def _plan_affine(transform: Any, values: Values, planning: Planning) -> None:
    spatial.plan_affine(transform, planning.volumes(transform, values), tracks=planning.tracks)


_WARPING = ("mode", "padding_mode", "align_corners", "dtype")
_RESIZING = ("mode", "align_corners", "anti_aliasing", "dtype")
_LABEL = {"label": np.arange(6 * 7 * 8).reshape(1, 6, 7, 8) % 2, "label_key": "image", "spatial_size": 4}

ENTRIES = [
    Entry(T.RandSpatialCrop, T.RandSpatialCropd, crops.plan_crop, {"roi_size": 4}),
    Entry(T.RandSpatialCropSamples, T.RandSpatialCropSamplesd, crops.plan_samples, {"roi_size": 4, "num_samples": 2}),
    Entry(T.RandCropByPosNegLabel, T.RandCropByPosNegLabeld, crops.plan_guided, _LABEL),
    Entry(T.RandCropByLabelClasses, T.RandCropByLabelClassesd, crops.plan_guided, _LABEL | {"num_classes": 2}),
    Entry(
        T.SpatialPad, T.SpatialPadd, _Usual(spatial.pad, spatial.check_pad, "padder", ("mode",)), {"spatial_size": 9}
    ),
    Entry(T.RandFlip, T.RandFlipd, _Usual(spatial.flip, spatial.check_flip)),
    Entry(T.RandAxisFlip, T.RandAxisFlipd, _Usual(spatial.flip_an_axis, None, "flipper")),
    Entry(T.RandRotate90, T.RandRotate90d, _Usual(spatial.turn, spatial.check_turn), {"max_k": 1}),
    Entry(
        T.RandRotate,
        T.RandRotated,
        _Usual(spatial.rotate, spatial.check_warp, "rand_rotate", _WARPING, casts=True),
        {"range_x": 1, "range_y": 1, "range_z": 1},
    ),
    Entry(
        T.RandZoom,
        T.RandZoomd,
        _Usual(spatial.zoom, spatial.check_zoom, "rand_zoom", _WARPING, casts=True),
        {"min_zoom": (0.6, 1.3), "max_zoom": (0.7, 1.4)},
    ),
    Entry(T.RandAffine, T.RandAffined, _plan_affine, {"rotate_range": 1, "spatial_size": (5, 5, 5)}),
    Entry(
        T.Resize,
        T.Resized,
        _Usual(spatial.resize, spatial.check_resize, "resizer", _RESIZING),
        {"spatial_size": (4, 9, 8)},
    ),
    Entry(
        T.RandScaleIntensity,
        T.RandScaleIntensityd,
        _Usual(intensity.scale, intensity.check_float32, "scaler"),
        {"factors": 0.5},
    ),
    Entry(
        T.RandShiftIntensity,
        T.RandShiftIntensityd,
        _Usual(intensity.shift, intensity.check_shift, "shifter"),
        {"offsets": 0.5},
    ),
    Entry(
        T.RandGaussianNoise,
        T.RandGaussianNoised,
        _Usual(intensity.add_noise, intensity.check_float32, "rand_gaussian_noise"),
    ),
    Entry(T.RandGaussianSmooth, T.RandGaussianSmoothd, _Usual(intensity.smooth, None, "rand_smooth")),
    Entry(
        T.RandAdjustContrast,
        T.RandAdjustContrastd,
        _Usual(intensity.adjust_contrast, intensity.check_contrast, "adjuster"),
    ),
    Entry(
        T.ScaleIntensityRange,
        T.ScaleIntensityRanged,
        _Usual(intensity.scale_range, intensity.check_range, "scaler"),
        {"a_min": 0, "a_max": 2},
    ),
    Entry(
        T.NormalizeIntensity,
        T.NormalizeIntensityd,
        _Usual(intensity.normalize, intensity.check_normalize, "normalizer"),
        {"nonzero": True},
    ),
    Entry(T.CastToType, T.CastToTyped, casts.plan_cast, {"dtype": np.float64}),
    Entry(T.EnsureType, T.EnsureTyped, casts.plan_cast, {"dtype": np.float64}),
    Entry(T.ToTensor, T.ToTensord, casts.plan_cast),
    Entry(T.ToDevice, T.ToDeviced, casts.plan_cast, {"device": "cpu"}),
]
TABLE = {kind: entry for entry in ENTRIES for kind in (entry.array, entry.dictionary)}


def knows(transform: object) -> bool:
    """Whether the plan has an entry for this very class, and the transform holds no code but MONAI's own."""
    return type(transform) in TABLE and not config.USE_META_DICT and all(map(_is_stock, parts_of(transform)))


def parts_of(transform: object) -> list[object]:
    """The transform, and the transforms and functions that it holds."""
    held = (each for each in vars(transform).values() if callable(each) and not isinstance(each, type))
    return [transform, *(part for each in held for part in (parts_of(each) if _is_stock(each) else [each]))]


def _is_stock(part: object) -> bool:
    return type(part).__module__.startswith("monai.transforms.")
