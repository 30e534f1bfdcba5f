"""The work of one worker, be it a process, a thread or the training process itself."""

import contextlib
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.data import get_track_meta, set_track_meta
from torch.utils.data import Subset

from epochwise.cache.store.handle import counts
from epochwise.cache.traces import release_traces
from epochwise.loading.buffers import Buffers
from epochwise.loading.collation import Collator
from epochwise.loading.device import DeviceStage
from epochwise.order.seeds import derive
from epochwise.order.steps import Batch, Place
from epochwise.sources.epochs import datasets_with_epochs
from epochwise.sources.load import Load
from epochwise.sources.protocol import RecordFailed, Result, Task
from epochwise.sources.seeding import RecordSeeder
from epochwise.sources.spec import LoaderSpec
from epochwise.utils.batches import STACKING_COLLATES, is_count_unclear
from epochwise.utils.messages import EpochwiseError, collecting, is_skippable, summary, warn
from epochwise.utils.walk import leaves_of, replaced

TRACK_META_RACE = (
    "set_track_meta is one flag for all threads, and it is changed while loader threads run, so a volume may miss its "
    "affine and its resampling. Do not call it in a transform: end the pipeline with EnsureTyped(track_meta=False)."
)


@dataclass
class Skipped:
    """Stands for an item that failed to load."""

    why: str


class Job:
    """Holds all that a worker needs, and is copied to it once."""

    def __init__(self, spec: LoaderSpec, load: Any, context: Any, stage: DeviceStage | None, *, skips: bool) -> None:
        self.skips, self.collates_late = skips, stage is not None or spec.source.collates_late
        self.load, self.dataset, self.context = load, spec.source.dataset, context
        self.stage = stage  # with one, the training process finishes the records and collates them
        self.marks: MutableSequence[int] = [0, 0]  # where it is, for stall reports
        self.buffers = Buffers()
        self.in_thread = False
        self.copied = False  # its transforms are copies, with other ids than the user's
        self.stopping = False
        self.reader: Iterator[Result] = iter(())
        self._collate, self._collator = spec.collate, Collator(spec.collate, batched=spec.batched)
        self._seeder: RecordSeeder | None = None
        self._epoch, self._track_meta = spec.epoch, get_track_meta()
        self._lean = (
            type(load) is Load and spec.batched and spec.collate in STACKING_COLLATES and not self.collates_late
        )
        self._at_once, self._draws = spec.batched and _fetches_batches(load), False

    @property
    def seeder(self) -> RecordSeeder:
        if self._seeder is None:  # late, because a `worker_init_fn` may change the pipeline
            self._seeder = RecordSeeder((self.load, self._collate), use_globals=not self.in_thread)
        return self._seeder

    def for_thread(self) -> "Job":
        return replaced(self, in_thread=True, marks=[0, 0], _seeder=None)

    def run(self, task: Task) -> Result:
        if not self.in_thread:
            set_track_meta(task.track_meta)  # a spawned worker starts with it on, whatever the user chose
        if self.stage is not None:
            self.stage.held_keys.update(task.held)
        self._track_meta = task.track_meta
        notes: list[str] = []
        hits, misses = counts.hits, counts.misses
        try:
            with collecting(notes):
                result = self._result(task)
        except Exception as error:
            result = Result(error=error)
        result.notes = notes
        result.batch.hits, result.batch.misses = counts.hits - hits, counts.misses - misses
        return result

    def fetch(self, keys: list[Any], places: Sequence[Place], seed: int | None) -> Batch:
        if self.stage is not None:
            self.stage.seeder = None if seed is None else self.seeder
        if seed is None or not keys:
            return self.assemble(self._items(keys, places, None) if keys else [])
        with self.seeder.active():
            return self.assemble(self._items(keys, places, seed))

    def items(self, keys: list[Any], places: Sequence[Place], seed: int) -> list[Any]:
        with self.seeder.active():
            return [
                self._item(key, at, derive(seed, *places[at]), self.load.__getitem__) for at, key in enumerate(keys)
            ]

    def assemble(self, items: list[Any]) -> Batch:
        if self.copied:
            release_traces(items)
        if not len(items):
            return Batch()
        batch = Batch(items, loaded=True, records=len(items))
        return batch if self.collates_late else self.collate(batch)

    def collate(self, batch: Batch) -> Batch:
        """Turn the batch's list of items into its data."""
        items, kept = batch.data, range(len(batch.data))
        if self.skips and isinstance(items, list):
            batch.failures = {index: item.why for index, item in enumerate(items) if isinstance(item, Skipped)}
        rows = [index for index in kept if index not in batch.failures] if batch.failures else kept
        items = [items[index] for index in rows] if batch.failures else items
        try:
            batch.data, batch.rows = self._collator.collate(items, self.buffers) if rows else (None, ())
        except Exception as error:
            cause = EpochwiseError(f"They could not be collated by collate_fn. {summary(error)}")
            cause.__cause__ = error
            raise RecordFailed(*rows) from cause
        batch.unclear = is_count_unclear(batch.data, len(batch.rows), len(items))
        batch.rows = [rows[row] for row in batch.rows] if batch.failures else batch.rows
        batch.records, batch.loaded = len(set(batch.rows)), bool(batch.rows)
        return batch

    def guarded(self, index: int, fetch: Callable[..., Any], *args: Any) -> Any:
        """The item, or what stands for it if it fails and may be skipped."""
        try:
            return fetch(*args)
        except Exception as error:
            if self.skips and is_skippable(error):
                return Skipped(summary(error))
            raise RecordFailed(index) from error

    def _result(self, task: Task) -> Result:
        if task.epoch not in (None, self._epoch):  # a persistent worker's copy has not heard of it
            self._epoch = task.epoch
            for dataset in datasets_with_epochs(self.load):
                dataset.set_epoch(task.epoch)
        if task.keys is not None:
            return Result(self.fetch(task.keys, task.places, task.seed))
        if task.reader is not None:
            self.reader = task.reader(self)
        return next(self.reader, None) or Result(ended=True)

    def _items(self, keys: list[Any], places: Sequence[Place], seed: int | None) -> list[Any]:
        seeds: list[int | None] = [None if seed is None else derive(seed, *place) for place in places]
        if not self._at_once:
            fetch = self.load.lean if self._lean else self.load.__getitem__
            return [self._item(key, index, seeds[index], fetch) for index, key in enumerate(keys)]
        # `__getitems__` may do more than save time, such as pad a batch. So it is split only if it draws or fails.
        with contextlib.suppress(RecordFailed):
            if not self._draws:
                whole = self._item(keys, 0, seeds[0], self.load.__getitems__)
                self._draws = seeds[0] is not None and self.seeder.has_drawn(seeds[0])
                if not self._draws and not isinstance(whole, Skipped):
                    return whole
        parts = [self._item([key], index, seeds[index], self.load.__getitems__) for index, key in enumerate(keys)]
        parts = [[part] if isinstance(part, Skipped) else part for part in parts]
        items = [part[0] for part in parts if isinstance(part, list) and len(part) == 1]
        if len(items) == len(keys) and (_fit_together(items) or self._collate not in STACKING_COLLATES):
            return items
        return self._item(keys, 0, seeds[0], self.load.__getitems__)

    def _item(self, key: Any, index: int, seed: int | None, fetch: Callable[[Any], Any]) -> Any:
        if self.stopping:
            raise EpochwiseError("The loader was closed.")
        self.marks[0] = index
        if seed is not None:
            self.seeder.seed(seed)
        item = self.guarded(index, fetch, key)
        if self.in_thread and get_track_meta() != self._track_meta:
            warn(TRACK_META_RACE)
        return item


def _fit_together(items: Any) -> bool:
    return (
        len({tuple(np.shape(leaf) for leaf in leaves_of(item)) for item in items if not isinstance(item, Skipped)}) <= 1
    )


def _fetches_batches(data: Any) -> bool:
    return _fetches_batches(data.dataset) if type(data) is Subset else bool(getattr(data, "__getitems__", None))
