"""`NormalizeIntensityd(nonzero=True)` spends most of its time on masks: in making them, and in `volume[mask]`.

To apply a mask, torch first lists the coordinates of each chosen voxel. numpy needs no such list, and takes the same
voxels in the same order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor
from torch.overrides import TorchFunctionMode

from epochwise.cache.crops.stand_in import StandIn
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import plain

NORMALIZATIONS: dict[type, dict[str, type]] = {T.NormalizeIntensityd: {"normalizer": T.NormalizeIntensity}}
_COMPARISONS: dict[object, np.ufunc] = {torch.Tensor.ne: np.not_equal, torch.Tensor.__eq__: np.equal}


class Normalization(StandIn):
    def run(self, record: Any, lazy: bool) -> object:
        if not (self.transform.normalizer.nonzero and is_on("numpy_masks")):
            return self.transform(record)
        with _NumpyMasks():
            return self.transform(record)


class _NumpyMasks(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if kwargs:
            return func(*args, **kwargs)
        if func is torch.Tensor.__getitem__ and _is_mask_of(args[1], args[0]):
            return _as_result(_array(args[0])[_array(args[1])], func, args)
        if func is torch.Tensor.__setitem__ and _is_mask_of(args[1], args[0]) and _fills(args[2], args[1]):
            _write(*args)
            return None
        if func in _COMPARISONS and _is_array(args[0], torch.float32) and type(args[1]) is int and args[1] == 0:
            return _as_result(_COMPARISONS[func](_array(args[0]), 0), func, args)
        if func is torch.Tensor.any and len(args) == 1 and _is_array(args[0], torch.bool):
            return _as_result(_array(args[0]).any(), func, args)
        return func(*args)


def _as_result(values: np.ndarray | np.bool_, func: Callable[..., object], args: tuple[Any, ...]) -> torch.Tensor:
    """`values` as a tensor, with the metadata that `func` would have given its result."""
    result = torch.from_numpy(np.asarray(values))
    if type(args[0]) is not MetaTensor:
        return result
    return MetaTensor.update_meta([result.as_subclass(MetaTensor)], func, args, {})[0]


def _array(tensor: torch.Tensor) -> np.ndarray:
    return plain(tensor).numpy()


def _write(volume: torch.Tensor, mask: torch.Tensor, values: torch.Tensor) -> None:
    _array(volume)[_array(mask)] = _array(values)
    torch.autograd.graph.increment_version(plain(volume))  # A crop that follows must see that it has been written to.


def _is_mask_of(mask: torch.Tensor, volume: torch.Tensor) -> bool:
    if type(mask) is not type(volume) or not _is_array(volume, torch.float32) or not _is_array(mask, torch.bool):
        return False
    return plain(mask).shape == plain(volume).shape and 0 not in plain(volume).stride() and plain(volume).ndim > 1


def _fills(values: torch.Tensor, mask: torch.Tensor) -> bool:
    return _is_array(values, torch.float32) and plain(values).shape == (np.count_nonzero(_array(mask)),)


def _is_array(value: torch.Tensor, dtype: torch.dtype) -> bool:
    if type(value) not in (torch.Tensor, MetaTensor) or getattr(value, "is_batch", False):
        return False
    values = plain(value)
    is_usual = values.layout == torch.strided and values.is_cpu and not values.requires_grad and not values.is_neg()
    return is_usual and values.dtype == dtype and not values.is_inference()
