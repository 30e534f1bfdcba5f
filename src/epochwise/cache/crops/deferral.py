"""Defers the pass over the voxels for flips, quarter turns, scales and shifts that have fired.

MONAI's own transform runs, but on empty volumes with no channel. So the draws, the affine and the traces are MONAI's
own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.transforms.utils import map_spatial_axes

from epochwise.cache.crops import flips
from epochwise.cache.crops.deferred import Deferred, Record, holder_of
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import is_row_major, plain, with_meta, without_voxels

_SMALLEST = 2**14  # voxels
_IN_NUMPY = (
    torch.float16,
    torch.float32,
    torch.float64,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.bool,
)


def can_defer(transform: T.MapTransform, record: Record) -> bool:
    volumes = [_as_deferred(record[key]) for key in transform.keys]
    sources = [plain(each.source) for each in volumes]
    if any(each.dtype not in _IN_NUMPY or each.is_neg() for each in sources):
        return False
    if type(transform) is T.RandFlipd:
        return True
    if any(each.numel() < _SMALLEST for each in sources):
        return False
    if type(transform) is T.RandRotate90d:  # After a second turn, MONAI may lay the voxels out anew.
        return transform.max_k <= 3 and all(map(is_row_major, sources))
    if any(each.dtype != torch.float32 for each in volumes):
        return False
    if type(transform) is T.RandScaleIntensityd:
        scaler = transform.scaler
        return scaler.prob == 1 and not scaler.channel_wise and scaler.dtype in (np.float32, torch.float32)
    if type(transform) is T.RandShiftIntensityd:
        shifter = transform.shifter
        has_factor = any(each is not None for each in transform.factor_key)
        return shifter.prob == 1 and not (shifter.channel_wise or has_factor or _clips(shifter))
    return False


def deferred(transform: Any, run: Callable[[Record], Record], record: Record) -> Record:
    """The record with the transform's work deferred. `run` calls the transform, which has drawn already and fires."""

    def by_monai() -> Record:
        return run(record | {key: without_voxels(holder_of(record[key])) for key in transform.keys})

    is_noted_here = is_on("flip_traces") and flips.can_note(transform, record)
    holders = flips.noted(transform, by_monai, record) if is_noted_here else by_monai()
    result = dict(record)
    for key in transform.keys:
        volume = _after(transform, _as_deferred(record[key]))
        result[key] = replace(volume, source=with_meta(plain(volume.source), holders[key]))
    return result


def _after(transform: Any, volume: Deferred) -> Deferred:
    if type(transform) is T.RandScaleIntensityd:
        return volume.then((torch.Tensor.mul_, 1 + transform.scaler.factor))
    if type(transform) is T.RandShiftIntensityd:
        return volume.then((torch.Tensor.add_, _drawn_offset(transform.shifter)))
    if type(transform) is T.RandFlipd:
        return volume.flip(*flips.axes_of(transform, volume.source))
    first, second = map_spatial_axes(plain(volume.source).ndim, transform.spatial_axes)
    turns = _drawn_turns(transform)
    if turns == 2:
        return volume.flip(first, second)
    return volume.flip(second if turns == 1 else first).transpose(first, second)


def _as_deferred(volume: torch.Tensor | Deferred) -> Deferred:
    return volume if isinstance(volume, Deferred) else Deferred(volume, plain(volume).dtype)


def _drawn_turns(transform: T.RandRotate90d) -> int:
    return transform._rand_k


def _drawn_offset(shifter: T.RandShiftIntensity) -> float:
    return shifter._offset


def _clips(shifter: T.RandShiftIntensity) -> bool:
    return shifter._shifter.safe
