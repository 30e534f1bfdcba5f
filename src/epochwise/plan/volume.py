"""`Volume`: the plan of one tensor of one sample. It is a view of the old voxels, and a list of what is due."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaObj, MetaTensor
from monai.utils import TraceKeys

from epochwise.plan.kernels import Cast, Kernel, Shape, Turn, Window
from epochwise.utils.tensors import plain

Trace = dict[str, Any]
Stage = tuple[int, str]  # a transform's place in the pipeline, and the name of its class

_IN_NUMPY = frozenset(
    (torch.float16, torch.float32, torch.float64, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool)
)
_EXACT_IN_FLOAT32 = (torch.uint8, torch.int16, torch.bool)
_CLASS_NAME, _ID, _TRACING, _DO_TRANSFORM = T.TraceableTransform.transform_info_keys()
_ORIG_SIZE, _LAZY, _EXTRA_INFO = TraceKeys.ORIG_SIZE, TraceKeys.LAZY, TraceKeys.EXTRA_INFO  # An enum is slow to ask.
_IDENTITY = np.eye(4)
_ATTRIBUTES = vars(MetaObj()).keys()


class Unplannable(Exception):
    """MONAI's own code must run. It is raised before the transform has drawn, or has changed a volume."""


def require(condition: object) -> None:
    if not condition:
        raise Unplannable


class Operation(NamedTuple):
    stage: Stage
    kernel: Kernel
    numbers: object
    shape: Shape | None  # of the result, if the operation changes the shape or the dtype


@dataclass(slots=True, eq=False)
class Volume:
    source: np.ndarray  # It is an array, because numpy can flip by a view.
    loads_as: torch.dtype  # The source may be narrower than this.
    shape: Shape  # `shape`, `dtype` and `device` are those of the result.
    dtype: torch.dtype
    memory: int  # the address of the storage that the source is a view of
    is_view: bool  # whether MONAI would still hold a view of that storage too, so that a write would show in others
    operations: list[Operation]
    traces: list[Trace]
    like: MetaTensor | None = None  # It has the rest of the metadata. If it is None, the result is a plain tensor.
    affine: np.ndarray | None = None
    notes: dict[str, object] | None = None  # more items for `meta`
    device: torch.device | None = None
    is_whole: bool = True  # whether it is the tensor that it was made of, voxel for voxel
    stage: Stage = (0, "")  # of the transform that is at work on it

    @classmethod
    def of(cls, tensor: Any, dtype: torch.dtype | None = None) -> "Volume":
        """An empty plan. `dtype` is the true one of a tensor that is stored narrow."""
        require(type(tensor) in (torch.Tensor, MetaTensor))
        values = plain(tensor)
        require(values.is_cpu and values.layout == torch.strided and values.dtype in _IN_NUMPY)
        require(values.ndim in (3, 4) and values.numel() and not (values.requires_grad or values.is_neg()))
        # MONAI's first conversion copies a tensor that torch takes for an image with its channels last.
        is_view = not dtype and (values.is_contiguous() or not values.is_contiguous(memory_format=torch.channels_last))
        source, dtype = values.numpy(), dtype or values.dtype
        volume = cls(source, dtype, source.shape, dtype, values.untyped_storage().data_ptr(), is_view, [], [])
        if tensor is not values:
            require(vars(tensor).keys() == _ATTRIBUTES and not (tensor.pending_operations or tensor.is_batch))
            affine = tensor.meta.get("affine")
            require(type(affine) is torch.Tensor and affine.dtype == torch.float64 and affine.is_cpu)
            volume.like, volume.affine, volume.traces = tensor, affine.numpy(), list(tensor.applied_operations)
            require(volume.affine.shape in ((source.ndim,) * 2, (4, 4)))
            require(getattr(tensor, "spatial_ndim", 3) >= source.ndim - 1)
        return volume

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Shape:
        return self.shape[1:]

    def twin(self) -> "Volume":
        twin = object.__new__(Volume)
        for name in Volume.__slots__:
            setattr(twin, name, getattr(self, name))
        twin.operations, twin.traces = list(self.operations), list(self.traces)
        return twin

    def track(self, tracks: bool) -> None:
        """Make it a `MetaTensor` or a plain tensor."""
        if not tracks:
            self.like, self.affine, self.notes, self.traces = None, None, None, []
        elif self.like is None:
            self.like = _blank(self.ndim)
            self.affine = identity(4)

    def dressed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with this volume's metadata."""
        if self.like is None:
            return tensor
        result = tensor.as_subclass(MetaTensor)
        vars(result).update(vars(self.like))
        result.meta = self.meta_with(torch.from_numpy(self.affine))
        result.applied_operations = self.traces
        result.clear_pending_operations()  # There are none, but the result needs a list of its own.
        return result

    def meta_with(self, affine: object) -> dict[str, Any]:
        assert self.like is not None
        return {**self.like.meta, "affine": affine, **(self.notes or {})}

    def then(self, kernel: Kernel, numbers: object = None, size: Shape | None = None) -> None:
        shape = self.shape if size is None else (self.shape[0], *size)
        changes = shape != self.shape or type(kernel) is Cast
        self.operations.append(Operation(self.stage, kernel, numbers, shape if changes else None))
        self.shape, self.is_view, self.is_whole = shape, False, False

    def cast(self, dtype: torch.dtype) -> None:
        if dtype == self.dtype:
            return
        if dtype == torch.float32 and self.dtype in _EXACT_IN_FLOAT32 and not self.operations:
            self.loads_as, self.is_view, self.is_whole = dtype, False, False
        else:
            self.then(Cast(dtype))
        self.dtype = dtype

    def crop(self, window: tuple[slice, ...]) -> None:
        """Each slice has a start and a stop inside the volume."""
        size, window = tuple(each.stop - each.start for each in window), (slice(None), *window)
        if self.can_look_ahead:
            self._view(self.source[window])
        else:
            self.then(Window(size), window, size)

    def turn(self, flipped: tuple[int, ...], swapped: tuple[int, ...] = ()) -> None:
        """Flip these axes, and then swap those two."""
        if self.can_look_ahead:
            source = self.source[_reversal(flipped)]
            self._view(source.swapaxes(*swapped) if swapped else source)
            self.is_view = False
        else:
            order = dict(zip(swapped, reversed(swapped)))
            size = tuple(self.shape[order.get(axis, axis)] for axis in range(1, self.ndim))
            self.then(Turn(flipped, swapped), None, size)

    @property
    def can_look_ahead(self) -> bool:
        """Whether a crop, a flip or a turn may be done to the source, ahead of all that is due."""
        return not self.operations or all(each.kernel.is_pointwise for each in self.operations)

    def _view(self, source: np.ndarray) -> None:
        self.source, self.shape, self.is_whole = source, source.shape, False

    def move(self, matrix: np.ndarray) -> None:
        """Update the affine. The matrix leads from the new voxels' coordinates to those of the old ones."""
        if self.like is None or self.affine is None:
            return
        self.affine = self.affine.dot(embedded(matrix, len(self.affine)))
        if "pixdim" in self.like.meta and _updates_pixdim():
            spacing = np.sqrt(np.square(self.affine[:3, :3]).sum(0))
            pixdim = self.like.meta["pixdim"]  # MONAI writes into it too, so all samples of a record share it.
            np.asarray(pixdim)[1:4] = np.where(spacing == 0, 1, spacing)

    def trace(self, transform: T.TraceableTransform | str, size: Shape, extra: Trace | None) -> None:
        if self.like is not None:
            self.traces.append(trace_of(transform, size, extra))

    def wrap_trace(self, transform: T.TraceableTransform, *, has_run: bool = True) -> None:
        """Put the latest trace inside one of this transform, as a random transform does with that of its helper."""
        if self.like is not None:
            inner = self.traces.pop() if has_run else {}
            self.traces.append(trace_of(transform, inner.get(_ORIG_SIZE) or self.shape[1:], inner))


def trace_of(transform: T.TraceableTransform | str, size: Shape, extra: Trace | None) -> Trace:
    """A name stands for a helper that MONAI would build for one call."""
    # This is `get_transform_info`, which takes five times as long.
    is_name = type(transform) is str
    trace = {
        _CLASS_NAME: transform if is_name else type(transform).__name__,
        _ID: TraceKeys.NONE if is_name else id(transform),
        _TRACING: True,
        _DO_TRANSFORM: getattr(transform, "_do_transform", True),
        _ORIG_SIZE: size,
        _LAZY: False,
    }
    if extra is not None:
        trace[_EXTRA_INFO] = extra
    return trace


def identity(size: int) -> np.ndarray:
    return _IDENTITY[:size, :size].copy()  # It is several times quicker than `np.eye`.


def embedded(matrix: np.ndarray, size: int) -> np.ndarray:
    """The matrix for another number of axes. A 2D image often has the affine of a volume."""
    if len(matrix) == size:
        return matrix
    result, axes = identity(size), min(len(matrix), size) - 1
    result[:axes, :axes], result[:axes, -1] = matrix[:axes, :axes], matrix[:axes, -1]
    return result


def translation(shifts: list[Any]) -> np.ndarray:
    matrix = identity(len(shifts) + 1)
    matrix[:-1, -1] = shifts
    return matrix


@functools.cache
def _reversal(axes: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(max(axes, default=0) + 1))


@functools.cache
def _blank(ndim: int) -> MetaTensor:
    return MetaTensor(torch.empty((0,) * ndim, device="cpu"))


@functools.cache
def _updates_pixdim() -> bool:
    """Whether this release of MONAI keeps a NIfTI header's spacing in line with the affine."""
    volume = MetaTensor(torch.zeros(1, 1, 1, 1, device="cpu"), meta={"pixdim": np.zeros(8)})
    return bool(T.Flip()(volume).meta["pixdim"].any())  # type: ignore[attr-defined]
