"""Chooses the workers for a pass, and keeps persistent ones for as long as their copy of the data is current."""

import os
import weakref
from dataclasses import replace
from typing import Any

import torch
from monai.data import SmartCacheDataset, get_track_meta
from monai.transforms import Orientation, Spacing, Transform
from torch.utils.data import Dataset

from epochwise.basics.messages import warn
from epochwise.basics.walk import reachable
from epochwise.cache.pipeline import is_sequence, targets_accelerator
from epochwise.cache.transform import CachedTransform
from epochwise.loading.device import DeviceMemory, DeviceStage
from epochwise.loading.job import Job
from epochwise.loading.plan import Plan
from epochwise.loading.processes import ProcessWorkers
from epochwise.loading.threads import ThreadWorkers
from epochwise.loading.workers import Workers
from epochwise.sources.kinds import Load, Opaque, Sharded
from epochwise.sources.recipe import Recipe

_crews: "weakref.WeakSet[Crew]" = weakref.WeakSet()
_parents_workers: list[Workers] = []


class Crew:
    """The workers of one engine or loader, across its passes."""

    def __init__(self, device_bytes: int = 0) -> None:
        self.memory = DeviceMemory(device_bytes) if device_bytes else None
        self._workers: Workers | None = None
        self._version: Any = None
        _crews.add(self)

    def hire(self, data: Any, recipe: Recipe, plan: Plan) -> Workers:
        """`data` is the loader that `recipe` was read from."""
        _check_tracking(recipe)
        version = (data, _version(recipe)) if recipe.options.get("persistent_workers") else None
        if self._workers is None or not self._workers.lasting or version != self._version:
            self.dismiss()
            self._workers, self._version = self._new_workers(recipe, plan), version
            # An engine is freed by the cycle collector, which would close the workers' queues before the workers.
            self._close = weakref.finalize(self, _close_in, os.getpid(), self._workers)
        return self._workers

    def pass_ended(self) -> None:
        if self._workers is not None and not self._workers.lasting:
            self.dismiss()

    def dismiss(self) -> None:
        if self._workers is not None:
            self._workers = None
            self._close()

    def _new_workers(self, recipe: Recipe, plan: Plan) -> Workers:
        source, count = recipe.source, recipe.workers
        load, stage = source.load, None
        opaque = isinstance(source, Opaque)
        if (count or self.memory) and targets_accelerator(source.dataset if opaque else load):
            stage = DeviceStage(keep=self.memory is not None)
            if opaque or (load := stage.cut(load)) is None:
                if count:
                    warn(
                        f"{type(source.dataset).__name__} runs a transform for an accelerator where epochwise cannot "
                        "cut it off, so it is loaded without workers. To keep them, put the transforms on a MONAI "
                        "Dataset, a SharedCacheDataset or a Stream."
                    )
                load, stage, count = source.load, None, 0
        batched = recipe.batch_size is not None or recipe.grouped
        job = Job(load, source.dataset, recipe.collate, batched=batched, stage=stage)
        job.key = plan.key if opaque else None
        job.shards = replace(source, load=None) if isinstance(source, Sharded) else None
        if count == 0:
            return Workers(job)
        if recipe.threads:
            # Threads cannot each have a `get_worker_info()`, by which an opaque dataset would split itself.
            return ThreadWorkers(job, 1 if opaque else count, recipe.options["prefetch_factor"] or 1)
        options = dict(recipe.options)
        if plan.seeded:  # the workers' base seed must not come out of the training process's generator
            options["generator"] = torch.Generator().manual_seed(plan.pass_seed)
        return ProcessWorkers(job, count, options)


def _close_in(pid: int, workers: Workers) -> None:
    if os.getpid() == pid:
        workers.close()
    else:
        _parents_workers.append(workers)  # freeing them here would try to shut them down


def dismiss_all() -> None:
    """Forked workers hold copies of this process's sockets, which would keep other ranks waiting."""
    for crew in list(_crews):
        crew.dismiss()


def _version(recipe: Recipe) -> list[Any]:
    """Changes when the records or transforms are no longer those that the workers were started with."""
    source = recipe.source
    version: list[Any] = [source.length, list(map(id, source.shards)) if isinstance(source, Sharded) else None]
    for thing in reachable(source.load):
        if isinstance(thing, SmartCacheDataset):
            version.append(object())  # it rotates in the training process
        elif isinstance(thing, CachedTransform):
            version.append(thing.configuration)
        elif isinstance(thing, Transform) and not is_sequence(thing):
            version.append(id(thing))
        elif isinstance(thing, Dataset | Load):
            for held in (vars(thing).get("data"), vars(thing).get("indices")):
                if isinstance(held, list | tuple):
                    version.append(hash(tuple(id(each) for each in held if not isinstance(each, Dataset | Load))))
                elif not isinstance(held, Dataset | Load):
                    version.append(id(held))
    return version


def _check_tracking(recipe: Recipe) -> None:
    if get_track_meta():
        return
    things = reachable((recipe.source.load, recipe.source.dataset))
    if needy := sorted({type(thing).__name__ for thing in things if isinstance(thing, Spacing | Orientation)}):
        warn(
            f"{' and '.join(needy)} need each image's affine, but set_track_meta(False) discards it, so they work on "
            "an identity affine and give other shapes and voxels. Call set_track_meta(True), and drop the metadata "
            "at the end of the pipeline with EnsureTyped(track_meta=False)."
        )
