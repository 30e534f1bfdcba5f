"""Tensors with and without MONAI's metadata."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from monai.data import MetaTensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Without MONAI's metadata, which makes each operation costly."""
    return tensor.as_subclass(torch.Tensor)


def with_meta(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` with the metadata of `like`, if that has any."""
    if not isinstance(like, MetaTensor):
        return tensor
    result = tensor.as_subclass(type(like))
    vars(result).update(vars(like))
    return result


@contextmanager
def hookable(parameter: torch.Tensor) -> Iterator[bool]:
    """Lets a frozen parameter take a hook, which it keeps. False for one that can have no gradient, or not yet."""
    is_frozen = not parameter.requires_grad
    is_lazy = isinstance(parameter, torch.nn.UninitializedParameter)
    if is_lazy or (is_frozen and (parameter.is_inference() or not parameter.is_floating_point())):
        yield False
        return
    if is_frozen:
        parameter.requires_grad_(True)
    try:
        yield True
    finally:
        if is_frozen:
            parameter.requires_grad_(False)


def times_written(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
