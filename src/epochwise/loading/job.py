"""The work of one worker, be it a process, a thread or the training process itself."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from monai.data import set_track_meta

from epochwise.cache.store.handle import counts
from epochwise.loading.assembly import Assembler
from epochwise.loading.device import DeviceStage
from epochwise.loading.heap import WorkerHeap
from epochwise.loading.items import ItemLoader
from epochwise.order.steps import Place
from epochwise.sources.epochs import datasets_with_epochs
from epochwise.sources.load import Loadable
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import Collated, Fetched, Items, Result, Task, Whereabouts
from epochwise.utils.messages import collecting
from epochwise.utils.walk import replaced


class Job:
    """Runs tasks. It holds all that a worker needs, and is copied to it once. Readers see it as a `ReaderJob`."""

    def __init__(
        self, spec: LoaderSpec, load: Loadable, context: object, stage: DeviceStage | None, *, skips: bool
    ) -> None:
        collates_late = stage is not None or spec.source.collates_late
        self.loader = ItemLoader(spec, load, skips=skips, collates_late=collates_late)
        self.assembler = Assembler(spec, skips=skips, collates_late=collates_late)
        self.dataset = spec.source.dataset
        self.context = context
        self.stage = stage  # If there is a stage, the training process finishes the records and collates them.
        self.pins = stage is None and bool(spec.options.get("pin_memory")) and torch.cuda.is_available()
        self.reader: Iterator[Result] = iter(())
        self.heap: WorkerHeap | None = None  # Only a worker process has one.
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

    def for_thread(self) -> "Job":
        return replaced(self, loader=self.loader.for_thread(), assembler=copy.copy(self.assembler))

    def run(self, task: Task) -> Result:
        if not self.in_thread:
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
        if self.heap is not None:
            self.heap.after_task(hits, misses)
        if hits or misses:
            result.fetched = replace(result.fetched, hits=hits, misses=misses)
        result.notes = notes
        return result

    def fetch(self, keys: Sequence[object], places: Sequence[Place], seed: int | None) -> Items | Collated:
        if self.stage is not None:
            self.stage.seeder = None if seed is None else self.loader.seeder
        if not keys:
            return Collated()
        if seed is None:
            return self.assemble(self.loader.for_batch(keys, places, None))
        with self.loader.seeder.active():
            return self.assemble(self.loader.for_batch(keys, places, seed))

    def items(self, keys: Sequence[object], places: Sequence[Place], seed: int) -> list[Any]:
        return self.loader.one_by_one(keys, places, seed)

    def assemble(self, items: list[Any]) -> Items | Collated:
        return self.assembler.assemble(items)

    def _result(self, task: Task) -> Result:
        # A persistent worker's copy of the dataset has not been told the new epoch.
        if task.epoch not in (None, self._epoch):
            self._epoch = task.epoch
            for dataset in datasets_with_epochs(self.load):
                dataset.set_epoch(task.epoch)
        if task.keys is not None:
            return Result(Fetched(self.fetch(task.keys, task.places, task.seed)))
        if task.reader is not None:
            self.reader = task.reader(self)
        return next(self.reader, None) or Result(ended=True)
