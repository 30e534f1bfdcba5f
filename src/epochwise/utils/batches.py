"""How many samples a batch holds, whatever `collate_fn` has made of the items. docs/loaders.md states the rule."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import NamedTuple, TypeGuard

import torch
from monai.data import list_data_collate
from torch.utils.data import default_collate

STACKING_COLLATES = (default_collate, list_data_collate)

Shape = tuple[int, ...]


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


class Samples(NamedTuple):
    rows: Sequence[int]  # For each sample of the batch, the index of the item that it comes from.
    unclear: bool = False  # whether the batch contradicts that count, so that no weight may rest on it


def samples_of(items: Sequence[object], batch: object) -> Samples:
    """The samples of a batch from a `collate_fn` of the user's.

    Each item that is not None is one sample, or one for each of its crops if it is a list of them. The batch must bear
    that count out. If it does not, `collate_fn` has left items out or has joined them, and its arrays must agree.
    """
    if batch is None or (isinstance(batch, list | tuple | dict) and not batch):
        return Samples(())
    kept = [row for row, item in enumerate(items) if item is not None]
    crops = [len(item) if _is_list_of_crops(item) else 1 for item in items]
    spliced = [row for row in kept for _ in range(crops[row])]
    of_items = [_shapes_in(items[row]) for row in kept]
    shapes = _batch_shapes(batch, max((len(shape) for each in of_items for shape in each), default=0))
    # A stack of the items' own arrays shows best that some were left out, as another array may fit a count by chance.
    stacked = {shape[0] for shape in shapes if all(each.count(shape[1:]) == 1 for each in of_items)}
    if len(stacked) == 1 and (size := min(stacked)) < len(kept):
        return Samples(kept[:size])
    sizes = {shape[0] for shape in shapes}
    counts = set(_list_lengths(batch, {id(items[row]) for row in kept}))
    for rows in (spliced, kept, range(len(items))):
        if len(rows) in sizes | counts:
            return Samples(rows)
    if shapes and _is_time_first(shapes[0], of_items):
        return Samples(kept)
    joined = [row for row, each in zip(kept, of_items) for _ in range(each[0][0] if each else 1)]
    if shapes and len(joined) == shapes[0][0] == max(shapes, key=len)[0]:
        return Samples(joined)
    fewer = {count for count in counts if 0 < count < len(kept)}
    size = min(fewer, default=shapes[0][0] if shapes else len(kept))
    is_agreed = sizes <= {size} or fewer == {size}
    return Samples([kept[row * min(len(kept), size) // size] for row in range(size)], unclear=not is_agreed)


def samples_of_ready_made(batch: object) -> Samples:
    """The samples of a batch that came as a whole: the rows of its first array, or else the entries of its first list.

    The array with the most axes, such as the images beside their boxes, must have as many.
    """
    arrays = [shape for part in (batch, *_parts(batch)) if (shape := _shape_of(part))]
    if arrays:
        return Samples([0] * (arrays[0][0] or 1), unclear=arrays[0][0] != max(arrays, key=len)[0])
    if isinstance(batch, list):
        return Samples([0] * (len(batch) or 1))
    inner = next((part for part in _parts(batch) if _parts(part)), None)
    if isinstance(inner, list | tuple):
        return Samples([0] * len(inner))
    return Samples([0]) if inner is None else samples_of_ready_made(inner)


def _is_list_of_crops(item: object) -> TypeGuard[list[object]]:
    """Crops are alike. A list such as `[image, boxes]` holds the fields of one sample."""
    return isinstance(item, list) and len({len(_shape_of(each)) for each in item}) <= 1


def _is_time_first(shape: Shape, of_items: list[list[Shape]]) -> bool:
    """Whether the array holds the items' first arrays side by side on its second axis, as `pad_sequence` puts them."""
    firsts = [each[0] for each in of_items if each]
    return bool(firsts) and shape[1:] == (len(of_items), *firsts[0][1:]) and shape[0] >= max(firsts)[0]


def _list_lengths(batch: object, item_ids: set[int]) -> Iterator[int]:
    """The lengths of the lists in a batch. The batch itself counts only as a list of samples, and not of fields."""
    if (
        isinstance(batch, list | tuple)
        and batch
        and all(id(x) in item_ids or isinstance(x, Mapping | str) for x in batch)
    ):
        yield len(batch)
    for part in _parts(batch):
        if isinstance(part, list | tuple):
            yield len(part)
        else:
            yield from _list_lengths(part, item_ids)


def _batch_shapes(batch: object, item_axes: int) -> list[Shape]:
    """The shapes of a batch's arrays. One in an inner list that has no more axes than an item's is a single sample."""
    shapes = [shape] if (shape := _shape_of(batch)) else []
    for part in _parts(batch):
        if isinstance(part, list | tuple):
            shapes += [shape for shape in _shapes_in(part) if len(shape) > item_axes]
        else:
            shapes += _batch_shapes(part, item_axes)
    return shapes


def _shapes_in(value: object) -> list[Shape]:
    shape = _shape_of(value)
    return [shape] if shape else [each for part in _parts(value) for each in _shapes_in(part)]


def _shape_of(value: object) -> Shape:
    return tuple(getattr(value, "shape", ())) if hasattr(value, "ndim") else ()


def _parts(value: object) -> Sequence[object]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value
    return list(vars(value).values()) if is_dataclass(value) else ()
