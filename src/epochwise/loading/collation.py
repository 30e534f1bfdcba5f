"""Runs the loader's `collate_fn` on the items that have loaded, and finds out which of them its batch holds."""

from collections.abc import Callable, Sequence

from epochwise.cache.crops.deferred import holder_of
from epochwise.cache.traces import release_traces
from epochwise.loading.buffers import Buffers
from epochwise.loading.items import Skipped
from epochwise.loading.stacking import collate_into
from epochwise.sources.tasks import Collated, Items, RecordFailed
from epochwise.utils import shortcuts
from epochwise.utils.batches import STACKING_COLLATES, Samples, samples_of, samples_of_ready_made
from epochwise.utils.messages import EpochwiseError, summary
from epochwise.utils.walk import map_leaves


class Collator:
    def __init__(self, function: Callable[[object], object] | None, *, batched: bool, is_late: bool) -> None:
        self.buffers = Buffers()
        self.transforms_are_copies = False  # If so, their ids in MONAI's traces would not match the user's transforms.
        self._function = function
        self._batched = batched  # If not, each item is a whole batch.
        self._is_late = is_late

    def assemble(self, items: Sequence[object]) -> Items | Collated:
        """Collate the items in the worker, unless that is left to the training process."""
        if self.transforms_are_copies:
            release_traces(map_leaves(items, holder_of))
        if not len(items):
            return Collated()
        return Items(items) if self._is_late else self.collate(items)

    def collate(self, items: Sequence[object]) -> Collated:
        failures = {}
        if isinstance(items, list):  # `__getitems__` may return anything.
            failures = {index: item.why for index, item in enumerate(items) if isinstance(item, Skipped)}
        kept = [index for index in range(len(items)) if index not in failures]
        if failures:
            items = [items[index] for index in kept]
        if not kept or (self._batched and all(item is None for item in items)):
            return Collated(failures=failures)
        try:
            data, samples = self._batch_of(items)
        except Exception as error:
            cause = EpochwiseError(f"They could not be collated by collate_fn. {summary(error)}{self._remedy()}")
            cause.__cause__ = error
            raise RecordFailed(*kept) from cause
        rows = [kept[row] for row in samples.rows] if failures else samples.rows
        return Collated(data, rows, samples.unclear, failures)

    def _batch_of(self, items: Sequence[object]) -> tuple[object, Samples]:
        function = self._function
        if not self._batched:
            data = items[0] if function is None else function(items[0])
            return data, samples_of_ready_made(data)
        if function in STACKING_COLLATES and type(items) is list:
            data, rows = collate_into(self.buffers if shortcuts.is_on("batch_buffers") else None, function, items)
            return data, Samples(rows)
        data = items if function is None else function(items)
        return data, samples_of(items, data)

    def _remedy(self) -> str:
        if self._function in STACKING_COLLATES or not self._batched:
            return ""
        return "\nIf collate_fn leaves out bad items, let it return None when no item is left."
