"""Compares the plan with the installed MONAI on a tiny volume, before a class of transform is first planned.

The plan repeats MONAI's draws, traces and arithmetic. If a release changes any of them, its own code runs instead.
"""

import functools
import inspect
import warnings
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor, get_track_meta

from epochwise.plan.sample import NO_KEY, Planning, real
from epochwise.plan.table import TABLE, parts_of


def is_faithful(kind: type) -> bool:
    return _is_faithful(kind, get_track_meta())


@functools.cache
def _is_faithful(kind: type, tracks: bool) -> bool:
    try:
        chances = (1.0, 0.0) if issubclass(kind, T.RandomizableTransform) else (1.0,)
        return all(
            _are_close(_outcome(kind, each, tracks, True), _outcome(kind, each, tracks, False)) for each in chances
        )
    except Exception:
        return False


def _outcome(kind: Any, chance: float, tracks: bool, is_planned: bool) -> object:
    entry, is_array = TABLE[kind], not issubclass(kind, T.MapTransform)
    offered = {"keys": "image", "prob": chance, **entry.example}
    transform = kind(**{name: offered[name] for name in inspect.signature(kind).parameters if name in offered})
    generators = [part for part in parts_of(transform) if isinstance(part, T.Randomizable)]
    for part in generators:
        part.R = np.random.RandomState(0)
    numbers = np.random.RandomState(0)
    voxels = torch.from_numpy(numbers.randint(2, size=(1, 6, 7, 8)).astype(np.float32))
    affine = torch.from_numpy(np.vstack([numbers.rand(3, 4), [0, 0, 0, 1]]))
    key = NO_KEY if is_array else "image"
    values = {key: MetaTensor(voxels, affine, {"pixdim": np.ones(8)})}
    if is_planned:
        made = entry.plan(transform, values, Planning(None, tracks, seeds_noise=False))
        results = [real(each[key]) for each in made or [values]]
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            made = transform(values[key] if is_array else values)
        results = [each if is_array else each[key] for each in (made if isinstance(made, list) else [made])]
    return results, [part.R.rand() for part in generators]


def _are_close(one: Any, other: Any) -> bool:
    if isinstance(one, MetaTensor) and isinstance(other, MetaTensor):
        return _are_close((one.as_tensor(), vars(one)), (other.as_tensor(), vars(other)))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(key == "id" or _are_close(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_are_close, one, other))
    if isinstance(one, torch.Tensor | np.ndarray):
        fits = (type(one), one.dtype, one.shape) == (type(other), other.dtype, other.shape)
        return fits and np.allclose(one.tolist(), other.tolist(), atol=1e-5)
    return abs(one - other) < 1e-5 if isinstance(one, float) else bool(one == other)
