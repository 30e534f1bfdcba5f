"""A NIfTI header puts dozens of tiny arrays into a volume's metadata, and collation makes a tensor of each one.

numpy stacks them in one call for each field, and MONAI collates the rest.
"""

from collections.abc import Hashable

import numpy as np
import torch
from monai.data import MetaTensor

_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "int16", "int32", "int64", "uint8")))

Header = dict[Hashable, torch.Tensor | None]  # None for a field that is left to MONAI


def take_arrays(volumes: list[MetaTensor]) -> Header:
    """Stack the array fields that all volumes have, and take those fields out of the volumes' metadata.

    The result has every common field, in the order that MONAI's collation would give.
    """
    fields = set.intersection(*(set(each.meta.keys()) for each in volumes))
    header = {field: _stack([each.meta[field] for each in volumes]) for field in fields}
    left = [field for field, stack in header.items() if stack is None]
    if not left:  # With no field left, MONAI would treat the volumes as having no metadata.
        return {}
    for volume in volumes:
        volume.meta = {field: volume.meta[field] for field in left}
    return header


def put_back(header: Header, batch: MetaTensor) -> None:
    batch.meta = {field: batch.meta[field] if stack is None else stack for field, stack in header.items()}


def _stack(column: list[object]) -> torch.Tensor | None:
    first = column[0]
    if type(first) is not np.ndarray or first.dtype not in _DTYPES:
        return None
    alike = all(type(each) is np.ndarray and each.dtype == first.dtype and each.shape == first.shape for each in column)
    return torch.from_numpy(np.array(column, order="C")) if alike else None
