"""Seeded shuffles. They use `random.random` and numpy's `RandomState`, whose sequences are stable across versions."""

from collections.abc import Iterable, Iterator
from random import Random
from typing import TypeVar

import numpy as np

T = TypeVar("T")
_CHUNK = 4096


def buffered(records: Iterable[T], size: int, seed: int) -> Iterator[T]:
    """Shuffle through a buffer of `size` records. The order depends on positions only, never on contents."""
    if size < 2:
        yield from records
        return
    draw = Random(seed).random
    buffer: list[T] = []
    for record in records:
        if len(buffer) < size:
            buffer.append(record)
            continue
        slot = int(draw() * size)
        chosen, buffer[slot] = buffer[slot], record
        yield chosen
    while buffer:
        slot = int(draw() * len(buffer))
        buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
        yield buffer.pop()


def permutation(length: int, seed: int) -> Iterator[int]:
    """A full shuffle of `range(length)`, at 8 bytes a record."""
    order = np.random.RandomState([seed >> 32, seed % 2**32]).permutation(length)
    for start in range(0, length, _CHUNK):
        yield from order[start : start + _CHUNK].tolist()
