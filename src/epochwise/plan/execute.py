"""Runs the plans of a batch: here and now on the CPU, or as a `Shipment` that is unpacked on a device."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from epochwise.plan.events import PlansExecuted
from epochwise.plan.kernels import ALONE, Arithmetic, Kernel, MeasuredStack, Shape
from epochwise.plan.volume import Operation, Volume
from epochwise.utils.events import during
from epochwise.utils.tensors import with_meta

_ON_A_GPU = 2**25  # voxels in a stack. It bounds the memory for grids, and still keeps the GPU busy.
_SLAB = 2**17  # voxels. A slab stays in the processor's cache from its copy to its last operation.
_ALIGNMENT = 64

Notes = list[Callable[[], None]]  # as in `MeasuredStack`
Allocate = Callable[[Shape, torch.dtype], torch.Tensor]


class _Call(NamedTuple):
    name: str
    kernel: Kernel
    rows: object  # of the stack, or None for all
    arguments: Sequence[object]


def execute(volumes: Sequence[Volume], result: torch.Tensor) -> None:
    """Write each volume into its row of `result`, which is on the CPU."""
    notes: Notes = []
    for rows in _cohorts(volumes, ALONE):
        first = volumes[rows[0]]
        loaded = (len(rows), *first.source.shape)
        target = result[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else None
        fits = target is not None and (target.shape, target.dtype) == (loaded, first.loads_as)
        stack = target if target is not None and fits else result.new_empty(loaded, dtype=first.loads_as)
        plans = [volumes[row].operations for row in rows]
        if math.prod(first.source.shape) >= ALONE:
            early = list(itertools.takewhile(lambda each: type(each.kernel) is Arithmetic, plans[0]))
            _load_slabs(first.source, stack[0], early)
            plans = [plans[0][len(early) :]]
        else:
            np.stack([volumes[row].source for row in rows], out=stack.numpy(), casting="unsafe")
        stack = _run(stack, _calls(plans, first.source.shape), _tensor_of, notes)
        if target is None:
            result[rows] = stack
        elif stack.data_ptr() != target.data_ptr():
            target.copy_(stack)
    for note in notes:
        note()


def voxels_of(volume: Volume) -> torch.Tensor:
    """The volume as a plain tensor. It is a view if MONAI's would be one."""
    if volume.device is not None:
        notes: Notes = []
        result = Shipment.of([volume], volume.device, _on_cpu).unpack(notes)
        if notes and result.is_cuda:
            torch.cuda.current_stream(result.device).synchronize()
        for note in notes:
            note()
        return result[0]
    if volume.is_view:
        return torch.from_numpy(volume.source)
    result = _on_cpu((1, *volume.shape), volume.dtype)
    execute([volume], result)
    return result[0].detach()


class _Packed(NamedTuple):
    """Where an array lies in a shipment."""

    start: int
    dtype: torch.dtype
    shape: Shape

    def inside(self, data: torch.Tensor) -> torch.Tensor:
        stop = self.start + math.prod(self.shape) * self.dtype.itemsize
        return data[self.start : stop].view(self.dtype).view(self.shape)


class _Cohort(NamedTuple):
    rows: object
    stack: _Packed
    loads_as: torch.dtype
    calls: list[_Call]


@dataclass
class Shipment:
    """One tensor of a batch on its way to a device. The narrow crops and all drawn numbers travel in one block."""

    data: torch.Tensor
    cohorts: list[_Cohort]
    count: int
    device: torch.device
    like: torch.Tensor | None = None  # has the metadata of the batch

    @classmethod
    def of(cls, volumes: Sequence[Volume], device: torch.device, allocate: Allocate) -> "Shipment":
        places: list[tuple[_Packed, list[np.ndarray]]] = []
        size = 0

        def place(arrays: list[np.ndarray], shape: Shape) -> _Packed:
            nonlocal size
            places.append((_Packed(size, torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype, shape), arrays))
            size += -(-len(arrays) * arrays[0].nbytes // _ALIGNMENT) * _ALIGNMENT
            return places[-1][0]

        def packed(value: object) -> object:
            return place([value], value.shape) if isinstance(value, np.ndarray) else value

        cohorts = []
        for rows in _cohorts(volumes, ALONE if device.type == "cpu" else _ON_A_GPU):
            first = volumes[rows[0]]
            stack = place([volumes[row].source for row in rows], (len(rows), *first.source.shape))
            calls = [
                _Call(call.name, call.kernel, packed(call.rows), list(map(packed, call.arguments)))
                for call in _calls([volumes[row].operations for row in rows], first.source.shape)
            ]
            cohorts.append(_Cohort(packed(np.array(rows)), stack, first.loads_as, calls))
        # The size differs from batch to batch. It is rounded up, so that the same memory serves the next batch.
        grain = 2 ** max(size.bit_length() - 4, 0)
        data = allocate((-(-size // grain) * grain,), torch.uint8)[:size]
        block = data.numpy()
        for where, arrays in places:
            target = np.ndarray((len(arrays), *arrays[0].shape), arrays[0].dtype, block, where.start)
            if arrays[0].size >= ALONE and arrays[0].ndim > 2:
                for array, row in zip(arrays, target):
                    _load_slabs(array, torch.from_numpy(row), [])
            else:
                np.stack(arrays, out=target)
        return cls(data, cohorts, len(volumes), device)

    def pin_memory(self) -> "Shipment":
        return self if self.device.type == "cpu" else replace(self, data=self.data.pin_memory())

    def unpack(self, notes: Notes) -> torch.Tensor:
        """The tensor on the device. Call the `notes` that this adds once the device has done its work."""
        data = self.data.to(self.device, non_blocking=True)

        def tensor_of(value: Any) -> Any:
            return value.inside(data) if type(value) is _Packed else value

        result = None
        for cohort in self.cohorts:
            stack = _run(cohort.stack.inside(data).to(cohort.loads_as), cohort.calls, tensor_of, notes)
            if len(self.cohorts) == 1:
                result = stack
            else:
                result = stack.new_empty(self.count, *stack.shape[1:]) if result is None else result
                result[tensor_of(cohort.rows)] = stack
        assert result is not None
        return result if self.like is None else with_meta(result, self.like)


def _cohorts(volumes: Sequence[Volume], most_voxels: int) -> Iterator[list[int]]:
    """Lists of volumes that have the same shape and dtype at each stage, so that they can stay in one stack."""
    alike = defaultdict[object, list[int]](list)
    for row, volume in enumerate(volumes):
        changes = tuple((each.stage, each.kernel) for each in volume.operations if each.shape is not None)
        alike[volume.source.shape, volume.source.dtype, volume.loads_as, changes].append(row)
    for rows in alike.values():
        first = volumes[rows[0]]
        shapes = [first.source.shape, *(each.shape for each in first.operations if each.shape is not None)]
        count = max(most_voxels // max(map(math.prod, shapes)), 1)
        yield from (rows[start : start + count] for start in range(0, len(rows), count))


def _calls(plans: list[list[Operation]], shape: Shape) -> list[_Call]:
    """One call for all samples that have the same work due at the same stage."""
    due = defaultdict[tuple[object, ...], list[tuple[int, Operation]]](list)
    for row, plan in enumerate(plans):
        for each in plan:
            due[each.stage, each.kernel].append((row, each))
    calls = []
    # The sort is stable, and a cast that comes first in a stage is in each plan of a cohort.
    for group in sorted(due.values(), key=lambda group: group[0][1].stage):
        first = group[0][1]
        rows = None if len(group) == len(plans) else np.array([row for row, _ in group])
        arguments = first.kernel.pack([each.numbers for _, each in group], shape)
        calls.append(_Call(first.stage[1], first.kernel, rows, arguments))
        shape = first.shape or shape
    return calls


def _run(stack: torch.Tensor, calls: list[_Call], tensor_of: Callable[[Any], Any], notes: Notes) -> torch.Tensor:
    if not calls:
        return stack
    with torch.autocast(stack.device.type, enabled=False):
        for call in calls:
            rows = tensor_of(call.rows)
            with during(PlansExecuted((call.name,), len(stack if rows is None else rows), str(stack.device))):
                given = stack if rows is None else stack.index_select(0, rows)
                result = call.kernel.run(given, *map(tensor_of, call.arguments))
                if isinstance(result, MeasuredStack):
                    notes.append(result.note)
                    result = result.values
                if rows is None:
                    stack = result
                else:
                    stack[rows] = result
    return stack


def _load_slabs(source: np.ndarray, target: torch.Tensor, arithmetic: list[Any]) -> None:
    """Copy a large view, and do the first scales and shifts on the way."""
    # numpy's copy is slow if the last axis runs backwards, and torch's flip is not.
    is_reversed = source.strides[-1] == -source.itemsize
    into = target.numpy()
    if not (arithmetic or is_reversed):
        np.copyto(into, source, casting="unsafe")
        return
    backwards = tuple(axis for axis, stride in enumerate(source.strides[1:]) if stride < 0)
    thickness = max(_SLAB // math.prod(source.shape[2:]), 1)
    for channel, start in itertools.product(range(len(source)), range(0, source.shape[1], thickness)):
        slab = channel, slice(start, start + thickness)
        if is_reversed:
            target[slab] = torch.from_numpy(np.flip(source[slab], backwards)).flip(backwards)
        else:
            np.copyto(into[slab], source[slab], casting="unsafe")
        for each in arithmetic:
            each.kernel.apply(target[slab], each.numbers[channel])


def _tensor_of(value: object) -> object:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _on_cpu(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
