"""Where a label's voxels of each kind are, without listing them.

MONAI's label-guided crops need only the length of a list of voxels and its k-th entry. A count for each block of the
volume gives the length, and says which block to search for the entry. The counts take a few kilobytes for a record.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.transforms import RandCropByPosNegLabel
from monai.transforms.utils import map_binary_to_indices

_BLOCK = 2**14
_CHUNK = 16 * _BLOCK  # the voxels that are counted at a time, which fit the processor's cache

Voxels = Callable[[int, int], torch.Tensor]  # a range of a volume's voxels, by channel


class LabelIndex:
    """`cropper` is a `RandCropByPosNegLabel` or a `RandCropByLabelClasses`."""

    def __init__(self, cropper: Any, label: Voxels, image: Voxels | None, shape: torch.Size) -> None:
        self._label = label
        self._image = image
        self._size = shape[1:].numel()
        self._threshold = cropper.image_threshold
        self._channels = shape[0]
        self._binary = isinstance(cropper, RandCropByPosNegLabel)
        if self._binary:
            self._kinds = 2
        elif self._channels == 1:
            self._kinds = cropper.num_classes
        else:  # A one-hot label has a channel for each class.
            self._kinds = self._channels
        self._most = getattr(cropper, "max_samples_per_class", None)

    @property
    def settings(self) -> str:
        return repr((self._binary, self._kinds, self._threshold, _BLOCK))

    def count(self) -> bytes:
        counts = np.zeros((self._kinds, -(-self._size // _BLOCK)), np.uint16)
        for start in range(0, self._size, _CHUNK):
            mask_of = self._masks(start, start + _CHUNK)
            for kind in range(self._kinds):
                mask = mask_of(kind)
                found = [np.count_nonzero(mask[at : at + _BLOCK]) for at in range(0, len(mask), _BLOCK)]
                counts[kind, start // _BLOCK :][: len(found)] = found
        return counts.tobytes()

    def lists(self, counts: bytes) -> list["_Voxels"]:
        """A list of voxels for the foreground and one for the background, or one for each class."""
        ends = np.frombuffer(counts, np.uint16).reshape(self._kinds, -1).cumsum(1, np.int64)
        return [_Voxels(self, kind, ends[kind], self._most) for kind in range(self._kinds)]

    def find(self, kind: int, block: int, number: int) -> int:
        start = block * _BLOCK
        return start + int(np.flatnonzero(self._masks(start, start + _BLOCK)(kind))[number])

    def _masks(self, start: int, stop: int) -> Callable[[int], Any]:
        voxels = self._label(start, stop)
        label = voxels.numpy()
        bright = (self._image(start, stop) > self._threshold).numpy().any(0) if self._image else None
        if self._binary:
            foreground = (label[1:] if self._channels > 1 else label).any(0)
            if bright is not None:
                return lambda kind: foreground if kind == 0 else bright & ~foreground
            if _is_all_background(voxels.dtype):
                return lambda kind: foreground if kind == 0 else np.ones_like(foreground)
            return lambda kind: foreground if kind == 0 else ~foreground

        def mask_of(kind: int) -> np.ndarray:
            # torch compares as MONAI does. numpy has other rules for a class that the label's dtype cannot hold.
            mask = label[kind] != 0 if self._channels > 1 else (voxels[0] == kind).numpy()
            return mask if bright is None else mask & bright

        return mask_of


@functools.cache
def _is_all_background(dtype: torch.dtype) -> bool:
    """Whether MONAI lists the foreground among the background too. It does for uint8, where `~` flips eight bits."""
    _, background = map_binary_to_indices(torch.ones(1, 2, dtype=dtype, device="cpu"))
    return len(background) > 0


class _Voxels:
    """Acts as one of MONAI's lists of voxels. It is not a `Sequence`, or MONAI would make an array of it."""

    def __init__(self, index: LabelIndex, kind: int, ends: np.ndarray, most: int | None) -> None:
        self._index = index
        self._kind = kind
        self._ends = ends
        self._all = int(ends[-1])
        self._length = min(self._all, most or self._all)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> int:
        if self._length < self._all:  # With `max_samples_per_class`, MONAI keeps evenly spaced voxels.
            number = int(np.linspace(0, self._all - 1, self._length)[number].round())
        block = int(self._ends.searchsorted(number, "right"))
        return self._index.find(self._kind, block, number - (int(self._ends[block - 1]) if block else 0))
