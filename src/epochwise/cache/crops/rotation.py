"""MONAI builds a rotation's grid by dozens of operations on tiny `MetaTensor`s, and each copies the metadata.

None of those copies reaches the result, whose metadata is worked out separately. So the rotation runs with
`MetaTensor`'s hook turned off. The first rotation of each process runs both ways, and this shortcut is used only if the
two results were the same.
"""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor

from epochwise.cache.crops.bookkeeping import description
from epochwise.utils.tensors import is_row_major, plain

_matches: dict[int, bool] = {}  # for each number of axes, whether the shortcut matched MONAI's result


class PlainRotator:
    """Stands in for the `RandRotate` of a `RandRotated`, which calls `randomize` before it rotates."""

    def __init__(self, rotator: T.RandRotate) -> None:
        self._rotator = rotator
        self.randomize = rotator.randomize

    def __call__(self, volume: MetaTensor, **options: Any) -> torch.Tensor:
        values = plain(volume)
        # A conversion would give a plain tensor, and lose the metadata.
        converts = values.dtype != torch.float32 or options.get("dtype") not in (np.float32, torch.float32)
        if converts or not is_row_major(values) or self._rotator.prob != 1 or not _matches.get(values.ndim, True):
            return self._rotator(volume, **options)
        if values.ndim in _matches:
            return self._rotated(volume, options)
        stock = self._rotator(volume, **options)
        try:
            _matches[values.ndim] = _description(self._rotated(volume, options)) == _description(stock) is not None
        except (AttributeError, IndexError, ValueError):  # This release of MONAI needs the metadata on the way.
            _matches[values.ndim] = False
        return stock

    def _rotated(self, volume: MetaTensor, options: dict[str, Any]) -> torch.Tensor:
        with without_subclass_hooks():
            return self._rotator(volume, **options)


def without_subclass_hooks() -> AbstractContextManager[None]:
    """In this thread, operations on a subclass of `Tensor` give plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def _description(volume: torch.Tensor) -> str | None:
    return description([type(volume).__name__, vars(volume), plain(volume).detach(), volume.stride()])
