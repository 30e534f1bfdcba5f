"""How the transforms that only change a tensor's type, dtype or device are planned."""

from typing import Any

import torch
from monai import transforms as T

from epochwise.plan.sample import NO_KEY, Planning, Values, real
from epochwise.plan.spatial import torch_dtype
from epochwise.plan.volume import Volume, require


def plan_cast(transform: Any, values: Values, planning: Planning) -> None:
    """A value that is no volume, such as a class, is converted by MONAI at once."""
    inner, keys = getattr(transform, "converter", transform), getattr(transform, "keys", [NO_KEY])
    require(all(key in values for key in keys) and len(set(keys)) == len(keys))
    require(
        getattr(inner, "data_type", "tensor") == "tensor" and getattr(inner, "kwargs", {}).keys() <= {"non_blocking"}
    )
    is_traced = isinstance(transform, T.TraceableTransform) and planning.tracks
    dtypes = transform.dtype if inner is not transform and hasattr(transform, "dtype") else [None] * len(keys)
    device = getattr(inner, "device", None)
    device = None if device is None else torch.device(device)
    require(device is None or device.type in ("cpu", "cuda"))
    if device is not None and device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    for key in keys:
        is_volume = isinstance(values[key], Volume) or getattr(values[key], "ndim", 0) > 2
        # The trace of a plain tensor goes under a key of its own, which only MONAI's code should make.
        require(not is_traced or inner.track_meta)
        if is_volume:
            require(planning.volume(values, key).device is None or device is None or device.type == "cuda")
    for key, dtype in zip(keys, dtypes):
        volume = values[key]
        if type(volume) is not Volume:
            values[key] = inner(real(volume)) if dtype is None else inner(real(volume), dtype)
            if is_traced:
                transform.push_transform(values, key)
            continue
        if type(inner) is T.ToTensor:
            volume.traces = []
        volume.track(getattr(inner, "track_meta", volume.like is not None))
        volume.cast(torch_dtype(dtype or getattr(inner, "dtype", None) or volume.dtype))
        if device is not None and device.type == "cuda":
            volume.device, volume.is_view = device, False
        if is_traced:
            volume.trace(transform, volume.size, None)
