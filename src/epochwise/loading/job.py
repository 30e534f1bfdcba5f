"""The work of one worker, be it a process, a thread or the training process itself."""

import contextlib
from collections.abc import Iterator, MutableSequence, Sequence
from typing import Any

from monai.data import set_track_meta
from torch.utils.data import Subset

from epochwise.cache.store.handle import counts
from epochwise.cache.traces import release_traces
from epochwise.loading.device import DeviceStage
from epochwise.order.seeds import derive
from epochwise.order.steps import Batch, Place
from epochwise.sources.protocol import RecordFailed, Result, Task
from epochwise.sources.seeding import RecordSeeder
from epochwise.sources.spec import LoaderSpec
from epochwise.utils.batches import leading_size, sample_rows
from epochwise.utils.messages import EpochwiseError, brief, collecting, summary
from epochwise.utils.walk import replaced


class Job:
    """Holds all that a worker needs, and is copied to it once."""

    def __init__(self, spec: LoaderSpec, load: Any, context: Any, stage: DeviceStage | None) -> None:
        self.load, self.dataset, self.context = load, spec.source.dataset, context
        self.stage = stage  # with one, the training process finishes the records and collates them
        self.marks: MutableSequence[int] = [0, 0]  # where it is, for stall reports
        self.in_thread = False
        self.copied = False  # its transforms are copies, with other ids than the user's
        self.stopping = False
        self.reader: Iterator[Result] = iter(())
        self._collate, self._batched = spec.collate, spec.batched
        self._seeder: RecordSeeder | None = None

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
        with contextlib.nullcontext() if seed is None else self.seeder.active():
            return self.assemble(self._items(keys, places, seed) if keys else [])

    def assemble(self, items: list[Any]) -> Batch:
        if self.copied:
            release_traces(items)
        if not len(items):
            return Batch()
        batch = Batch(items, loaded=True, records=len(items))
        return batch if self.stage else self.collate(batch)

    def collate(self, batch: Batch) -> Batch:
        """Turn the batch's list of items into its data."""
        items = batch.data if self._batched else batch.data[0]
        try:
            batch.data = items if self._collate is None else self._collate(items)
        except Exception as error:
            raise EpochwiseError(f"collate_fn failed on {brief(items)}. {summary(error)}") from error
        batch.rows = sample_rows(items, batch.data) if self._batched else [0] * leading_size(batch.data)
        batch.records, batch.loaded = len(set(batch.rows)), bool(batch.rows)
        return batch

    def _result(self, task: Task) -> Result:
        if task.keys is not None:
            return Result(self.fetch(task.keys, task.places, task.seed))
        if task.reader is not None:
            self.reader = task.reader(self)
        return next(self.reader, None) or Result(ended=True)

    def _items(self, keys: list[Any], places: Sequence[Place], seed: int | None) -> list[Any]:
        at_once = self._batched and _fetches_batches(self.load)
        items = []
        for index, key in enumerate(keys):
            if self.stopping:
                raise EpochwiseError("The loader was closed.")
            self.marks[0] = index
            if seed is not None:
                self.seeder.seed(derive(seed, *places[index]))
            try:
                if at_once:
                    return self.load.__getitems__(keys)
                items.append(self.load[key])
            except Exception as error:
                raise RecordFailed(index) from error
        return items


def _fetches_batches(data: Any) -> bool:
    return _fetches_batches(data.dataset) if type(data) is Subset else bool(getattr(data, "__getitems__", None))
