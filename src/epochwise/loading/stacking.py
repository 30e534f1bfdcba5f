"""torch's and MONAI's collate functions, with large tensors stacked into buffers that are used again.

The function itself gets a stand-in of one voxel for each, so all else that it does stays its own.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from monai.data import MetaTensor, list_data_collate

from epochwise.cache.crops.narrow import NarrowSample, widened
from epochwise.loading.buffers import Buffers
from epochwise.utils.batches import outside_worker
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import leaves_of

_LARGE = 2**18  # bytes of a batch's tensor

Path = tuple[Any, ...]


def collate_into(buffers: Buffers | None, collate: Callable[[Any], Any], items: list[Any]) -> tuple[Any, Sequence[int]]:
    """The batch, and the item that each of its samples comes from. Without `buffers`, it only widens labels."""
    splices = collate is list_data_collate and all(type(item) is list for item in items)
    stacker = _Stacker(buffers)
    samples = [each for item in items for each in item] if splices else items
    if _has_large(samples[:1], len(samples)) or not {list, NarrowSample}.isdisjoint(map(type, samples)):
        samples = stacker.with_stand_ins(samples, ())
    with outside_worker():  # where each small tensor would get a file in shared memory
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

    def with_stand_ins(self, column: list[Any], path: Path, dtype: torch.dtype | None = None) -> list[Any]:
        """`column` holds what each sample has at `path`. Its tensors should have `dtype`, if one is given."""
        kind, dtypes = type(column[0]) if column else None, dict[Hashable, torch.dtype]()
        if any(type(each) is NarrowSample for each in column):
            views = [(getattr(each, "dtypes", None), type(each) is NarrowSample and each.keys()) for each in column]
            alike = views == views[:1] * len(views)
            kind, dtypes = dict, column[0].dtypes if alike else {}
            column = [dict(each) if alike else _wide(each) for each in column]
        if kind in (torch.Tensor, MetaTensor):
            return self._tensors(column, path, dtype)
        if kind not in (dict, list, tuple):
            return column
        keys = list(column[0]) if kind is dict else range(len(column[0]))
        outlines = [type(each) is kind and (each.keys() if kind is dict else len(each)) for each in column]
        if outlines != outlines[:1] * len(outlines):
            return list(map(_wide, column))
        parts = [self.with_stand_ins([each[key] for each in column], (*path, key), dtypes.get(key)) for key in keys]
        return [dict(zip(keys, row)) if kind is dict else kind(row) for row in zip(*parts)] if parts else column

    def _tensors(self, column: list[Any], path: Path, dtype: torch.dtype | None) -> list[Any]:
        same = all(type(each) is type(column[0]) and each.layout == torch.strided for each in column)
        stack = self._stack(list(map(plain, column)), dtype) if same else None
        if stack is None:
            return [with_meta(plain(each).to(dtype), each) for each in column] if dtype else column
        self.stacks[path] = stack
        return [with_meta(stack.new_zeros([1] * (stack.ndim - 1)), each) for each in column]

    def _stack(self, tensors: list[torch.Tensor], dtype: torch.dtype | None) -> torch.Tensor | None:
        first, usual = tensors[0], (False, False, True)
        if self._buffers is None:
            return None
        if first.nbytes * len(tensors) < _LARGE or any(
            (x.is_nested, x.requires_grad, x.is_cpu) != usual for x in tensors
        ):
            return None
        if first.is_quantized or any(x.shape != first.shape or (not dtype and x.dtype != first.dtype) for x in tensors):
            return None
        stack: Any = self._buffers.empty((len(tensors), *first.shape), dtype or first.dtype)
        for index, each in enumerate(() if stack is None else tensors):
            stack[index].copy_(each)
        return stack


def _has_large(sample: object, count: int) -> bool:
    tensors = (each for each in leaves_of(sample) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return any(plain(each).nbytes * count >= _LARGE for each in tensors)


def _wide(value: object) -> Any:
    if type(value) is list:
        return list(map(_wide, value))
    return widened(dict(value), value.dtypes) if type(value) is NarrowSample else value
