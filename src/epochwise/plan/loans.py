"""Voxels that are *lent* belong to a dataset's own cache. The plan may read them, and any other code gets a copy."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from epochwise.plan.sample import Values, memory_of
from epochwise.plan.volume import Volume
from epochwise.utils.tensors import plain, with_meta

Loans = Mapping[int, torch.UntypedStorage]  # by address


def give_back(samples: list[Values], keys: Collection[Hashable] | None, loans: Loans, *, apart: bool = False) -> None:
    """Replace the views of lent memory under these keys by copies.

    Views that overlap go on doing so, as a write into one shows in the others under MONAI. With `apart`, they need not.
    """
    holders = defaultdict[int, list[tuple[Values, Hashable]]](list)
    for values in samples:
        for key, value in values.items():
            if (memory := memory_of(value) or 0) in loans:
                holders[memory].append((values, key))
    for memory, places in holders.items():
        if keys is not None and not any(key in keys for _, key in places):
            continue
        views = {id(values[key]): values[key] for values, key in places}
        # Only the pages that a view covers are touched, so a block of the whole size costs little.
        block = None if apart or len(views) == 1 else torch.from_numpy(np.zeros(loans[memory].nbytes(), np.uint8))
        copies = {number: _copied(view, memory, block) for number, view in views.items()}
        for values, key in places:
            values[key] = copies[id(values[key])]


def _copied(value: Any, memory: int, block: torch.Tensor | None) -> object:
    old = torch.from_numpy(value.source) if type(value) is Volume else plain(value)
    if block is None:
        new = old.clone()
    else:
        offset = (old.data_ptr() - memory) // old.element_size()
        new = old.new_empty(0).set_(block.untyped_storage(), offset, old.shape, old.stride()).copy_(old)
    if type(value) is not Volume:
        return with_meta(new, value)
    value.source, value.memory = new.numpy(), new.untyped_storage().data_ptr()
    return value
