"""A NIfTI header puts dozens of tiny arrays into a volume's metadata, and collation makes a tensor of each one.

numpy stacks them in one call for each field. MONAI gets an empty text in their place, so the fields keep their order.
"""

from collections.abc import Hashable

import numpy as np
import torch
from monai.data import MetaTensor

_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "int16", "int32", "int64", "uint8")))


def take_arrays(volumes: list[MetaTensor]) -> dict[Hashable, torch.Tensor]:
    """The stack of each field that is the same kind of array in all. The volumes get metadata without those arrays."""
    stacks = {}
    for field, first in volumes[0].meta.items():
        if type(first) is np.ndarray and first.dtype in _DTYPES:
            column = [each.meta.get(field) for each in volumes]
            if all(type(x) is np.ndarray and x.dtype == first.dtype and x.shape == first.shape for x in column):
                stacks[field] = torch.from_numpy(np.array(column, order="C"))
    blanks = dict.fromkeys(stacks, "")
    for volume in volumes:
        volume.meta = volume.meta | blanks
    return stacks
