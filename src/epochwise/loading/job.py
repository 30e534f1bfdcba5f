"""The work of one worker, be it a process, a thread or the training process itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from monai.data import set_track_meta

from epochwise.cache.store.handle import counts
from epochwise.loading.buffers import Buffers
from epochwise.loading.device import DeviceStage
from epochwise.loading.items import ItemLoader, Skipped
from epochwise.loading.stacking import collate_into
from epochwise.order.steps import Place
from epochwise.plan.tail import Delivery
from epochwise.plan.volume import Volume
from epochwise.sources.epochs import datasets_with_epochs, set_epoch
from epochwise.sources.load import Loadable
from epochwise.sources.protocol import PassConfig
from epochwise.sources.rewire import delivering
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import Collated, Fetched, Items, RecordFailed, Result, Task, Whereabouts
from epochwise.utils import shortcuts
from epochwise.utils.batches import STACKING_COLLATES, Samples, samples_of, samples_of_ready_made
from epochwise.utils.messages import EpochwiseError, collecting, summary
from epochwise.utils.pipeline import targets_accelerator
from epochwise.utils.tensors import release_traces
from epochwise.utils.walk import map_leaves, replaced


class WorkerJob:
    """Runs tasks. It holds all that a worker needs, and is copied to it once. Readers see it as a `ReaderJob`."""

    def __init__(self, spec: LoaderSpec, config: PassConfig, load: Loadable, stage: DeviceStage | None) -> None:
        self._collates_late = stage is not None or spec.source.collates_late
        self.delivery = Delivery.TENSORS  # of the items to `collate_fn`
        if spec.batched and spec.collate in STACKING_COLLATES:
            self.delivery = Delivery.PLANS if spec.device is None else Delivery.FOR_DEVICE
            load = load if self._collates_late else delivering(load, self.delivery)
        self.may_ship = stage is not None or targets_accelerator(load)  # even if no device has been asked for
        self.loader = ItemLoader(spec, load, skips=config.skips)
        self.collator = Collator(spec.collate, spec.device, batched=spec.batched)
        self.transforms_are_copies = False  # If so, their ids in MONAI's traces would not match the user's transforms.
        self.dataset = spec.source.dataset
        self.context = spec.source.for_workers(config)
        # Threads always need seeds, because their copies of a transform would all draw the same numbers.
        self.seeds_records = (config.split.seeded or spec.threads) and not spec.source.ready_made
        self.stage = stage  # If there is a stage, the training process finishes the records and collates them.
        asks = spec.options.get("pin_memory") if spec.device is None else spec.device.type == "cuda"
        self.pins = stage is None and bool(asks) and torch.cuda.is_available()
        self.reader: Iterator[Result] = iter(())
        self.last_fetch: Task | None = None  # kept only in a thread
        self._epoch = spec.epoch

    @property
    def load(self) -> Loadable:
        return self.loader.load

    @property
    def in_thread(self) -> bool:
        return self.loader.in_thread

    @property
    def whereabouts(self) -> Whereabouts:
        return self.loader.whereabouts

    def for_thread(self) -> "WorkerJob":
        return replaced(self, loader=self.loader.for_thread())

    def run(self, task: Task) -> Result:
        if not self.loader.is_one_of_threads:
            set_track_meta(task.track_meta)  # A spawned worker starts with tracking on, whatever the user chose.
        if self.stage is not None:
            self.stage.keys_on_device.update(task.keys_on_device)
        self.loader.track_meta = task.track_meta
        notes: list[str] = []
        hits, misses = counts.hits, counts.misses
        try:
            with collecting(notes):
                result = self._result(task)
        except Exception as error:
            result = Result(error=error)
        hits, misses = counts.hits - hits, counts.misses - misses
        if hits or misses:
            result.fetched = replace(result.fetched, hits=hits, misses=misses)
        result.notes = notes
        return result

    def fetch(self, keys: Sequence[object], places: Sequence[Place], seed: int) -> Items | Collated:
        self.last_fetch = Task(keys, places, seed) if self.in_thread else None
        if self.stage is not None:
            self.stage.seeder = self.loader.seeder if self.seeds_records else None
        if not keys:
            return Collated()
        if not self.seeds_records:
            return self.assemble(self.loader.for_batch(keys, places, None))
        with self.loader.seeder.active():
            return self.assemble(self.loader.for_batch(keys, places, seed))

    def assemble(self, items: Sequence[object]) -> Items | Collated:
        """Collate the items in the worker, unless that is left to the training process."""
        if self.transforms_are_copies:
            release_traces(map_leaves(items, lambda each: each.traces if type(each) is Volume else each))
        if not len(items):
            return Collated()
        return Items(items) if self._collates_late else self.collator.collate(items)

    def _result(self, task: Task) -> Result:
        # A persistent worker's copy of the dataset has not been told the new epoch.
        if task.epoch not in (None, self._epoch):
            self._epoch = task.epoch
            # The load lacks a dataset that was taken apart, and a stream's copy lacks its source.
            for dataset in datasets_with_epochs((self.dataset, self.load)):
                set_epoch(dataset, task.epoch)
        if task.keys is not None:
            return Result(Fetched(self.fetch(task.keys, task.places, task.seed)))
        if task.reader is not None:
            self.reader = task.reader(self)
        return next(self.reader, None) or Result(ended=True)


class Collator:
    """Runs the loader's `collate_fn` on the items that have loaded, and finds out which of them its batch holds."""

    def __init__(
        self, function: Callable[[object], object] | None, device: torch.device | None, *, batched: bool
    ) -> None:
        self.buffers = Buffers()
        self._function = function
        self._device = device
        self._batched = batched  # If not, each item is a whole batch.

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
            buffers = self.buffers if shortcuts.is_on("batch_buffers") else None
            data, rows = collate_into(buffers, function, items, self._device)
            return data, Samples(rows)
        data = items if function is None else function(items)
        return data, samples_of(items, data)

    def _remedy(self) -> str:
        if self._function in STACKING_COLLATES or not self._batched:
            return ""
        return "\nIf collate_fn leaves out bad items, let it return None when no item is left."
