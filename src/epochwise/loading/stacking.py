"""torch's and MONAI's collate functions, with large tensors stacked into buffers that are used again.

The collate function gets a placeholder of one voxel for each large tensor and each plan, so it still does all the rest
of its work.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, list_data_collate
from monai.utils import TraceKeys
from torch.utils.data import default_collate

from epochwise.loading.buffers import Buffers
from epochwise.plan.execute import Shipment, execute
from epochwise.plan.sample import real
from epochwise.plan.volume import Volume
from epochwise.utils.batches import outside_worker
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import leaves_of, map_leaves

_LARGE = 2**18  # bytes of a batch's tensor

Path = tuple[Any, ...]


def collate_into(
    buffers: Buffers | None, collate: Callable[..., object], items: list[Any], device: torch.device | None = None
) -> tuple[object, Sequence[int]]:
    """The batch, and the item that each of its samples comes from. Plans for a device become `Shipment`s."""
    splices = collate is list_data_collate and all(type(item) is list for item in items)
    stacker = _Stacker(buffers, device, collates_meta=collate is list_data_collate)
    samples: Sequence[object] = [each for item in items for each in item] if splices else items
    with outside_worker():  # Inside a worker, torch would put each small tensor into a file in shared memory.
        if _has_large(samples[:1], len(samples)) or any(type(each) is Volume for each in leaves_of(samples)):
            samples = stacker.with_stand_ins(samples, ())
        batch = collate([samples] if splices else samples)
    for path, stack in stacker.stacks.items():
        holder: Any = [batch]
        last = 0
        for key in path:
            holder, last = holder[last], key
        like = stacker.likes.get(path, holder[last])
        holder[last] = replace(stack, like=like) if isinstance(stack, Shipment) else with_meta(stack, like)
        batch = batch if path else holder[0]
    return batch, [row for row, item in enumerate(items) for _ in item] if splices else range(len(items))


class _Stacker:
    def __init__(self, buffers: Buffers | None, device: torch.device | None, *, collates_meta: bool) -> None:
        self._collates_meta = collates_meta
        self.likes: dict[Path, torch.Tensor] = {}  # for each stack whose metadata is not left to the collate function
        self._buffers = buffers
        self._device = device
        self.stacks: dict[Path, torch.Tensor | Shipment] = {}

    def with_stand_ins(self, column: Sequence[Any], path: Path) -> Sequence[object]:
        """`column` holds what each sample has at `path`."""
        kinds = set(map(type, column))
        if kinds == {Volume}:
            return self._plans(column, path)
        if len(kinds) != 1 or (kind := kinds.pop()) not in (dict, list, tuple, torch.Tensor, MetaTensor):
            return map_leaves(column, real)
        if kind in (torch.Tensor, MetaTensor):
            return self._tensors(column, path)
        keys = list(column[0]) if kind is dict else range(len(column[0]))
        outlines = [each.keys() if kind is dict else len(each) for each in column]
        if outlines != outlines[:1] * len(outlines):
            return map_leaves(column, real)
        parts = [self.with_stand_ins([each[key] for each in column], (*path, key)) for key in keys]
        return [dict(zip(keys, row)) if kind is dict else kind(row) for row in zip(*parts)] if parts else column

    def _plans(self, column: Sequence[Volume], path: Path) -> Sequence[object]:
        first = column[0]
        if len({(each.shape, each.dtype, each.device) for each in column}) > 1:
            return map_leaves(column, real)
        if (device := first.device or self._device) is not None:
            self.stacks[path] = Shipment.of(column, device, self._empty)
        else:
            self.stacks[path] = stack = self._empty((len(column), *first.shape), first.dtype)
            execute(column, stack)
        voxel = torch.zeros([1] * first.ndim, device="cpu")
        if self._collates_meta and (like := _batch_of_metadata(column, voxel)) is not None:
            self.likes[path] = like
            return [0] * len(column)
        return [each.dressed(voxel) for each in column]

    def _tensors(self, column: Sequence[torch.Tensor], path: Path) -> Sequence[object]:
        tensors = list(map(plain, column))
        first, usual = tensors[0], (torch.strided, False, False, True, False)
        if any((x.layout, x.is_nested, x.requires_grad, x.is_cpu, x.is_quantized) != usual for x in tensors):
            return column
        if first.nbytes * len(tensors) < _LARGE or any(
            (x.shape, x.dtype) != (first.shape, first.dtype) for x in tensors
        ):
            return column
        self.stacks[path] = stack = self._empty((len(tensors), *first.shape), first.dtype)
        for row, each in zip(stack, tensors):
            row.copy_(each)
        voxel = stack.new_zeros([1] * first.ndim)
        return [with_meta(voxel, each) for each in column]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        is_large = math.prod(shape) * dtype.itemsize >= _LARGE
        reused = self._buffers.empty(shape, dtype) if self._buffers is not None and is_large else None
        return torch.empty(shape, dtype=dtype, device="cpu") if reused is None else reused


def _batch_of_metadata(column: Sequence[Volume], voxel: torch.Tensor) -> torch.Tensor | None:
    """What MONAI collates of these volumes' metadata, or None if they are not alike.

    MONAI makes a tensor of each array of each sample, which for a NIfTI header takes half as long as copying the crop.
    """
    likes: list[Any] = [each.like for each in column]
    if any(each is None for each in likes) or len({getattr(each, "spatial_ndim", 0) for each in likes}) > 1:
        return None
    metas = [each.meta_with(each.affine) for each in column]
    if any(each.keys() != metas[0].keys() for each in metas):
        return None
    batch: Any = column[0].dressed(voxel[None])
    try:
        batch.meta = {key: _collated([each[key] for each in metas]) for key in metas[0]}
    except Exception:  # MONAI's own way says which key it is.
        return None
    batch.applied_operations, batch.is_batch = [each.traces or TraceKeys.NONE for each in column], True
    return batch


def _collated(values: list[Any]) -> object:
    first = values[0]
    if type(first) is np.ndarray and all(type(each) is np.ndarray and each.dtype == first.dtype for each in values):
        return torch.from_numpy(np.array(values))
    return default_collate(values)


def _has_large(sample: object, count: int) -> bool:
    tensors = (each for each in leaves_of(sample) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return any(plain(each).nbytes * count >= _LARGE for each in tensors)
