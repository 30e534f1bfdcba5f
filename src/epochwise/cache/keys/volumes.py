"""Records that hold their volume in memory.

Anything may write into an array unseen, so only a hash of all its voxels is a safe key, and each hit must compute that
hash again. That costs more than most transforms do.
"""

from collections.abc import Iterable

import numpy as np
import torch
from monai import transforms as T

from epochwise.utils.tensors import plain
from epochwise.utils.walk import leaves_of, reachable

_LARGE = 2**20  # bytes

# Each of these reads a file, resamples, filters or sorts, which takes longer than a hash. The dictionary transforms are
# found through the array transforms that they hold.
_COSTLY = (
    *(T.LoadImage, T.SpatialResample, T.Resize, T.Rotate, T.Zoom, T.Affine),
    *(T.GaussianSmooth, T.GaussianSharpen, T.MedianSmooth, T.ScaleIntensityRangePercentiles, T.HistogramNormalize),
    *(T.DistanceTransformEDT, T.FillHoles, T.KeepLargestConnectedComponent, T.FgBgToIndices, T.ClassesToIndices),
)

NOT_CACHED = (
    "Records that hold over 1 MB of arrays are not cached, because each hit would have to hash all of it, which takes "
    "longer than most transforms. If yours are costly, let the record hold a name, and look the volume up in the "
    "first transform."
)


def holds_a_volume(record: object) -> bool:
    return sum(map(_bytes_of, leaves_of(record))) > _LARGE


def is_worth_a_hash(transforms: Iterable[object]) -> bool:
    return any(isinstance(each, _COSTLY) for each in reachable(list(transforms)))


def _bytes_of(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return plain(value).nbytes if value.layout == torch.strided else 0
    return value.nbytes if isinstance(value, np.ndarray) else 0
