"""`NormalizeIntensityd(nonzero=True)` spends most of its time in `volume[mask]`, to read and to write.

torch first lists the coordinates of each chosen voxel. numpy does without, and takes the same voxels in the same order.
"""

from collections.abc import Callable
from typing import Any

import torch
from monai import transforms as T
from monai.data import MetaTensor
from torch.overrides import TorchFunctionMode

from epochwise.cache.crops.stand_in import StandIn
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import plain

NORMALIZATIONS: dict[type, dict[str, type]] = {T.NormalizeIntensityd: {"normalizer": T.NormalizeIntensity}}


class Normalization(StandIn):
    def run(self, record: Any, lazy: bool) -> Any:
        if not (self.transform.normalizer.nonzero and is_on("numpy_masks")):
            return self.transform(record)
        with _NumpyMasks():
            return self.transform(record)


class _NumpyMasks(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and _is_mask_of(args[1], args[0]):
            return _read(*args)
        if func is torch.Tensor.__setitem__ and _is_mask_of(args[1], args[0]) and _fills(args[2], args[1]):
            return _write(*args)
        return func(*args, **kwargs or {})


def _read(volume: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    chosen = torch.from_numpy(plain(volume).numpy()[plain(mask).numpy()])
    if type(volume) is not MetaTensor:
        return chosen
    return MetaTensor.update_meta([chosen.as_subclass(MetaTensor)], torch.Tensor.__getitem__, (volume, mask), {})[0]


def _write(volume: torch.Tensor, mask: torch.Tensor, values: torch.Tensor) -> None:
    plain(volume).numpy()[plain(mask).numpy()] = plain(values).numpy()
    torch.autograd.graph.increment_version(plain(volume))  # A crop that follows must see that it has been written to.


def _is_mask_of(mask: Any, volume: Any) -> bool:
    if type(mask) is not type(volume) or not _is_array(volume, torch.float32) or not _is_array(mask, torch.bool):
        return False
    return plain(mask).shape == plain(volume).shape and 0 not in plain(volume).stride() and plain(volume).ndim > 1


def _fills(values: Any, mask: torch.Tensor) -> bool:
    return _is_array(values, torch.float32) and plain(values).shape == (int(plain(mask).count_nonzero()),)


def _is_array(value: Any, dtype: torch.dtype) -> bool:
    if type(value) not in (torch.Tensor, MetaTensor) or getattr(value, "is_batch", False):
        return False
    values = plain(value)
    is_usual = values.layout == torch.strided and values.is_cpu and not values.requires_grad and not values.is_neg()
    return is_usual and values.dtype == dtype and not values.is_inference()
