"""Tensors with and without MONAI's metadata."""

import torch
from monai.data import MetaTensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Without MONAI's metadata, which makes each operation costly."""
    return tensor.as_subclass(torch.Tensor)


def dressed(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if not isinstance(like, MetaTensor):
        return tensor
    result = tensor.as_subclass(type(like))
    vars(result).update(vars(like))
    return result


def times_written(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
