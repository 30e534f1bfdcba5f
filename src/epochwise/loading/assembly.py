"""Makes a batch of loaded items, without those that were skipped."""

from typing import Any

from epochwise.cache.traces import release_traces
from epochwise.loading.buffers import Buffers
from epochwise.loading.collation import Collator
from epochwise.loading.items import Skipped
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import Collated, Items, RecordFailed
from epochwise.utils.batches import is_count_unclear
from epochwise.utils.messages import EpochwiseError, summary


class Assembler:
    def __init__(self, spec: LoaderSpec, *, skips: bool, collates_late: bool) -> None:
        self.buffers = Buffers()
        self.transforms_are_copies = False  # If so, their ids in MONAI's traces would not match the user's transforms.
        self._skips = skips
        self._collates_late = collates_late
        self._collator = Collator(spec.collate, batched=spec.batched)

    def assemble(self, items: list[Any]) -> Items | Collated:
        """Collate the items in the worker, unless that is left to the training process."""
        if self.transforms_are_copies:
            release_traces(items)
        if not len(items):
            return Collated()
        return Items(items) if self._collates_late else self.collate(items)

    def collate(self, items: list[Any]) -> Collated:
        failures = {}
        if self._skips and isinstance(items, list):
            failures = {index: item.why for index, item in enumerate(items) if isinstance(item, Skipped)}
        kept = [index for index in range(len(items)) if index not in failures]
        if failures:
            items = [items[index] for index in kept]
        try:
            data, rows = self._collator.collate(items, self.buffers) if kept else (None, ())
        except Exception as error:
            cause = EpochwiseError(f"They could not be collated by collate_fn. {summary(error)}")
            cause.__cause__ = error
            raise RecordFailed(*kept) from cause
        unclear = is_count_unclear(data, len(rows), len(items))
        return Collated(data, [kept[row] for row in rows] if failures else rows, unclear, failures)
