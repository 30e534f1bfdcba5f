"""Stands in for a common augmentation: it lets the transform draw, and then takes the shortest way to its result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from monai import transforms as T
from monai.data import MetaObj, MetaTensor, get_track_meta

from epochwise.cache.crops import deferral, idle
from epochwise.cache.crops.deferred import Deferred, computed, holder_of
from epochwise.cache.crops.rotation import PlainRotator
from epochwise.cache.crops.stand_in import StandIn
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import is_row_major, plain
from epochwise.utils.walk import replaced

# The transforms that have a shortcut, each with the inner transforms that it holds. None of them writes into a volume,
# so the source of a deferred volume stays as it is while they run.
AUGMENTATIONS: dict[type, dict[str, type]] = {
    T.RandFlipd: {"flipper": T.Flip},
    T.RandRotate90d: {},
    T.RandRotated: {"rand_rotate": T.RandRotate},
    T.RandZoomd: {"rand_zoom": T.RandZoom},
    T.RandScaleIntensityd: {"scaler": T.RandScaleIntensity},
    T.RandShiftIntensityd: {"shifter": T.RandShiftIntensity},
    T.RandGaussianNoised: {"rand_gaussian_noise": T.RandGaussianNoise},
    T.RandGaussianSmoothd: {"rand_smooth": T.RandGaussianSmooth},
}
_ATTRIBUTES = vars(MetaObj()).keys()


class Augmentation(StandIn):
    def run(self, record: Any, lazy: bool) -> object:
        transform = self.transform
        if lazy or not _is_usual(transform, record):
            return _call(transform, record=self._with_tensors(record), lazy=lazy)
        transform.randomize(None)
        run = functools.partial(_call_as_drawn, transform)
        if _fires(transform):
            if is_on("deferred_voxels") and deferral.can_defer(transform, record):
                return deferral.deferred(transform, run, record)
        elif is_on("idle_transforms") and idle.can_skip(transform, record):
            return idle.skipped(transform, run, record)
        return run(self._with_tensors(record))

    def _with_tensors(self, record: object) -> object:
        return computed(record, lambda key, _: key not in self.transform.keys)


def _call(transform: Callable[..., object], record: object, *, lazy: bool) -> object:
    options: dict[str, bool] = {"lazy": lazy} if isinstance(transform, T.LazyTrait) else {}
    return transform(record, **options)


def _call_as_drawn(transform: Any, record: object) -> Any:
    twin = replaced(transform, randomize=lambda *_: None)
    if isinstance(transform, T.TraceableTransform):  # A trace must hold the id of the user's own transform.
        twin.get_transform_info = transform.get_transform_info
    if type(transform) is T.RandRotated and is_on("plain_rotations"):
        twin.rand_rotate = PlainRotator(transform.rand_rotate)
    return _call(twin, record, lazy=False)


def _fires(transform: T.RandomizableTransform) -> bool:
    return transform._do_transform


def _is_usual(transform: T.MapTransform, record: object) -> bool:
    if type(record) is not dict or not get_track_meta() or not getattr(transform, "tracing", True):
        return False
    keys = transform.keys
    return len(set(keys)) == len(keys) and all(_is_usual_volume(record.get(key)) for key in keys)


def _is_usual_volume(volume: object) -> bool:
    """Whether MONAI would take the volume as it is, without a conversion."""
    holder = holder_of(volume)
    if type(holder) is not MetaTensor or vars(holder).keys() != _ATTRIBUTES:
        return False
    if holder.pending_operations or holder.is_batch:
        return False
    values = plain(holder)
    if values.layout != torch.strided or not values.is_cpu or values.requires_grad or values.ndim not in (3, 4):
        return False
    return min(values.shape[1:]) > 1 and (type(volume) is Deferred or is_row_major(values))
