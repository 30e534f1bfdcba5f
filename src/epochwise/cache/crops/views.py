"""A crop's samples, made without the dozen copies of the metadata that MONAI takes for each.

MONAI itself makes the first samples of each process. This shortcut is used only if it made the same samples.
"""

from typing import Any

import numpy as np
import torch
from monai.data import MetaObj, MetaTensor
from monai.transforms import Crop, LazyTrait, Randomizable, RandSpatialCrop
from monai.utils import TraceKeys, fall_back_tuple

from epochwise.cache.crops.bookkeeping import description, has_usual_meta, trace
from epochwise.utils.tensors import plain

_matches: dict[type, bool] = {}  # for each kind of cropper, whether the shortcut matched MONAI's result


class ViewCropper(Randomizable, LazyTrait):
    """Stands in for the cropper of a dictionary transform: a label-guided one, or a `RandSpatialCrop`."""

    def __init__(self, cropper: Any) -> None:
        self.cropper = cropper

    num_samples = property(lambda self: self.cropper.num_samples)

    def randomize(self, *args: object, **kwargs: object) -> None:
        self.cropper.randomize(*args, **kwargs)

    def __call__(self, volume: MetaTensor, randomize: bool, lazy: bool) -> MetaTensor | list[MetaTensor]:
        cropper, kind = self.cropper, type(self.cropper)
        if lazy or not _matches.get(kind, True) or not cropper.tracing or not has_usual_meta(volume):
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
        _matches[kind] = monais is not None and ours == monais
        return stock

    def _views(self, volume: MetaTensor) -> list[MetaTensor]:
        shape, cropper = tuple(plain(volume).shape[1:]), self.cropper
        size = fall_back_tuple(cropper.spatial_size, shape)
        info = cropper.get_transform_info()
        views = []
        inner = info | {TraceKeys.CLASS_NAME: "SpatialCrop", TraceKeys.ID: TraceKeys.NONE}
        for number, center in enumerate(cropper.centers):
            view = _view(volume, Crop.compute_slices(roi_center=center, roi_size=size), inner)
            view.meta.update({"patch_index": number, "crop_center": center})
            view.applied_operations.append(trace(info, shape, view.applied_operations.pop()))
            views.append(view)
        return views


def _view(volume: MetaTensor, slices: tuple[slice, ...], info: dict[object, object]) -> MetaTensor:
    values, affine = plain(volume), volume.meta["affine"].numpy()
    shape = tuple(values.shape[1:])
    edges = [each.indices(whole)[:2] for each, whole in zip(slices, shape)]
    view = values[(slice(None), *slices)].as_subclass(MetaTensor)
    vars(view).update({"_is_batch": False} | {name: MetaObj.copy_items(each) for name, each in vars(volume).items()})
    shift = np.eye(len(affine))
    shift[: len(edges), -1] = [start for start, _ in edges]
    view.meta["affine"] = torch.from_numpy(affine @ shift)
    cropped = [edge for (start, stop), whole in zip(edges, shape) for edge in (start, whole - stop)]
    view.applied_operations.append(trace(info, shape, {"cropped": cropped}))
    return view


def _drawn_slices(cropper: RandSpatialCrop) -> tuple[slice, ...]:
    return cropper._slices


def _description(samples: list[MetaTensor]) -> str | None:
    return description([(vars(each), each.shape, each.stride(), each.data_ptr()) for each in samples])
