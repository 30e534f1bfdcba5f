"""Reads and checks only those blocks of a large entry on disk that a crop covers."""

import contextlib
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from epochwise.cache.store.pages import absent, read_ahead
from epochwise.formats.codec import BLOCK, block_count, check_blocks, sums_of


class Ledger:
    """Which blocks of an entry the job has checked. Processes may overwrite each other, which only repeats a check."""

    def __init__(self, folder: str | None, key: bytes, edition: bytes, blocks: int) -> None:
        self._path = None if folder is None else Path(folder, f"{key.hex()}.checked")
        self._edition = edition
        self.checked = np.zeros(blocks, bool)
        with contextlib.suppress(OSError):
            if self._path is not None and (stored := self._path.read_bytes()).startswith(edition):
                self.checked = np.unpackbits(np.frombuffer(stored, np.uint8)[len(edition) :], count=blocks).view(bool)

    def save(self) -> None:
        if self._path is None:
            return
        part = self._path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            part.write_bytes(self._edition + np.packbits(self.checked).tobytes())
            part.replace(self._path)
        except OSError:
            with contextlib.suppress(OSError):
                part.unlink()


class PartReader:
    """`entry` is a map of an entry with a checksum for each block. Without a ledger, all of it has been checked."""

    def __init__(self, entry: np.ndarray, ledger: Ledger | None) -> None:
        self._entry = entry
        self._address = entry.ctypes.data
        self._ledger = ledger

    @property
    def stays_in_memory(self) -> bool:
        """Whether the job has read a good part of the entry, and none of that has had to leave the memory."""
        if self._ledger is None or 4 * np.count_nonzero(self._ledger.checked) < len(self._ledger.checked):
            return False
        return not absent(self._address, np.flatnonzero(self._ledger.checked) * BLOCK).any()

    def load(self, views: Iterable[np.ndarray]) -> None:
        """Have these views read and checked, as far as they are views of the entry. It raises `Damaged`."""
        needs = list(map(self._blocks_of, filter(self._holds, views)))
        ledger, is_new = self._ledger, False
        for blocks in needs:  # All are asked for before the first is waited for, so that the disk has work.
            if ledger is not None and not ledger.checked[blocks].all():
                sums = sums_of(self._entry, blocks[0], blocks[-1] + 1)
                read_ahead(sums.ctypes.data, sums.size)
            for first, stop in _runs(blocks[absent(self._address, blocks * BLOCK)]):
                read_ahead(self._address + first * BLOCK, (stop - first) * BLOCK)
        if ledger is None:
            return
        for blocks in needs:
            for first, stop in _runs(blocks[~ledger.checked[blocks]]):
                check_blocks(self._entry, first, stop)
                ledger.checked[first:stop] = is_new = True
        if is_new:
            ledger.save()

    def load_all_but(self, arrays: Iterable[np.ndarray]) -> None:
        """`arrays` are whole arrays of the entry."""
        spans = sorted((each.ctypes.data - self._address, each.nbytes) for each in arrays if self._holds(each))
        edges = [
            0,
            *(edge for start, size in spans for edge in (start, start + size)),
            block_count(self._entry) * BLOCK,
        ]
        self.load(self._entry[start:stop] for start, stop in zip(edges[::2], edges[1::2]))

    def _holds(self, view: np.ndarray) -> bool:
        return view.size > 0 and 0 <= view.ctypes.data - self._address < self._entry.size

    def _blocks_of(self, view: np.ndarray) -> np.ndarray:
        """The numbers of the blocks that hold the view, in rising order, some of them twice."""
        starts, length = np.array([view.ctypes.data - self._address]), view.itemsize
        for size, stride in zip(view.shape[::-1], view.strides[::-1]):
            if len(starts) == 1 and stride - length < BLOCK:  # No gap between its rows can hold a block.
                length += (size - 1) * stride
            else:
                starts = (np.arange(size)[:, None] * stride + starts).ravel()
        first, last = starts // BLOCK, (starts + length - 1) // BLOCK
        return np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None]).ravel()


def _runs(blocks: np.ndarray) -> Iterator[tuple[int, int]]:
    if len(blocks):
        ends = np.flatnonzero(np.diff(blocks) > 1)
        yield from zip(blocks[np.r_[0, ends + 1]].tolist(), (blocks[np.r_[ends, -1]] + 1).tolist())
