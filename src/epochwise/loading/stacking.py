"""torch's and MONAI's collate functions, with large tensors stacked into buffers that are used again.

The collate function gets a placeholder of one voxel for each large tensor, so it still does all the rest of its work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.data import MetaTensor, list_data_collate

from epochwise.cache.crops.deferred import Deferred, computed, holder_of
from epochwise.loading.buffers import Buffers
from epochwise.utils.batches import outside_worker
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import leaves_of

_LARGE = 2**18  # bytes of a batch's tensor

Path = tuple[Any, ...]


def collate_into(
    buffers: Buffers | None, collate: Callable[..., object], items: list[Any]
) -> tuple[object, Sequence[int]]:
    """The batch, and the item that each of its samples comes from. Without `buffers`, the function stacks."""
    splices = collate is list_data_collate and all(type(item) is list for item in items)
    stacker = _Stacker(buffers)
    samples: Sequence[object] = [each for item in items for each in item] if splices else items
    if _has_large(samples[:1], len(samples)) or any(type(each) is list or _has_deferred(each) for each in samples):
        samples = stacker.with_stand_ins(samples, ())
    with outside_worker():  # Inside a worker, torch would put each small tensor into a file in shared memory.
        batch = collate([samples] if splices else samples)
    for path, stack in stacker.stacks.items():
        holder: Any = [batch]
        last = 0
        for key in path:
            holder, last = holder[last], key
        holder[last] = with_meta(stack, holder[last])
        batch = batch if path else holder[0]
    return batch, [row for row, item in enumerate(items) for _ in item] if splices else range(len(items))


class _Stacker:
    def __init__(self, buffers: Buffers | None) -> None:
        self._buffers = buffers
        self.stacks: dict[Path, torch.Tensor] = {}

    def with_stand_ins(self, column: Sequence[Any], path: Path) -> Sequence[object]:
        """`column` holds what each sample has at `path`."""
        kind = type(holder_of(column[0])) if column else None
        if kind in (torch.Tensor, MetaTensor):
            return self._tensors(column, path)
        if kind not in (dict, list, tuple):
            return list(map(_computed, column))
        keys = list(column[0]) if kind is dict else range(len(column[0]))
        outlines = [type(each) is kind and (each.keys() if kind is dict else len(each)) for each in column]
        if outlines != outlines[:1] * len(outlines):
            return list(map(_computed, column))
        parts = [self.with_stand_ins([each[key] for each in column], (*path, key)) for key in keys]
        return [dict(zip(keys, row)) if kind is dict else kind(row) for row in zip(*parts)] if parts else column

    def _tensors(self, column: Sequence[torch.Tensor | Deferred], path: Path) -> Sequence[object]:
        holders = list(map(holder_of, column))
        same = all(type(each) is type(holders[0]) and each.layout == torch.strided for each in holders)
        stack = self._stack([each if isinstance(each, Deferred) else plain(each) for each in column]) if same else None
        if stack is None:
            return list(map(_computed, column))
        self.stacks[path] = stack
        voxel = stack.new_zeros([1] * (stack.ndim - 1))
        return [with_meta(voxel, each) for each in holders]

    def _stack(self, volumes: list[torch.Tensor | Deferred]) -> torch.Tensor | None:
        tensors = [plain(holder_of(each)) for each in volumes]
        first, dtype, usual = tensors[0], volumes[0].dtype, (False, False, True, False)
        if self._buffers is None or first.numel() * dtype.itemsize * len(tensors) < _LARGE:
            return None
        if any((x.is_nested, x.requires_grad, x.is_cpu, x.is_quantized) != usual for x in tensors):
            return None
        if any(x.shape != first.shape for x in tensors) or any(each.dtype != dtype for each in volumes):
            return None
        stack = self._buffers.empty((len(tensors), *first.shape), dtype)
        if stack is None:
            return None
        for row, each in zip(stack, volumes):
            if isinstance(each, Deferred):
                each.write_to(row)
            else:
                row.copy_(each)
        return stack


def _has_large(sample: object, count: int) -> bool:
    tensors = (each for each in leaves_of(sample) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return any(plain(each).nbytes * count >= _LARGE for each in tensors)


def _has_deferred(sample: object) -> bool:
    return type(sample) is dict and Deferred in map(type, sample.values())


def _computed(value: object) -> object:
    return value.computed() if type(value) is Deferred else computed(value)
