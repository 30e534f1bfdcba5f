"""How each of MONAI's spatial transforms is planned, once it has drawn."""

import functools
import inspect
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import config
from monai import transforms as T
from monai.transforms.utils import map_spatial_axes, scale_affine
from monai.utils import TraceKeys, ensure_tuple, fall_back_tuple, get_equivalent_dtype

from epochwise.plan.kernels import Border, Shape
from epochwise.plan.resampling import AxisByAxis, Taps, Warp, resizing_taps
from epochwise.plan.volume import Trace, Volume, embedded, identity, require, trace_of, translation

_GRID_MODES = {"nearest": "nearest", "bilinear": "bilinear", "trilinear": "bilinear", "linear": "bilinear"}
_GRID_PADDINGS = ("zeros", "border", "reflection")
_RESIZING_MODES = {mode: mode for mode in ("nearest", "nearest-exact", "area", "bicubic")} | dict.fromkeys(
    ("linear", "bilinear", "trilinear"), "linear"
)
_PADDINGS = {"edge": "edge", "replicate": "edge", "reflect": "reflect", "wrap": "wrap", "circular": "wrap"}
# Older releases of MONAI work out the coordinates for `align_corners=True` in another way.
_CAN_ALIGN = "align_corners" in inspect.signature(scale_affine).parameters

Widths = tuple[tuple[int, int], ...]


def fires(transform: T.RandomizableTransform) -> bool:
    return transform._do_transform


@functools.cache
def torch_dtype(dtype: object) -> Any:
    return get_equivalent_dtype(dtype, torch.Tensor)


def check_flip(transform: Any, volume: Volume) -> None:
    axes = _axes_of(volume.ndim, transform.flipper.spatial_axis)
    require(axes and len(set(axes)) == len(axes))


def flip(transform: Any, volume: Volume) -> None:
    if fires(transform):
        axes = _axes_of(volume.ndim, transform.flipper.spatial_axis)
        volume.trace(transform.flipper, volume.size, {"axes": transform.flipper.spatial_axis})
        _turn(volume, axes)
    volume.wrap_trace(transform, has_run=fires(transform))


def flip_an_axis(transform: T.RandAxisFlip, volume: Volume) -> None:
    if fires(transform):
        transform.flipper.spatial_axis = transform._axis
    flip(transform, volume)


def check_turn(transform: Any, volume: Volume) -> None:
    axes = _axes_of(volume.ndim, transform.spatial_axes)
    require(len(axes) == len(set(axes)) == 2)


def turn(transform: Any, volume: Volume) -> None:
    if fires(transform):
        (first, second), turns = _axes_of(volume.ndim, transform.spatial_axes), transform._rand_k % 4
        volume.trace("Rotate90", volume.size, {"axes": [first - 1, second - 1], "k": turns})
        _turn(volume, ((), (second,), (first, second), (first,))[turns], (first, second) if turns % 2 else ())
    volume.wrap_trace(transform, has_run=fires(transform))


def _turn(volume: Volume, flipped: tuple[int, ...], swapped: tuple[int, ...] = ()) -> None:
    volume.move(_turning_matrix(volume.size, flipped, swapped))
    volume.turn(flipped, swapped)


@functools.lru_cache(maxsize=256)
def _turning_matrix(size: Shape, flipped: tuple[int, ...], swapped: tuple[int, ...]) -> np.ndarray:
    matrix, columns = np.eye(len(size) + 1), [axis - 1 for axis in swapped]
    for axis in flipped:
        matrix[axis - 1, axis - 1], matrix[axis - 1, -1] = -1, size[axis - 1] - 1
    matrix[:, columns] = matrix[:, columns[::-1]]
    return matrix


def _axes_of(ndim: int, given: Any) -> tuple[int, ...]:
    return _mapped_axes(ndim, tuple(given) if isinstance(given, list | np.ndarray) else given)


@functools.cache
def _mapped_axes(ndim: int, given: Any) -> tuple[int, ...]:
    return tuple(map_spatial_axes(ndim, given))


def check_warp(
    transform: Any, volume: Volume, mode: Any, padding_mode: Any, align_corners: Any = False, dtype: object = np.float32
) -> None:
    require(mode in _GRID_MODES and padding_mode in _GRID_PADDINGS and not config.USE_COMPILED)
    require(align_corners is False or (align_corners is True and _CAN_ALIGN and min(volume.size) > 1))
    require(torch_dtype(dtype) in (torch.float32, torch.float64))


def rotate(
    transform: T.RandRotate, volume: Volume, mode: str, padding_mode: str, align_corners: bool, dtype: object
) -> None:
    volume.cast(torch.float32)
    if fires(transform):
        old = size = volume.size
        matrix = _rotation(transform.x, 0, 1, volume.ndim) if len(old) == 2 else _rotation(transform.x, 1, 2, 4)
        if len(old) == 3:
            matrix = matrix @ _rotation(transform.y, 2, 0, 4) @ _rotation(transform.z, 0, 1, 4)
        if not transform.keep_size:
            corners = np.asarray(np.meshgrid(*[(0, each) for each in old], indexing="ij")).reshape(len(old), -1)
            size = tuple(np.asarray(np.ptp(matrix[:-1, :-1] @ corners, axis=1) + 0.5, dtype=int).tolist())
        matrix = _about_centres(matrix, old, size)
        extra = {"rot_mat": matrix, "mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        volume.trace("Rotate", old, extra | {"dtype": _name_of(dtype)})
        volume.move(matrix)
        volume.then(
            Warp(size, _GRID_MODES[mode], f"{padding_mode}", False, align_corners, torch_dtype(dtype)), matrix, size
        )
    volume.wrap_trace(transform, has_run=fires(transform))


def _rotation(angle: float, first: int, second: int, size: int) -> np.ndarray:
    matrix, sine, cosine = identity(size), math.sin(angle), math.cos(angle)
    matrix[first, first] = matrix[second, second] = cosine
    matrix[first, second], matrix[second, first] = -sine, sine
    return matrix


def _about_centres(matrix: np.ndarray, old: Shape, new: Shape) -> np.ndarray:
    return _from_centre(old, 1).dot(matrix).dot(_from_centre(new, -1))


@functools.lru_cache(maxsize=256)
def _from_centre(size: Shape, sign: int) -> np.ndarray:
    return translation([sign * (each - 1) / 2 for each in size])


@functools.cache
def _name_of(dtype: object) -> str:
    return str(torch_dtype(dtype)).removeprefix("torch.")


def plan_affine(transform: Any, volumes: dict[int, Volume], *, tracks: bool) -> None:
    """`RandAffine` and `RandAffined` draw several times, and only one of those draws counts."""
    is_inner = type(transform) is T.RandAffined
    inner, old = transform.rand_affine if is_inner else transform, next(iter(volumes.values())).size
    grid, sampler = inner.rand_affine_grid, inner.resampler
    modes = {
        key: (transform.mode[key], transform.padding_mode[key]) if is_inner else (inner.mode, inner.padding_mode)
        for key in volumes
    }
    for key, volume in volumes.items():
        check_warp(inner, volume, *modes[key])
        require(volume.size == old)
    require(sampler.norm_coords and not sampler.align_corners and torch_dtype(grid.dtype) == torch.float32)
    require(inner.prob == 1 if is_inner else sampler.device is None)
    size = tuple(map(int, fall_back_tuple(inner.spatial_size, old)))
    transform.randomize(None)
    if is_inner:
        inner.randomize()
    matrix = np.eye(len(old) + 1, dtype=np.float32)
    if fires(transform):
        grid.randomize()
        drawn = grid.rotate_params, grid.shear_params, grid.translate_params, grid.scale_params
        grid.affine = T.AffineGrid(*drawn, device=torch.device("cpu"), lazy=True)(size)[1].float()
        matrix = grid.affine.numpy()
    resamples = fires(transform) or size != old
    for key, volume in volumes.items():
        mode, padding = modes[key]
        volume.track(tracks)
        volume.cast(torch.float32)
        if resamples:
            volume.then(Warp(size, _GRID_MODES[mode], f"{padding}"), matrix, size)
        if resamples or not is_inner:
            if is_inner:
                inner.randomize()
            # If it does not fire, MONAI notes the matrix of the last time that it did.
            noted = grid.get_transformation_matrix()
            extra = {"mode": mode, "padding_mode": padding, "do_resampling": resamples, "align_corners": False}
            volume.trace(inner, old, {"affine": noted} | extra)
            volume.move(_about_centres(embedded(noted.numpy(force=True), len(old) + 1), old, size))
        if is_inner:
            transform._do_transform = resamples
            volume.wrap_trace(transform, has_run=resamples)


def check_zoom(
    transform: T.RandZoom, volume: Volume, mode: Any, padding_mode: Any, align_corners: Any, dtype: object
) -> None:
    _check_resizing(volume, mode, align_corners, dtype)
    require((padding_mode in _PADDINGS or padding_mode == "constant") and not transform.kwargs)
    require(len(transform.min_zoom) in (1, 2, len(volume.size)) and min(transform.min_zoom) * min(volume.size) >= 2)


def _check_resizing(volume: Volume, mode: Any, aligns: Any, dtype: object) -> None:
    require(mode in _RESIZING_MODES and (mode != "bicubic" or len(volume.size) == 2))
    require(aligns is None or (_RESIZING_MODES[mode] in ("linear", "bicubic") and (_CAN_ALIGN or not aligns)))
    require(torch_dtype(dtype) in (torch.float32, torch.float64))


def zoom(
    transform: T.RandZoom, volume: Volume, mode: str, padding_mode: str, align_corners: bool | None, dtype: object
) -> None:
    volume.cast(torch.float32)
    if fires(transform):
        old = volume.size
        zoomed = tuple(math.floor(each * factor) for each, factor in zip(old, transform._zoom, strict=True))
        size = old if transform.keep_size else zoomed
        extra = _resizing_trace(mode, align_corners, dtype) | {"do_padcrop": size != zoomed, "padcrop": {}}
        fit = _fitting(old, zoomed, size, _RESIZING_MODES[mode], align_corners, torch_dtype(dtype), padding_mode)
        if size != zoomed and volume.like is not None:
            pad = trace_of("SpatialPad", fit.kept, {"padded": ((0, 0), *fit.widths), "mode": f"{padding_mode}"})
            crop = trace_of("CenterSpatialCrop", zoomed, {"cropped": list(fit.edges)})
            extra["padcrop"] = trace_of("ResizeWithPadOrCrop", zoomed, {"pad_info": pad, "crop_info": crop})
        volume.trace("Zoom", old, extra)
        volume.move(fit.matrix)
        volume.then(AxisByAxis(size, fit.taps[0].weights is not None), fit.taps, size)
    volume.wrap_trace(transform, has_run=fires(transform))


class _Fit(NamedTuple):
    """How a zoomed volume is cropped and padded to its new size."""

    kept: Shape
    edges: list[int]
    widths: Widths
    matrix: np.ndarray
    taps: list[Taps]


@functools.lru_cache(maxsize=1024)
def _fitting(
    old: Shape, zoomed: Shape, size: Shape, mode: str, aligns: bool | None, dtype: torch.dtype, padding: str
) -> _Fit:
    starts = [max(middle // 2 - new // 2, 0) for middle, new in zip(zoomed, size)]
    widths = tuple((gap // 2, gap - gap // 2) for gap in (max(new - middle, 0) for middle, new in zip(zoomed, size)))
    kept = tuple(map(min, zoomed, size))
    edges = [edge for start, whole, part in zip(starts, zoomed, kept) for edge in (start, whole - start - part)]
    shifts = tuple(start - before for start, (before, _) in zip(starts, widths))
    taps = [_zooming_taps(*each, mode, aligns, dtype, f"{padding}") for each in zip(old, zoomed, size, starts, widths)]
    return _Fit(kept, edges, widths, _scaling(old, zoomed, bool(aligns), shifts), taps)


@functools.lru_cache(maxsize=1024)
def _zooming_taps(
    old: int,
    zoomed: int,
    new: int,
    start: int,
    widths: tuple[int, int],
    mode: str,
    aligns: bool | None,
    dtype: torch.dtype,
    padding: str,
) -> Taps:
    taps = resizing_taps(old, zoomed, mode, aligns, dtype)
    if padding == "constant" and taps.weights is None:
        taps = Taps(taps.places, np.ones(taps.places.shape, np.float32))
    return taps.taken(_padded(np.arange(zoomed)[start : start + new], widths, padding))


def _padded(places: np.ndarray, widths: tuple[int, int], padding: str) -> np.ndarray:
    if padding == "constant":
        return np.pad(places, widths, constant_values=-1)
    return np.pad(places, widths, _PADDINGS[padding])  # type: ignore[call-overload]


@functools.lru_cache(maxsize=1024)
def _scaling(old: Shape, new: Shape, aligns: bool, shifts: tuple[int, ...]) -> np.ndarray:
    return scale_affine(old, new, **({"align_corners": True} if aligns else {})) @ translation(list(shifts))


def _resizing_trace(mode: str, aligns: bool | None, dtype: object) -> Trace:
    return {"mode": mode, "align_corners": TraceKeys.NONE if aligns is None else aligns, "dtype": _name_of(dtype)}


def check_resize(
    transform: T.Resize, volume: Volume, mode: Any, align_corners: Any, anti_aliasing: bool, dtype: object
) -> None:
    _check_resizing(volume, mode, align_corners, dtype)
    require(not anti_aliasing and min(_resized(transform, volume)) > 0)


def _resized(transform: Any, volume: Volume) -> Shape:
    if transform.size_mode == "all":
        require(len(ensure_tuple(transform.spatial_size)) == len(volume.size))
        return tuple(map(int, fall_back_tuple(transform.spatial_size, volume.size)))
    require(isinstance(transform.spatial_size, int))
    return tuple(round(each * (transform.spatial_size / max(volume.size))) for each in volume.size)


def resize(
    transform: T.Resize, volume: Volume, mode: str, align_corners: bool | None, anti_aliasing: bool, dtype: object
) -> None:
    old, size = volume.size, _resized(transform, volume)
    volume.cast(torch.float32)
    volume.trace(transform, old, _resizing_trace(mode, align_corners, dtype) | {"new_dim": 0})
    volume.move(_scaling(old, size, bool(align_corners), (0,) * len(old)))
    if size != old:
        taps = [
            resizing_taps(*each, _RESIZING_MODES[mode], align_corners, torch_dtype(dtype)) for each in zip(old, size)
        ]
        volume.then(AxisByAxis(size, taps[0].weights is not None), taps, size)


def check_pad(transform: T.SpatialPad, volume: Volume, mode: Any) -> None:
    require(transform.to_pad is None and len(transform.kwargs) <= 1)
    if mode == "constant":
        for name, value in transform.kwargs.items():
            require(name in ("value", "constant_values") and type(value) in (int, float))
            require(volume.dtype in (torch.float32, torch.float64) or value in (0, 1))  # Others may not fit the dtype.
    else:  # What MONAI does with a border that is wider than the volume depends on torch's errors.
        widths: Widths = transform.compute_pad_width(volume.size)[1:]
        require(mode in _PADDINGS and not transform.kwargs and all(max(w) < s for w, s in zip(widths, volume.size)))


def pad(transform: T.SpatialPad, volume: Volume, mode: str) -> None:
    old, padded = volume.size, transform.compute_pad_width(volume.size)
    widths: Widths = padded[1:]
    size = tuple(each + sum(pair) for each, pair in zip(old, widths))
    volume.trace(transform, old, {"padded": padded, "mode": f"{mode}"})
    volume.move(translation([-before for before, _ in widths]))
    if size != old and mode == "constant":
        volume.then(Border(widths, next(iter(transform.kwargs.values()), 0)), None, size)
    elif size != old:
        taps = [Taps(_padded(np.arange(each), pair, f"{mode}")[:, None], None) for each, pair in zip(old, widths)]
        volume.then(AxisByAxis(size, False), taps, size)
