"""Puts batches into pinned memory, from which a GPU can copy them while it computes.

The memory comes from torch's own allocator, which hands a block out again only when the copies from it are done.
"""

import copy
from collections import UserList, deque
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any

import torch
from monai.data import MetaTensor

from epochwise.loading.buffers import Buffers
from epochwise.sources.tasks import Collated, Result
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import map_leaves


class PinnedBuffers(Buffers):
    """Lets a batch that is collated in the training process be stacked straight into pinned memory."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def pinned(collated: Collated) -> Collated:
    return replace(collated, data=map_leaves(collated.data, _pinned_leaf))


def with_pinned_batch(result: Result) -> Result:
    """The result with its batch pinned. Items that are not collated yet stay, or they would be copied twice."""
    if not isinstance(result.fetched.content, Collated):
        return result
    return replace(result, fetched=replace(result.fetched, content=pinned(result.fetched.content)))


def _pinned_leaf(leaf: object) -> Any:
    if isinstance(leaf, MetaTensor):  # `MetaTensor.pin_memory` would also copy the metadata.
        return with_meta(_pinned_leaf(plain(leaf)), leaf)
    if hasattr(leaf, "pin_memory"):
        return leaf.pin_memory() if getattr(leaf, "is_cpu", True) else leaf
    if isinstance(leaf, MutableMapping | UserList | deque):
        items = list(leaf.items() if isinstance(leaf, MutableMapping) else enumerate(leaf))
        twin: Any = copy.copy(leaf)
        for key, item in items:
            twin[key] = map_leaves(item, _pinned_leaf)
        return twin
    return leaf
