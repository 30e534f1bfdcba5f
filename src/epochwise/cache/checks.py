"""What no key can see is checked by computing a record again. These are the copies and comparisons for that."""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from epochwise.cache.keys.describe import Describer, Undescribable
from epochwise.utils.tensors import plain
from epochwise.utils.walk import leaves_of, map_leaves

# Another machine, or another number of threads, rounds differently. This is a share of an array's largest value.
ROUNDING = 1e-5


class _Checking(threading.local):
    is_on = False  # whether this thread computes a record only to compare it
    shares_generators = False  # whether other threads may move the global generators meanwhile


checking = _Checking()


@contextmanager
def as_a_check() -> Iterator[None]:
    before, checking.is_on = checking.is_on, True
    try:
        yield
    finally:
        checking.is_on = before


def private_copy(value: object) -> tuple[object, bool]:
    """A copy that a transform may write into, and whether it is whole. If it is not, it has at least its own arrays."""
    # `deepcopy` would copy all of the storage of a tensor that is one row of it.
    tensors = (each for each in leaves_of(value) if isinstance(each, torch.Tensor) and not each.requires_grad)
    clones: dict[int, object] = {id(each): _clone(each) for each in tensors}
    try:
        return copy.deepcopy(value, dict(clones)), True
    except Exception:  # such as an open file on its way to the next transform
        clones |= {id(each): each.copy("K") for each in leaves_of(value) if isinstance(each, np.ndarray)}
        return map_leaves(value, lambda leaf: clones.get(id(leaf), leaf)), False


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not MetaTensor:
        return tensor.clone()
    twin = plain(tensor).clone().as_subclass(MetaTensor)
    vars(twin).update(copy.deepcopy(vars(tensor)))
    return twin


def are_alike(one: Any, other: Any, tolerance: float = 0.0, outer: tuple[int, ...] = ()) -> bool:
    """Whether two results are the same, but for their traces. What cannot be looked into counts as the same."""
    if one is other or id(one) in outer:
        return True
    outer = (*outer, id(one))
    if type(one) is not type(other):
        return False
    if isinstance(one, MetaTensor):
        return are_alike((plain(one), one.meta), (plain(other), other.meta), tolerance, outer)
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(are_alike(one[key], other[key], tolerance, outer) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(are_alike(*pair, tolerance, outer) for pair in zip(one, other))
    try:
        if Describer().text(one) == Describer().text(other):
            return True
    except (Undescribable, RecursionError):
        return True
    return tolerance > 0 and _are_close(one, other, tolerance)


def _are_close(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, torch.Tensor) and one.is_floating_point() and one.dtype == other.dtype:
        one, other = (each.to_dense().double().numpy(force=True) for each in (one, other))
    if not isinstance(one, np.ndarray | np.floating | float):
        return False
    one, other = np.asarray(one), np.asarray(other)
    if one.dtype.kind != "f" or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=tolerance * largest, equal_nan=True)
