"""Moves the arrays that a `CacheDataset` has computed into the shared cache, and leaves maps of them in its list.

They are found by their contents. Nothing is known of how they were made, so the key of a transform would be a guess.
Ranks that have computed the same bytes thus share them, and any other rank keeps what it has computed.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from epochwise.cache.borrowing import is_dense, note
from epochwise.cache.store.budget import amount
from epochwise.cache.store.handle import Computed, Handle, StoredEntry, counts
from epochwise.cache.store.pages import release_free_memory
from epochwise.formats.codec import raw_bytes
from epochwise.utils.messages import collecting, warn
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import leaves_of, map_leaves

_SMALLEST = 2**10  # bytes of an array that is worth moving
_ALONE = 2**20  # A smaller array shares its entry with others, because each entry takes a map and whole pages.
_TOGETHER = 2**23


def move(entries: list[Any], records: object, handle: Handle) -> None:
    """`records` are what the entries were made of. An array that they hold too would not be freed, so it stays."""
    holders = {id(each): _address(each) for each in leaves_of((entries, records)) if _is_movable(each)}
    users = Counter(holders.values())
    kept = set(map(id, leaves_of(records)))
    free = {number for number, address in holders.items() if users[address] == 1 and number not in kept}
    left = 0
    for indices in _runs(entries, free):
        arrays = {id(each): each for index in indices for each in leaves_of(entries[index]) if id(each) in free}
        free -= arrays.keys()  # Once they are freed, other objects may get their ids.
        small = [each for each in arrays.values() if _bare(each).nbytes < _ALONE]
        moved: dict[int, object] = {}
        for group in (small, *([each] for each in arrays.values() if _bare(each).nbytes >= _ALONE)):
            moved |= _stored(group, handle, is_alone=group is not small) if group else {}
        left += sum(_bare(each).nbytes for number, each in arrays.items() if number not in moved)
        for index in indices:
            entries[index] = map_leaves(entries[index], lambda each: moved.get(id(each), each))  # noqa: B023
    release_free_memory()
    if left:
        warn(
            f"The shared cache is full or off, so {amount(left)} of a CacheDataset stay in this rank's own memory. "
            "To share them, make room in /dev/shm, or pass cache=epochwise.SharedCache(directory=...)."
        )


def _runs(entries: list[Any], free: set[int]) -> Iterator[range]:
    """Entries that move together. They are few, so that little is held twice meanwhile."""
    start = size = 0
    for index in range(len(entries)):
        size += sum(_bare(each).nbytes for each in leaves_of(entries[index]) if id(each) in free)
        if size >= _TOGETHER or index == len(entries) - 1:
            yield range(start, index + 1)
            start, size = index + 1, 0


def _stored(arrays: list[Any], handle: Handle, *, is_alone: bool) -> dict[int, object]:
    """By the id of each array, its twin in the cache. There are none if the cache is full."""
    values = list(map(_bare, arrays))
    contents = hashlib.sha256()
    for each in values:
        contents.update(f"{type(each).__name__} {each.dtype} {tuple(each.shape)}".encode())
        contents.update(raw_bytes(each).data if isinstance(each, torch.Tensor) else each.data)
    key = contents.digest()[:16]
    with collecting([]):  # The cache's own warning would speak of records that are loaded uncached.
        stored: Any = handle.fetch(key, lambda: Computed(values, key, {}))
    if (entry := counts.served) is None:
        return {}
    twins = {id(old): with_meta(new, old) for old, new in zip(arrays, stored)}
    if is_alone and is_dense(arrays[0]):
        note(twins[id(arrays[0])], functools.partial(_first_of, handle, entry))
    return dict(twins)


def _first_of(handle: Handle, entry: StoredEntry) -> torch.Tensor | None:
    values: Any = handle.peek(entry)
    return values and values[0]


def _is_movable(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= _SMALLEST and value.dtype.kind in "biufc" and value.flags.c_contiguous
    return is_dense(value) and plain(value).nbytes >= _SMALLEST


def _bare(array: Any) -> Any:
    return plain(array) if isinstance(array, torch.Tensor) else array


def _address(array: Any) -> int:
    return plain(array).untyped_storage().data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
