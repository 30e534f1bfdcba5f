"""A volume whose voxels have yet to be flipped, scaled, shifted or widened.

MONAI makes a new volume for each of these steps, and the batch is one more copy. Here they take one pass together.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from epochwise.utils.tensors import plain, with_meta

_SLAB = 2**17  # voxels. A slab stays in the processor's cache from its copy to its last operation.

Operation = tuple[Callable[[torch.Tensor, float], object], float]  # It works in place.


@dataclass(frozen=True, eq=False)
class Deferred:
    source: torch.Tensor  # a view of the voxels as they were, with the shape and the metadata of the result
    dtype: torch.dtype  # of the result
    flipped: frozenset[int] = frozenset()  # axes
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
        """Its axes are in the order in memory that torch's own operations give, as the rounding of a sum follows it."""
        result = torch.empty_like(plain(self.source), dtype=self.dtype)
        self.write_to(result)
        return with_meta(result, self.source)

    def write_to(self, target: torch.Tensor) -> None:
        source = plain(self.source)
        if not self.flipped and not self.arithmetic:
            target.copy_(source)
            return
        # torch has no views that run backwards, and numpy has.
        voxels, into = np.flip(source.numpy(), tuple(self.flipped)), target.numpy()
        if not self.arithmetic:
            np.copyto(into, voxels)
            return
        rows = max(_SLAB // voxels[0, 0].size, 1)
        for channel in range(len(voxels)):
            for start in range(0, voxels.shape[1], rows):
                slab = into[channel, start : start + rows]
                np.copyto(slab, voxels[channel, start : start + rows])
                for operation, number in self.arithmetic:
                    operation(torch.from_numpy(slab), number)


def holder_of(volume: Any) -> Any:
    """What has the shape and the metadata of a volume, deferred or not."""
    return volume.source if type(volume) is Deferred else volume


def computed(samples: Any, may_wait: Callable[[Hashable, Deferred], bool] | None = None) -> Any:
    """A sample, or lists of them, with a tensor for each deferred volume but those that may wait."""
    if type(samples) is list:
        return [computed(each, may_wait) for each in samples]
    if type(samples) is not dict:
        return samples
    deferred = [(key, each) for key, each in samples.items() if type(each) is Deferred]
    due = {key: each.computed() for key, each in deferred if not (may_wait and may_wait(key, each))}
    return samples | due if due else samples
