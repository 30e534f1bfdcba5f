"""How each of MONAI's transforms of intensities is planned, once it has drawn."""

import numbers
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.networks.layers import gaussian_1d

from epochwise.plan.kernels import Arithmetic, Contrast, GivenNoise, Normalization, Rescale, SeededNoise
from epochwise.plan.resampling import AxisByAxis, filtering_taps
from epochwise.plan.spatial import fires, torch_dtype
from epochwise.plan.volume import Volume, require

_SCALE, _SHIFT = Arithmetic(multiplies=True), Arithmetic(multiplies=False)


def check_float32(transform: Any, volume: Volume) -> None:
    """The transform must give float32, and MONAI must not compute it more or less exactly than that."""
    require(torch_dtype(getattr(transform, "dtype", None) or volume.dtype) == torch.float32)
    require(volume.dtype not in (torch.float16, torch.float64, torch.bool))


def scale(transform: T.RandScaleIntensity, volume: Volume) -> None:
    volume.cast(torch.float32)
    if fires(transform):
        volume.then(_SCALE, [1 + each for each in _for_each_channel(transform.factor, volume)])


def check_shift(transform: T.RandShiftIntensity, volume: Volume) -> None:
    require(volume.dtype == torch.float32 and not transform._shifter.safe)


def shift(transform: T.RandShiftIntensity, volume: Volume) -> None:
    if fires(transform):
        volume.then(_SHIFT, _for_each_channel(transform._offset, volume))


def _for_each_channel(drawn: Any, volume: Volume) -> list[float]:
    if isinstance(drawn, list):
        return [drawn[channel] for channel in range(volume.shape[0])]
    return [drawn] * volume.shape[0]


def draw_seed_of_noise(transform: Any, volume: Volume) -> tuple[int, float, float] | None:
    """In place of `RandGaussianNoise.randomize`, which takes longer than all the rest of a worker's work."""
    T.RandomizableTransform.randomize(transform, None)
    if not fires(transform):
        return None
    deviation = transform.R.uniform(0, transform.std) if transform.sample_std else transform.std
    return int(transform.R.randint(2**62, dtype=np.int64)), transform.mean, deviation


def add_noise(transform: Any, volume: Volume, seeded: tuple[int, float, float] | None = None) -> None:
    if not fires(transform):
        return
    volume.cast(torch.float32)
    if seeded is None:
        volume.then(GivenNoise(), np.broadcast_to(transform.noise, volume.shape))
    else:
        volume.then(SeededNoise(), seeded)


def smooth(transform: T.RandGaussianSmooth, volume: Volume) -> None:
    if fires(transform):
        volume.cast(torch.float32)
        sigmas = (torch.tensor(each, device="cpu") for each in (transform.x, transform.y, transform.z))
        weights = (gaussian_1d(each, approx=transform.approx).numpy() for each in sigmas)
        volume.then(AxisByAxis(volume.size, True), list(map(filtering_taps, volume.size, weights)))


def check_contrast(transform: T.RandAdjustContrast, volume: Volume) -> None:
    require(volume.dtype == torch.float32 and transform.gamma[0] > 0)


def adjust_contrast(transform: T.RandAdjustContrast, volume: Volume) -> None:
    if fires(transform):
        inner = transform.adjust_contrast
        volume.then(Contrast(inner.invert_image, inner.retain_stats), transform.gamma_value)


def check_range(transform: T.ScaleIntensityRange, volume: Volume) -> None:
    require(volume.dtype == torch.float32 and torch_dtype(transform.dtype or volume.dtype) == torch.float32)
    require(transform.a_min != transform.a_max and not (transform.clip and transform.b_min is transform.b_max is None))


def scale_range(transform: T.ScaleIntensityRange, volume: Volume) -> None:
    volume.then(Rescale((transform.a_min, transform.a_max), (transform.b_min, transform.b_max), transform.clip))


def check_normalize(transform: T.NormalizeIntensity, volume: Volume) -> None:
    check_float32(transform, volume)
    _normalization(transform, volume)


def _normalization(transform: Any, volume: Volume) -> Normalization:
    parts = volume.shape[0] if transform.channel_wise else 1

    def given(value: Any) -> tuple[float, ...] | None:
        if value is None:
            return None
        require(not transform.channel_wise or isinstance(value, list | tuple | np.ndarray))
        values = tuple(value) if transform.channel_wise else (value,)
        require(len(values) == parts and all(isinstance(each, numbers.Real) for each in values))
        return values

    return Normalization(transform.nonzero, parts, given(transform.subtrahend), given(transform.divisor))


def normalize(transform: Any, volume: Volume) -> None:
    extra = None
    if issubclass(type(transform), T.TraceableTransform) and volume.like is not None:
        extra = {"sub": [], "div": [], "channel_wise": transform.channel_wise, "nonzero": transform.nonzero}
        extra |= {"zeroed_idx": []} if transform.nonzero else {}
        volume.trace(transform, volume.size, extra)
    volume.cast(torch.float32)
    volume.then(_normalization(transform, volume), extra)


def writes_in_place(transform: Any) -> bool:
    """Whether MONAI's normalisation overwrites its input, and with that every crop that overlaps it."""
    inner = getattr(transform, "normalizer", transform)
    return type(inner) is T.NormalizeIntensity and bool(inner.nonzero or inner.channel_wise)
