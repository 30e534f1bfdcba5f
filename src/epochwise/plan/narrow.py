"""Stores labels *narrow*, in one or two bytes a voxel where MONAI keeps float32. Only a crop is widened again."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from monai.data import MetaTensor

from epochwise.formats.codec import Narrowed
from epochwise.plan.sample import Values
from epochwise.utils.tensors import plain, with_meta

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64, torch.int32: torch.int32, torch.int64: torch.int64}
_SMALLEST = 2**14  # voxels
_CHUNK = 2**18


def narrowed(record: object, keys: Iterable[Hashable]) -> object:
    """The record with these keys stored narrow, or the record itself if that would save no memory."""
    if type(record) is not dict:
        return record
    # A volume that is under two keys must stay one volume, or a write under one key would not show under the other.
    holders = Counter(map(id, record.values()))
    tried = {key: _narrow(record.get(key)) for key in keys if holders[id(record.get(key))] == 1}
    found = {key: volume for key, volume in tried.items() if volume is not None}
    return Narrowed(record | found, {key: record[key].dtype for key in found}) if found else record


def widened(record: Values, dtypes: dict[Hashable, torch.dtype]) -> Values:
    return record | {key: with_meta(plain(record[key]).to(dtype), record[key]) for key, dtype in dtypes.items()}


def _narrow(volume: Any) -> torch.Tensor | None:
    if type(volume) not in (torch.Tensor, MetaTensor) or volume.layout != torch.strided or not volume.is_cpu:
        return None
    values = plain(volume)
    if values.dtype not in _BITS or values.numel() < _SMALLEST or values.requires_grad:
        return None
    # Read the volume in the order of its memory, which for a NIfTI file is not the order of its axes.
    axes = sorted(range(values.ndim), key=values.stride, reverse=True)
    flat = values.permute(axes).reshape(-1)
    for dtype in (torch.uint8, torch.int16):
        sample = flat[:: len(flat) // 4096 | 1].contiguous()  # A sample rules out most volumes quickly.
        if _fits(sample, dtype) and all(_fits(chunk, dtype) for chunk in flat.split(_CHUNK)):
            return with_meta(values.to(dtype), volume)
    return None


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the values survive a round trip through `dtype` bit for bit, which a negative zero does not."""
    bits = _BITS[values.dtype]
    return torch.equal(values.to(dtype).to(values.dtype).view(bits), values.view(bits))
