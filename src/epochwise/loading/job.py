"""The work of one worker, be it a process, a thread or the training process itself."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from monai.data import set_track_meta

from epochwise.cache.store.handle import counts
from epochwise.loading.collation import Collator
from epochwise.loading.device import DeviceStage
from epochwise.loading.items import ItemLoader
from epochwise.order.steps import Place
from epochwise.sources.epochs import datasets_with_epochs, set_epoch
from epochwise.sources.load import Loadable
from epochwise.sources.protocol import PassConfig
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import Collated, Fetched, Items, Result, Task, Whereabouts
from epochwise.utils.messages import collecting
from epochwise.utils.walk import replaced


class WorkerJob:
    """Runs tasks. It holds all that a worker needs, and is copied to it once. Readers see it as a `ReaderJob`."""

    def __init__(self, spec: LoaderSpec, config: PassConfig, load: Loadable, stage: DeviceStage | None) -> None:
        collates_late = stage is not None or spec.source.collates_late
        self.loader = ItemLoader(spec, load, skips=config.skips, collates_late=collates_late)
        self.collator = Collator(spec.collate, batched=spec.batched, is_late=collates_late)
        self.dataset = spec.source.dataset
        self.context = spec.source.for_workers(config)
        # Threads always need seeds, because their copies of a transform would all draw the same numbers.
        self.seeds_records = (config.split.seeded or spec.threads) and not spec.source.ready_made
        self.stage = stage  # If there is a stage, the training process finishes the records and collates them.
        self.pins = stage is None and bool(spec.options.get("pin_memory")) and torch.cuda.is_available()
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
        return replaced(self, loader=self.loader.for_thread(), collator=copy.copy(self.collator))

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
        return self.collator.assemble(items)

    def _result(self, task: Task) -> Result:
        # A persistent worker's copy of the dataset has not been told the new epoch.
        if task.epoch not in (None, self._epoch):
            self._epoch = task.epoch
            for dataset in datasets_with_epochs(self.load):
                set_epoch(dataset, task.epoch)
        if task.keys is not None:
            return Result(Fetched(self.fetch(task.keys, task.places, task.seed)))
        if task.reader is not None:
            self.reader = task.reader(self)
        return next(self.reader, None) or Result(ended=True)
