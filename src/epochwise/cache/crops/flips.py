"""The metadata of a flipped volume, made without the dozen copies that MONAI takes of it.

MONAI itself runs the first flip of each process. This shortcut is used only if it gave the same metadata for that flip.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from monai import transforms as T
from monai.data import MetaTensor
from monai.transforms.utils import map_spatial_axes

from epochwise.cache.crops.bookkeeping import description, has_usual_meta, trace
from epochwise.cache.crops.deferred import Record, holder_of
from epochwise.utils.tensors import plain, with_meta

_matches: dict[type, bool] = {}  # for each kind of transform, whether the shortcut matched MONAI's result


def can_note(transform: T.MapTransform, record: Record) -> bool:
    if type(transform) is not T.RandFlipd or not _matches.get(T.RandFlipd, True) or not transform.flipper.tracing:
        return False
    volumes = [holder_of(record[key]) for key in transform.keys]
    return all(has_usual_meta(each) and _are_distinct(axes_of(transform, each)) for each in volumes)


def _are_distinct(axes: tuple[int, ...]) -> bool:
    return len(axes) > 0 and len(set(axes)) == len(axes)


def noted(transform: T.RandFlipd, by_monai: Callable[[], Record], record: Record) -> Record:
    """For each key, a volume that has the metadata after the flip."""
    volumes = {key: _noted(transform, holder_of(record[key])) for key in transform.keys}
    if T.RandFlipd in _matches:
        return volumes
    stock = by_monai()
    ours, monais = (description([vars(each[key]) for key in transform.keys]) for each in (volumes, stock))
    _matches[T.RandFlipd] = monais is not None and ours == monais
    return stock


def axes_of(transform: T.RandFlipd, volume: torch.Tensor) -> tuple[int, ...]:
    return tuple(map_spatial_axes(plain(volume).ndim, transform.flipper.spatial_axis))


def _noted(transform: T.RandFlipd, volume: MetaTensor) -> MetaTensor:
    values, flipper = plain(volume), transform.flipper
    shape = tuple(values.shape[1:])
    inner = trace(flipper.get_transform_info(), shape, {"axes": flipper.spatial_axis})
    result: Any = with_meta(values, volume)
    affine = volume.meta["affine"]
    result.meta = volume.meta | {"affine": affine @ _mirror(len(affine), shape, axes_of(transform, volume))}
    result.applied_operations = [*volume.applied_operations, trace(transform.get_transform_info(), shape, inner)]
    result.clear_pending_operations()  # There are no pending operations, but the result needs a list of its own.
    return result


@functools.lru_cache(maxsize=64)
def _mirror(size: int, shape: tuple[int, ...], axes: tuple[int, ...]) -> torch.Tensor:
    matrix = torch.eye(size, dtype=torch.float64, device="cpu")
    for axis in axes:
        matrix[axis - 1, axis - 1], matrix[axis - 1, -1] = -1, shape[axis - 1] - 1
    return matrix
