"""Tensors with and without MONAI's metadata."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from monai import transforms as T
from monai.data import MetaTensor
from monai.utils import TraceKeys

from epochwise.utils.code import loaded

_NEVER_INVERTED = frozenset(
    name
    for name, kind in vars(T).items()
    if isinstance(kind, type) and issubclass(kind, T.TraceableTransform) and not issubclass(kind, T.InvertibleTransform)
)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without MONAI's metadata, which makes each operation costly."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, loaded("torch.distributed.tensor", "DTensor"))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a sharded tensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def with_meta(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` with the metadata of `like`, if that has any."""
    if not isinstance(like, MetaTensor):
        return tensor
    result = tensor.as_subclass(type(like))
    vars(result).update(vars(like))
    return result


@contextmanager
def hookable(parameter: torch.Tensor) -> Iterator[bool]:
    """Let a frozen parameter take a hook, which it then keeps. Yields False if it is lazy or can have no gradient."""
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


def _is_trace(value: object) -> bool:
    return (
        isinstance(value, dict)
        and TraceKeys.ID in value
        and TraceKeys.CLASS_NAME in value
        and (TraceKeys.TRACING in value or TraceKeys.ORIG_SIZE in value)
    )


def release_traces(value: object) -> None:
    """Make the traces in a record match any copy of their transforms. A user's own "id" key is left alone.

    MONAI inverts a transform only if its `id()` is the one in the trace, or if the trace has none. So a trace that is
    never inverted gets an id that nothing has, or the transform before it would take it for its own.
    """
    if isinstance(value, MetaTensor):
        release_traces(value.applied_operations)
        release_traces(value.pending_operations)
    elif isinstance(value, dict):
        if _is_trace(value):
            value[TraceKeys.ID] = 0 if value[TraceKeys.CLASS_NAME] in _NEVER_INVERTED else TraceKeys.NONE
        for item in value.values():
            release_traces(item)
    elif isinstance(value, list | tuple):
        for item in value:
            release_traces(item)
