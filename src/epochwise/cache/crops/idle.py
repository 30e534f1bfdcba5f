"""Skips a random transform that does not fire, for which MONAI would copy each volume's metadata a dozen times.

The only result of those copies is one more trace. MONAI itself runs the first such call of each process, and this
shortcut is used only if it would have left the same trace.
"""

from collections.abc import Callable
from typing import Any

import torch
from monai import transforms as T
from monai.data import MetaTensor

from epochwise.cache.crops.bookkeeping import trace
from epochwise.cache.crops.deferred import Deferred, Record, computed, holder_of
from epochwise.utils.tensors import plain

_matches: dict[type, bool] = {}  # for each kind of transform, whether the shortcut matched MONAI's result


def can_skip(transform: T.MapTransform, record: Record) -> bool:
    if not _matches.get(type(transform), True):
        return False
    casts = type(transform) in (T.RandRotated, T.RandZoomd)
    return not casts or all(_dtype_of(record[key]) == torch.float32 for key in transform.keys)


def skipped(transform: T.MapTransform, run: Callable[[Record], Record], record: Record) -> Record:
    """The record as the idle transform leaves it. `run` calls the transform, which has drawn and does not fire."""
    if type(transform) not in _matches:
        return _checked(transform, run, computed(record))
    # These two transforms draw their settings even when they do not fire.
    if type(transform) is T.RandRotated:
        transform.rand_rotate.randomize()
    elif type(transform) is T.RandZoomd:
        transform.rand_zoom.randomize(holder_of(record[transform.keys[0]]))
    for key in transform.keys:
        volume = holder_of(record[key])
        volume.meta, volume.applied_operations = dict(volume.meta), _traces_after(transform, volume)
    return dict(record)


def _checked(transform: T.MapTransform, run: Callable[[Record], Record], record: Record) -> Record:
    expected = {key: _traces_after(transform, record[key]) for key in transform.keys}
    result = run(record)
    # One volume under two keys gets two traces, which says nothing about this release of MONAI.
    if len({id(record[key]) for key in transform.keys}) == len(transform.keys):
        same = (result[key] is record[key] and result[key].applied_operations == expected[key] for key in expected)
        _matches[type(transform)] = all(same)
    return result


def _traces_after(transform: Any, volume: MetaTensor) -> list[dict[object, object]]:
    if not isinstance(transform, T.TraceableTransform):
        return list(volume.applied_operations)
    return [*volume.applied_operations, trace(transform.get_transform_info(), tuple(plain(volume).shape[1:]), {})]


def _dtype_of(volume: Any) -> torch.dtype:
    return volume.dtype if type(volume) is Deferred else plain(volume).dtype
