"""The work of one worker, be it a process, a thread or the training process itself."""

import contextlib
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import Any

from monai.data import get_track_meta, set_track_meta
from torch.utils.data import Subset

from epochwise.basics.messages import EpochwiseError, brief, collecting, summary
from epochwise.basics.walk import replaced
from epochwise.cache.handle import counts
from epochwise.cache.traces import release_traces
from epochwise.loading.device import DeviceStage
from epochwise.order.seeds import derive
from epochwise.ranks.lockstep import Batch
from epochwise.sources.kinds import Sharded
from epochwise.sources.seeding import RecordSeeder


@dataclass
class Task:
    """Either keys to load, or a request for the next batch of the worker's own reader."""

    keys: list[Any] | None = None
    seeds: list[int] | None = None
    reader: Callable[["Job"], Iterator["Result"]] | None = None  # starts a new pass
    held: list[bytes] = field(default_factory=list)  # newly kept on the device
    track_meta: bool = field(default_factory=get_track_meta)


@dataclass
class Result:
    batch: Batch = field(default_factory=Batch)
    ended: bool = False  # this worker's reader has no more
    dropped: int = 0
    sample: str | None = None  # stands for a reader's first records
    notes: list[str] = field(default_factory=list)
    error: BaseException | None = None


class RecordFailed(Exception):
    """Says which of a task's keys failed. The training process knows which record that is."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.index = index


def load_error(what: Any, cause: BaseException) -> EpochwiseError:
    error = EpochwiseError(f"Loading {what} failed. {summary(cause)}")
    error.__cause__ = cause
    return error


class Job:
    """Holds all that a worker needs, and is copied to it once."""

    def __init__(self, load: Any, dataset: Any, collate: Any, *, batched: bool, stage: DeviceStage | None) -> None:
        self.load = load
        self.dataset = dataset
        self.stage = stage  # with one, the training process finishes the records and collates them
        self.shards: Sharded | None = None
        self.key: Callable[[Any], Any] | None = None  # only for an opaque dataset, whose items the worker sees
        self.marks: MutableSequence[int] = [0, 0]  # where it is, for stall reports
        self.in_thread = False
        self.copied = False  # its transforms are copies, with other ids than the user's
        self.stopping = False
        self._collate = collate
        self._batched = batched
        self._seeder: RecordSeeder | None = None
        self._reader: Iterator[Result] = iter(())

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

    def fetch(self, keys: list[Any], seeds: list[int] | None) -> Batch:
        if not keys:
            return Batch()
        if self.stage is not None:
            self.stage.seeder = self.seeder if seeds else None
        with self.seeder.active() if seeds else contextlib.nullcontext():
            return self.assemble(self._items(keys, seeds))

    def assemble(self, items: list[Any]) -> Batch:
        if self.copied:
            release_traces(items)
        return Batch(items if self.stage else self.collate(items), loaded=True)

    def collate(self, items: list[Any]) -> Any:
        data = items if self._batched else items[0]
        try:
            return data if self._collate is None else self._collate(data)
        except Exception as error:
            raise EpochwiseError(f"collate_fn failed on {brief(data)}. {summary(error)}") from error

    def _result(self, task: Task) -> Result:
        if task.keys is not None:
            return Result(self.fetch(task.keys, task.seeds))
        if task.reader is not None:
            self._reader = task.reader(self)
        return next(self._reader, None) or Result(ended=True)

    def _items(self, keys: list[Any], seeds: list[int] | None) -> list[Any]:
        at_once = self._batched and _fetches_batches(self.load)
        items = []
        for index, key in enumerate(keys):
            if self.stopping:
                raise EpochwiseError("The loader was closed.")
            self.marks[0] = index
            if seeds:
                self.seeder.seed(seeds[index])
            try:
                if at_once:
                    return self.load.__getitems__(keys)
                items.append(self.load[key])
            except Exception as error:
                raise RecordFailed(index) from error
        return items


def seeds_for(seed: int, *parts: tuple[int, ...]) -> list[int]:
    return [derive(seed, *part) for part in parts]


def _fetches_batches(dataset: Any) -> bool:
    return (
        _fetches_batches(dataset.dataset) if type(dataset) is Subset else bool(getattr(dataset, "__getitems__", None))
    )
