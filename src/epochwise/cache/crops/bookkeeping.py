"""What the shortcuts that write MONAI's metadata themselves have in common."""

import copy
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import TraceKeys

from epochwise.cache.keys.describe import Describer, Undescribable
from epochwise.utils.tensors import plain, release_traces


def trace(info: dict[object, object], shape: tuple[int, ...], extra: dict[object, object]) -> dict[object, object]:
    return info | {TraceKeys.ORIG_SIZE: shape, TraceKeys.LAZY: False, TraceKeys.EXTRA_INFO: extra}


def has_usual_meta(volume: object) -> bool:
    """Whether the volume's metadata is such that a crop or a flip changes only its affine and its traces."""
    if type(volume) is not MetaTensor or not get_track_meta() or volume.pending_operations or volume.is_batch:
        return False
    affine: Any = volume.meta.get("affine")
    values = plain(volume)
    if type(affine) is not torch.Tensor or affine.dtype != torch.float64 or not values.is_cpu:
        return False
    sizes = (3, 4) if values.ndim == 3 else (values.ndim,)  # A 2D image often has the affine of a volume.
    if affine.shape not in [(size, size) for size in sizes]:
        return False
    if getattr(volume, "spatial_ndim", values.ndim - 1) not in (values.ndim - 1, len(affine) - 1):
        return False
    return "pixdim" not in volume.meta or _is_up_to_date(volume.meta["pixdim"], affine.numpy())


def description(value: object) -> str | None:
    """A text that is the same for equal metadata, whichever copy of a transform has left its traces."""
    value = copy.deepcopy(value)
    release_traces(value)
    try:
        return _Sorted().text(value)
    except Undescribable:
        return None


class _Sorted(Describer):
    def mapping(self, value: Any) -> str:
        return super().mapping(dict(sorted(value.items(), key=lambda item: str(item[0]))))


def _is_up_to_date(pixdim: object, affine: np.ndarray) -> bool:
    """Whether `pixdim` matches the affine. Otherwise some releases of MONAI would update it.

    In 2D they always do, as they take the origin for a third axis.
    """
    if type(pixdim) is not np.ndarray or len(affine) != 4:
        return False
    spacing = np.sqrt(np.square(affine[:3, :3]).sum(0))
    return bool(spacing.all()) and pixdim[1:4].tolist() == spacing.astype(pixdim.dtype).tolist()
