"""`ServedEntry`: what the plan may ask about a record that has come out of the shared cache."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from epochwise.cache.store.handle import Handle, StoredEntry
from epochwise.cache.store.parts import PartReader
from epochwise.formats.codec import Damaged
from epochwise.plan.tail import Tail
from epochwise.utils.messages import EpochwiseError


@dataclass
class ServedEntry:
    handle: Handle
    entry: StoredEntry
    tail: Tail
    unread: dict[Hashable, np.ndarray]  # the volumes that are still on disk, and whose checksums are not yet compared
    reader: PartReader | None
    read_whole: Callable[[], object]  # It gives the record again, and computes it if the entry is damaged.

    def remember(self, fact: str, work_out: Callable[[], bytes]) -> bytes:
        return self.handle.keep(f"{self.entry} {fact}", work_out)

    def read_again(self) -> object:
        return self.handle.peek(self.entry, self.tail.cropped_first if self.unread else None)

    def load(self, views: Iterable[np.ndarray] | None = None) -> None:
        if self.reader is None or not self.unread:
            return
        try:
            self.reader.load(self.unread.values() if views is None else views)
        except Damaged:
            self._mend()
        if views is None:
            self.reader = None

    def _mend(self) -> None:
        """The crop has drawn already, so it cannot start again. The right voxels go into this private map instead."""
        self.reader = None
        right = self.tail.cropped_first(self.read_whole())
        for key, volume in self.unread.items():
            if key not in right or right[key].shape != volume.shape:
                raise EpochwiseError(
                    f"The cache in {self.handle.directory} held a damaged entry, and its record now gives another "
                    f"volume than one of shape {volume.shape}. Clear the cache, or give it a new version=."
                )
            np.copyto(volume, right[key], casting="unsafe")
