"""A random transform that does not fire still costs MONAI a dozen copies of each volume's metadata.

All that remains of them is one trace. MONAI runs the first such call of a process, and this is used only if it has
left the very same.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from monai import transforms as T

from epochwise.cache.crops.bookkeeping import trace
from epochwise.cache.crops.deferred import Deferred, computed, holder_of
from epochwise.utils.tensors import plain

_matches: dict[type, bool] = {}  # by kind of transform

Record = dict[Hashable, Any]


def can_skip(transform: Any, record: Record) -> bool:
    if not _matches.get(type(transform), True):
        return False
    casts = type(transform) in (T.RandRotated, T.RandZoomd)
    return not casts or all(_dtype_of(record[key]) == torch.float32 for key in transform.keys)


def skipped(transform: Any, run: Callable[[Record], Record], record: Record) -> Record:
    """`run` calls the transform, which has drawn already and does not fire."""
    if type(transform) not in _matches:
        return _checked(transform, run, computed(record))
    # These two draw their settings even so.
    if type(transform) is T.RandRotated:
        transform.rand_rotate.randomize()
    elif type(transform) is T.RandZoomd:
        transform.rand_zoom.randomize(holder_of(record[transform.keys[0]]))
    for key in transform.keys:
        volume = holder_of(record[key])
        volume.meta, volume.applied_operations = dict(volume.meta), _traces_after(transform, volume)
    return dict(record)


def _checked(transform: Any, run: Callable[[Record], Record], record: Record) -> Record:
    expected = {key: _traces_after(transform, record[key]) for key in transform.keys}
    result = run(record)
    # One volume under two keys gets two traces, which says nothing about this release of MONAI.
    if len({id(record[key]) for key in transform.keys}) == len(transform.keys):
        same = (result[key] is record[key] and result[key].applied_operations == expected[key] for key in expected)
        _matches[type(transform)] = all(same)
    return result


def _traces_after(transform: Any, volume: Any) -> list[dict[Any, Any]]:
    if not isinstance(transform, T.TraceableTransform):
        return list(volume.applied_operations)
    return [*volume.applied_operations, trace(transform.get_transform_info(), tuple(plain(volume).shape[1:]), {})]


def _dtype_of(volume: Any) -> torch.dtype:
    return volume.dtype if type(volume) is Deferred else plain(volume).dtype
