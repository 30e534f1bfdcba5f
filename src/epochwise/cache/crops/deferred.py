"""A volume whose voxels have yet to be flipped, scaled, shifted or widened.

MONAI makes a new volume for each of these steps, and the batch is one more copy. Here they take one pass together.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from epochwise.utils.tensors import plain, with_meta

_SLAB = 2**17  # voxels. A slab stays in the processor's cache from its copy to its last operation.
_SMALL = 2**14  # voxels. Below this, the calls into torch cost more than they save.

Record = dict[Hashable, Any]
Operation = tuple[Callable[[torch.Tensor, float], object], float]  # an operation that works in place, and its operand


@dataclass(frozen=True, eq=False)
class Deferred:
    source: torch.Tensor  # a view of the voxels as they were, with the shape and the metadata of the result
    dtype: torch.dtype  # of the result
    flipped: frozenset[int] = frozenset()  # the axes that have yet to be flipped
    arithmetic: tuple[Operation, ...] = ()

    @property
    def is_narrow(self) -> bool:
        return plain(self.source).dtype != self.dtype

    def flip(self, *axes: int) -> "Deferred":
        return replace(self, flipped=self.flipped.symmetric_difference(axes))

    def transpose(self, first: int, second: int) -> "Deferred":
        source = with_meta(plain(self.source).transpose(first, second), self.source)
        flipped = frozenset({first: second, second: first}.get(axis, axis) for axis in self.flipped)
        return replace(self, source=source, flipped=flipped)

    def then(self, operation: Operation) -> "Deferred":
        return replace(self, arithmetic=(*self.arithmetic, operation))

    def computed(self) -> torch.Tensor:
        """The volume as a tensor.

        It has the strides that torch's own operations give, as they affect how sums round.
        """
        result = torch.empty_like(plain(self.source), dtype=self.dtype)
        self.write_to(result)
        return with_meta(result, self.source)

    def write_to(self, target: torch.Tensor) -> None:
        source = plain(self.source)
        if not self.flipped and not self.arithmetic:
            target.copy_(source)
            return
        # numpy can flip by a view, which torch cannot. But along the last axis, torch's flip is quicker.
        last = source.ndim - 1
        by_torch = last in self.flipped and source.stride(last) == 1 and source.numel() > _SMALL
        voxels, into = np.flip(source.numpy(), tuple(self.flipped)), target.numpy()
        if not self.arithmetic and not by_torch:
            np.copyto(into, voxels)
            return
        size, rows = source.shape[1], max(_SLAB // source.shape[2:].numel(), 1)
        for channel, start in itertools.product(range(len(source)), range(0, size, rows)):
            stop = min(start + rows, size)
            slab = target[channel, start:stop]
            if by_torch:
                window = slice(size - stop, size - start) if 1 in self.flipped else slice(start, stop)
                slab.copy_(source[channel, window].flip([axis - 1 for axis in self.flipped]))
            else:
                np.copyto(into[channel, start:stop], voxels[channel, start:stop])
            for operation, number in self.arithmetic:
                operation(slab, number)


def holder_of(volume: object) -> Any:
    """The tensor that has the shape and the metadata of a volume, deferred or not."""
    return volume.source if type(volume) is Deferred else volume


def computed(samples: object, may_wait: Callable[[Hashable, Deferred], bool] | None = None) -> Any:
    """The sample, or lists of samples, with each deferred volume computed unless `may_wait` allows it to wait."""
    if type(samples) is list:
        return [computed(each, may_wait) for each in samples]
    if type(samples) is not dict:
        return samples
    deferred = [(key, each) for key, each in samples.items() if type(each) is Deferred]
    due = {key: each.computed() for key, each in deferred if not (may_wait and may_wait(key, each))}
    return samples | due if due else samples
