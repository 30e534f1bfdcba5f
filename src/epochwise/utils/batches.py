"""How many samples a batch holds, whatever `collate_fn` has made of the items."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from monai.data import list_data_collate
from torch.utils.data import default_collate

STACKING_COLLATES = (default_collate, list_data_collate)


@contextlib.contextmanager
def outside_worker() -> Iterator[None]:
    """Make `get_worker_info()` answer as in the training process."""
    worker = torch.utils.data._utils.worker
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        if info is not None:
            worker._worker_info = info


def leading_size(batch: Any) -> int:
    """The number of samples in a batch that came ready made, taken to be the length of its first array."""
    if getattr(batch, "ndim", 0):
        return len(batch) or 1
    items: Sequence[Any] = ()
    if isinstance(batch, Mapping):
        items = list(batch.values())
    elif isinstance(batch, list | tuple):
        items = batch
    arrays = [item for item in items if getattr(item, "ndim", 0)]
    if arrays:
        return len(arrays[0]) or 1
    return len(batch) if isinstance(batch, list) and batch else 1


def sample_rows(items: list[Any], batch: object) -> Sequence[int]:
    """For each sample of `batch`, the item that it comes from.

    A collate function may leave items out, and may splice or concatenate the crops that an item holds.
    """
    if batch is None or (isinstance(batch, list | tuple | dict) and not batch):
        return ()
    kept = [row for row, item in enumerate(items) if item is not None]
    spliced = [row for row in kept for _ in (items[row] if isinstance(items[row], list) else [0])]
    shapes = _batch_shapes(items, batch)
    sizes = _stacked_sizes(items, shapes) or [shape[0] for shape in shapes]
    if not sizes:
        return kept
    for rows in (spliced, kept, range(len(items))):
        if len(rows) in sizes:
            return rows
    firsts = [next(_shapes(items[row], set()), ()) for row in kept]
    shape, first = shapes[0], firsts[0] if firsts else ()
    if len(shape) == len(first) + 1 and shape[1:2] == (len(kept),) and shape[1:] != first:
        return kept  # The items are sequences, and the batch is on the second axis.
    joined = [row for row, each in zip(kept, firsts) for _ in range(each[0] if each else 1)]
    if len(joined) == sizes[0]:
        return joined
    return [row * min(len(items), sizes[0]) // sizes[0] for row in range(sizes[0])]


def is_count_unclear(batch: object, samples: int, items: int) -> bool:
    """Whether the count of samples is in doubt: it differs from that of the items, and the arrays disagree on it."""
    return samples != items and len({shape[0] for shape in shapes_in(batch)}) > 1


def shapes_in(batch: object) -> list[tuple[int, ...]]:
    return list(_shapes(batch, set()))


def _batch_shapes(items: list[Any], batch: object) -> list[tuple[int, ...]]:
    item_ids = {id(part) for item in items if item is not None for part in (item, *_parts(item))}
    return list(_shapes(batch, item_ids))


def _stacked_sizes(items: list[Any], shapes: list[tuple[int, ...]]) -> list[int]:
    """The sizes of the arrays that are stacks of the items' arrays, but only if they show that items were left out.

    They must then decide alone, because another array of the batch may be as long as `items` by chance.
    """
    of_items = [shapes_in(item) for item in items if item is not None]
    stacked = [shape[0] for shape in shapes if all(each.count(shape[1:]) == 1 for each in of_items)]
    return stacked if len(set(stacked)) == 1 and stacked[0] < len(items) else []


def _parts(value: object) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value
    return list(vars(value).values()) if is_dataclass(value) else ()


def _shapes(value: object, item_ids: set[int]) -> Iterator[tuple[int, ...]]:
    """The shapes of the arrays in `value`, and of its lists that have an entry for each sample."""
    if hasattr(value, "ndim") and hasattr(value, "shape"):
        if value.ndim:
            yield tuple(value.shape)
    elif isinstance(value, list | tuple) and value and all(type(each) is str or id(each) in item_ids for each in value):
        yield (len(value),)
    else:
        for part in _parts(value):
            yield from _shapes(part, item_ids)
