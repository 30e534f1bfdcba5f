"""A crop's samples, made without the dozen copies of the metadata that MONAI takes for each.

MONAI makes the first sample of a process, and this is used only if it has made the very same of it.
"""

import copy
from typing import Any

import numpy as np
import torch
from monai.data import MetaObj, MetaTensor, get_track_meta
from monai.data.utils import affine_to_spacing
from monai.transforms import Crop, LazyTrait, Randomizable, RandSpatialCrop
from monai.utils import TraceKeys, fall_back_tuple

from epochwise.cache.keys.describe import Describer, Undescribable
from epochwise.cache.traces import release_traces
from epochwise.utils.tensors import plain

_matches: dict[type, bool] = {}  # by kind of cropper


class ViewCropper(Randomizable, LazyTrait):
    """Stands in for the cropper of a dictionary transform: a label-guided one, or a `RandSpatialCrop`."""

    def __init__(self, cropper: Any) -> None:
        self.cropper = cropper

    num_samples = property(lambda self: self.cropper.num_samples)

    def randomize(self, *args: Any, **kwargs: Any) -> None:
        self.cropper.randomize(*args, **kwargs)

    def __call__(self, volume: Any, randomize: bool, lazy: bool) -> Any:
        cropper, kind = self.cropper, type(self.cropper)
        if lazy or not _matches.get(kind, True) or not cropper.tracing or not _is_usual(volume):
            return cropper(volume, randomize=randomize, lazy=lazy)
        is_single = kind is RandSpatialCrop
        if is_single and not (cropper.random_center and len(_drawn_slices(cropper)) == plain(volume).ndim - 1):
            return cropper(volume, randomize=randomize, lazy=lazy)
        views = (
            _view(volume, _drawn_slices(cropper), cropper.get_transform_info()) if is_single else self._views(volume)
        )
        if kind in _matches:
            return views
        stock = cropper(volume, randomize=randomize, lazy=lazy)
        ours, monais = (_description(each if isinstance(each, list) else [each]) for each in (views, stock))
        _matches[kind] = ours == monais is not None
        return stock

    def _views(self, volume: Any) -> list[MetaTensor]:
        shape, cropper = tuple(plain(volume).shape[1:]), self.cropper
        size, info, views = fall_back_tuple(cropper.spatial_size, shape), cropper.get_transform_info(), []
        inner = info | {TraceKeys.CLASS_NAME: "SpatialCrop", TraceKeys.ID: TraceKeys.NONE}
        for number, center in enumerate(cropper.centers):
            view = _view(volume, Crop.compute_slices(roi_center=center, roi_size=size), inner)
            view.meta.update({"patch_index": number, "crop_center": center})
            view.applied_operations.append(_trace(info, shape, view.applied_operations.pop()))
            views.append(view)
        return views


def _view(volume: Any, slices: tuple[slice, ...], info: dict[Any, Any]) -> MetaTensor:
    values, affine = plain(volume), volume.meta["affine"].numpy()
    shape = tuple(values.shape[1:])
    edges = [each.indices(whole)[:2] for each, whole in zip(slices, shape)]
    view = values[(slice(None), *slices)].as_subclass(MetaTensor)
    vars(view).update({"_is_batch": False} | {name: MetaObj.copy_items(each) for name, each in vars(volume).items()})
    shift = np.eye(len(affine))
    shift[: len(edges), -1] = [start for start, _ in edges]
    view.meta["affine"] = torch.from_numpy(affine @ shift)
    cropped = [edge for (start, stop), whole in zip(edges, shape) for edge in (start, whole - stop)]
    view.applied_operations.append(_trace(info, shape, {"cropped": cropped}))
    return view


def _drawn_slices(cropper: RandSpatialCrop) -> tuple[slice, ...]:
    return cropper._slices


def _trace(info: dict[Any, Any], shape: tuple[int, ...], extra: dict[Any, Any]) -> dict[Any, Any]:
    return info | {TraceKeys.ORIG_SIZE: shape, TraceKeys.LAZY: False, TraceKeys.EXTRA_INFO: extra}


def _is_usual(volume: object) -> bool:
    if type(volume) is not MetaTensor or not get_track_meta() or volume.pending_operations or volume.is_batch:
        return False
    affine: Any = volume.meta.get("affine")
    values = plain(volume)
    fits = type(affine) is torch.Tensor and affine.dtype == torch.float64 and affine.shape == (values.ndim,) * 2
    fits = fits and values.is_cpu and getattr(volume, "spatial_ndim", values.ndim - 1) == values.ndim - 1
    return fits and ("pixdim" not in volume.meta or _is_up_to_date(volume.meta["pixdim"], affine.numpy()))


def _is_up_to_date(pixdim: Any, affine: np.ndarray) -> bool:
    """Else some releases of MONAI would change it. In 2D they always do, as they take the origin for a third axis."""
    is_3d = type(pixdim) is np.ndarray and len(affine) == 4
    return is_3d and np.array_equal(pixdim[1:4], affine_to_spacing(affine).astype(pixdim.dtype))


def _description(samples: list[Any]) -> str | None:
    held = [dict(sorted(copy.deepcopy(vars(each)).items())) for each in samples]
    release_traces(held)
    try:
        return Describer().text([held, [(each.shape, each.stride(), each.data_ptr()) for each in samples]])
    except Undescribable:
        return None
