"""The operations of a plan that resample.

They round their coordinates just as MONAI does on this machine. Better ones would differ from MONAI's result at each
sharp edge.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from monai.networks.utils import normalize_transform
from torch.nn import functional

from epochwise.plan.kernels import ALONE, Kernel, Shape, spread

_SLAB = 2**16  # voxels. The coordinates of a slab stay in the processor's cache.


class Taps(NamedTuple):
    """For each place along an axis, the places that it is a weighted sum of. Without weights, it is a copy of one."""

    places: np.ndarray
    weights: np.ndarray | None

    def taken(self, places: np.ndarray) -> "Taps":
        """The taps at these places. A place of -1 is to hold zeros."""
        weights = None if self.weights is None else self.weights[places] * (places >= 0)[:, None]
        return Taps(self.places[places], weights)


@functools.lru_cache(maxsize=1024)
def resizing_taps(old: int, new: int, mode: str, aligns: bool | None, dtype: torch.dtype) -> Taps:
    """The taps of `interpolate`, read from what it does to a few combs of impulses."""

    def resized(rows: np.ndarray) -> np.ndarray:
        given = torch.from_numpy(rows).to(dtype)[None]
        if mode == "bicubic":  # torch has this only in two dimensions.
            return functional.interpolate(given[..., None], (new, 1), mode=mode, align_corners=aligns)[
                0, ..., 0
            ].numpy()
        return functional.interpolate(given, (new,), mode=mode, align_corners=aligns)[0].numpy()

    places = np.arange(old)
    if mode.startswith("nearest"):
        return Taps(resized(places[None]).T.astype(np.int64), None)
    # Each result has at most this many taps in a row, so it meets at most one impulse of a comb with that period.
    period = {"linear": 2, "bicubic": 4}.get(mode) or -(-old // new) + 1
    combs = places % period == np.arange(period)[:, None]
    weights = resized(combs).T
    found = np.rint(np.divide(resized(combs * places).T, weights, out=np.zeros_like(weights), where=weights != 0))
    strongest = np.take_along_axis(found, weights.argmax(1)[:, None], 1)
    return Taps(np.where(weights != 0, found, strongest).astype(np.int64), weights.astype(np.float32))


def filtering_taps(size: int, weights: np.ndarray) -> Taps:
    places = np.arange(size)[:, None] + np.arange(len(weights)) - len(weights) // 2
    inside = places.clip(0, size - 1)
    return Taps(inside, weights * (inside == places))


@dataclass(frozen=True)
class AxisByAxis(Kernel):
    """Zooms, resizes, smooths or pads. Each sample has `Taps` of its own for each axis."""

    size: Shape
    is_weighted: bool

    def pack(self, numbers: list[Sequence[Taps]], shape: Shape) -> Sequence[object]:
        packed: list[object] = []
        for new, taps in zip(self.size, zip(*numbers)):
            most = max(each.places.shape[1] for each in taps)
            places = np.empty((len(taps), 1, new, most), np.int32)
            weights = np.zeros(places.shape, np.float32)
            for row, each in enumerate(taps):
                count = each.places.shape[1]
                places[row, 0, :, :count], places[row, 0, :, count:] = each.places, each.places[:, :1]
                weights[row, 0, :, :count] = 1 if each.weights is None else each.weights
            packed += [places, weights if self.is_weighted else None]
        return packed

    def run(self, stack: torch.Tensor, *taps: torch.Tensor) -> torch.Tensor:
        *leading, (places, weights) = zip(taps[::2], taps[1::2])
        for axis, each in enumerate(leading, 2):
            stack = _along(axis, stack, *each)
        if weights is None:
            index = places.long().view(len(stack), *[1] * (stack.ndim - 2), -1)
            return stack.gather(-1, index.expand(*stack.shape[:-1], -1))
        # Only whole rows are summed quickly. Swapping the last two axes stays within the processor's cache.
        return _along(stack.ndim - 2, stack.mT, places, weights).mT.contiguous()


def _along(axis: int, stack: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Apply each sample's taps along an axis that is not the last."""
    rows = stack.contiguous().view(math.prod(stack.shape[: axis + 1]), -1)
    starts = torch.arange(0, len(rows), stack.shape[axis], dtype=places.dtype, device=places.device)
    index = places + starts.view(len(stack), -1, 1, 1)
    if weights is None:
        rows = rows.index_select(0, index.flatten())
    else:
        weights = weights.expand_as(index).flatten(0, 2)
        rows = functional.embedding_bag(index.flatten(0, 2), rows, mode="sum", per_sample_weights=weights)
    return rows.view(*stack.shape[:axis], -1, *stack.shape[axis + 1 :])


@dataclass(frozen=True)
class Warp(Kernel):
    """Samples each volume through a matrix of its own."""

    size: Shape
    mode: str
    padding: str
    # `RandAffine`'s matrix maps voxels counted from the centre. Otherwise it is that of `Rotate`, with these options.
    is_centred: bool = True
    aligns: bool = False
    dtype: torch.dtype = torch.float32

    def pack(self, numbers: list[np.ndarray], shape: Shape) -> Sequence[object]:
        matrices = torch.from_numpy(np.stack(numbers)).to(self.dtype)
        if not self.is_centred:
            before, after = _normalizers(shape[1:], self.size, self.aligns, self.dtype)
            matrices = before @ matrices @ after
        columns = matrices.numpy()[:, -2::-1].transpose(2, 0, 1)  # `grid_sample` takes the last axis first.
        scales = np.array([2 / max(2, size) for size in shape[:0:-1]])[None]
        return [np.ascontiguousarray(columns), scales, *_axes(self.size, self.is_centred, self.aligns, self.dtype)]

    def run(
        self, stack: torch.Tensor, columns: torch.Tensor, scales: torch.Tensor, *axes: torch.Tensor
    ) -> torch.Tensor:
        is_large = stack.ndim == 5 and len(stack) == 1 and stack.shape[1:].numel() >= ALONE
        if stack.is_cpu and is_large and self.dtype == torch.float32 and min(stack.shape[2:]) > 1:
            return self._gathered(stack[0], columns, axes)[None]
        grid = self._grid(columns.view(*columns.shape, *[1] * len(axes)), axes)
        if self.is_centred:
            grid = grid * spread(scales, grid)  # This makes it float64, in which MONAI samples.
        sampled = functional.grid_sample(
            stack.to(grid.dtype), grid.movedim(1, -1), self.mode, self.padding, self.aligns
        )
        return sampled.float()

    def _grid(self, columns: torch.Tensor, axes: Sequence[torch.Tensor]) -> torch.Tensor:
        """The matrix product, in MONAI's order. A real one could run in TensorFloat-32, which is far too coarse."""
        *factors, offset = columns
        (first, axis), *others = list(zip(factors, axes))[:: 1 if self.is_centred else -1]
        grid, fuses = first * axis, _fuses(self.is_centred, len(axes))
        for factor, axis in others:
            grid = torch.addcmul(grid, factor, axis) if fuses else grid + factor * axis
        return grid.add_(offset)

    def _gathered(self, volume: torch.Tensor, columns: torch.Tensor, axes: Sequence[torch.Tensor]) -> torch.Tensor:
        """What `grid_sample` gives, which on the CPU takes several times as long for a volume."""
        padded = functional.pad(volume, [2, 2] * 3)
        flat, strides = padded.flatten(1), padded.stride()[:0:-1]
        result = volume.new_empty(len(volume), *self.size)
        # torch uses vector instructions only if at most one operand is constant along the last axis.
        columns = columns.view(*columns.shape, 1, 1, 1).repeat(1, 1, 1, 1, 1, self.size[2])
        counts_in = torch.float32 if flat.shape[1] <= 2**24 else torch.float64
        thickness = max(_SLAB // math.prod(self.size[1:]), 1)
        for start in range(0, self.size[0], thickness):
            grid = self._grid(columns, [axes[0][start : start + thickness], *axes[1:]])[0].flatten(1)
            index, origin, fractions = None, 0, []
            for places, size, stride in zip(grid, volume.shape[:0:-1], strides):
                places, first = self._inside(places, size)
                if self.mode == "nearest":
                    whole = places.round_()
                elif first % 1:  # They count from between two voxels.
                    fractions.append(places.sub_(whole := places.round()).add_(0.5))
                else:
                    fractions.append(places.sub_(whole := places.floor()))
                index = whole.to(counts_in) if index is None else index.add_(whole, alpha=stride)
                origin += (int(first) + 2) * stride
            assert index is not None
            index = index.add_(origin).int()
            offsets = [sum(each) for each in itertools.product(*((0, s) for s in strides[: len(fractions)]))]
            for voxels, target in zip(flat, result):
                corners = [voxels[offset:].index_select(0, index) for offset in offsets]
                for fraction in reversed(fractions):
                    corners = [low.lerp_(high, fraction) for low, high in zip(corners[::2], corners[1::2])]
                target[start : start + thickness].view(-1).copy_(corners[0])
        return result

    def _inside(self, places: torch.Tensor, size: int) -> tuple[torch.Tensor, float]:
        """Coordinates in voxels after padding, and the place that they count from. Adding that would round them."""
        first = 0.0
        if self.is_centred and self.mode != "nearest":
            first = (size - 1) / 2
        elif self.is_centred:
            places.add_((size - 1) / 2)
        elif self.aligns:
            places.add_(1).mul_((size - 1) / 2)
        else:
            places.add_(1).mul_(size / 2).sub_(0.5)
        if self.padding == "reflection":
            low, high = (0, size - 1) if self.aligns else (-0.5 - first, size - 0.5 - first)
            least, most = map(float, places.aminmax())
            for _ in range(math.ceil(max(low - least, most - high, 0) / (high - low))):
                places = places.clamp(low, high).mul_(2).sub_(places)
        margin = self.padding == "zeros"
        return places.clamp_(-first - margin, size - 1 - first + margin), first


@functools.cache
def _fuses(is_centred: bool, axes: int) -> bool:
    """Whether MONAI's matrix product adds each term without rounding it first. That depends on the processor."""
    terms = torch.tensor([1, 1 + 2**-12, *[0] * (axes - 1)], dtype=torch.float32, device="cpu")
    matrix, points = terms.repeat(axes + 1, 1), terms.repeat(4096, 1)
    matrix[:, 0] = -1
    product = matrix @ points.T.contiguous() if is_centred else points[None] @ matrix[None, :-1].mT
    return bool(product.max() != 2**-11)  # The exact sum is 2**-11 + 2**-24.


@functools.lru_cache(maxsize=64)
def _normalizers(old: Shape, new: Shape, aligns: bool, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The two factors of MONAI's `to_norm_affine`."""
    before, after = (normalize_transform(size, torch.device("cpu"), dtype, aligns) for size in (old, new))
    return before, torch.from_numpy(np.linalg.inv(after.numpy()))


@functools.lru_cache(maxsize=64)
def _axes(size: Shape, is_centred: bool, aligns: bool, dtype: torch.dtype) -> list[np.ndarray]:
    """The coordinates along each axis, shaped so that they broadcast to a grid."""
    axes = []
    for number, length in enumerate(size):
        if is_centred or length == 1:
            axis = torch.arange(length, dtype=dtype, device="cpu") - (length - 1) / 2
        else:
            axis = torch.linspace(-1, 1, length, dtype=dtype, device="cpu")
            axis = axis if aligns else axis * (length - 1) / length
        axes.append(axis.numpy().reshape(-1, *[1] * (len(size) - 1 - number)))
    return axes
