"""Chooses the workers for a pass, and keeps persistent ones for as long as their copy of the data is current."""

import functools
import itertools
import multiprocessing.util
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from monai.data import SmartCacheDataset
from monai.transforms import Transform
from torch.utils.data import Dataset

from epochwise.cache.tracking import differs
from epochwise.cache.transform import CachedTransform
from epochwise.loading.buffers import Buffers
from epochwise.loading.device import DeviceMemory, DeviceStage
from epochwise.loading.job import WorkerJob
from epochwise.loading.pinning import PinnedBuffers
from epochwise.loading.processes import ProcessWorkers
from epochwise.loading.threads import ThreadWorkers
from epochwise.loading.workers import Workers
from epochwise.sources.load import Load
from epochwise.sources.protocol import PassConfig
from epochwise.sources.spec import LoaderSpec
from epochwise.utils.events import emit
from epochwise.utils.messages import warn
from epochwise.utils.pipeline import is_sequence, targets_accelerator
from epochwise.utils.walk import reachable

_pools: "weakref.WeakSet[WorkerPool]" = weakref.WeakSet()
_parents_workers: list[Workers] = []


@dataclass(frozen=True)
class LoadingBegins:
    spec: LoaderSpec


class WorkerPool:
    """The workers of one engine or loader, across its passes."""

    def __init__(self, device_bytes: int = 0) -> None:
        self.memory = DeviceMemory(device_bytes) if device_bytes else None
        self._workers: Workers | None = None
        self._version: object = None
        self._buffers = Buffers()  # kept here, so that they outlast a pass
        _pools.add(self)
        _close_at_exit(os.getpid())

    def acquire(self, spec: LoaderSpec, config: PassConfig) -> Workers:
        emit(LoadingBegins(spec))
        version = (spec.data, _version(spec)) if spec.options.get("persistent_workers") else None
        if self._workers is None or not self._workers.lasting or version != self._version:
            self.close()
            self._workers = self._new_workers(spec, config)
            self._version = version
            self._close = weakref.finalize(self, _close_in, os.getpid(), self._workers)
        return self._workers

    def release(self) -> None:
        """End a pass. Persistent workers stay, and others are closed."""
        if self._workers is not None and self._workers.lasting:
            self._workers.end_pass()
        else:
            self.close()

    def close(self) -> None:
        if self._workers is not None:
            self._workers = None
            self._close()

    def _new_workers(self, spec: LoaderSpec, config: PassConfig) -> Workers:
        source, count = spec.source, min(spec.workers, spec.source.most_workers(config.split))
        load, stage = source.load, None
        opaque = not source.separable
        if (count or self.memory) and targets_accelerator(source.dataset if opaque else load):
            stage = DeviceStage(keep=self.memory is not None)
            if not opaque and (head := stage.cut(load)) is not None:
                load = head
            else:
                count = min(count, 1) if spec.threads else 0  # a thread may use the device
                if spec.workers > count:
                    warn(
                        f"{type(source.dataset).__name__} runs a transform for an accelerator where epochwise cannot "
                        f"cut it off, so it is loaded without {'more ' * count}workers. To keep them, put the "
                        "transforms on a MONAI Dataset, a SharedCacheDataset or a Stream."
                    )
                stage = None
        if spec.threads and any(differs(each.track_meta) for each in reachable(load) if type(each) is CachedTransform):
            count = 0  # The cached part changes MONAI's flag while it runs, and all threads share that flag.
        job = WorkerJob(spec, config, load, stage)
        if count == 0 or spec.threads or (job.pins and source.collates_late):  # The training process collates.
            job.collator.buffers = PinnedBuffers() if job.pins else self._buffers
        if count == 0:
            return Workers(job)
        if spec.threads:
            # Threads cannot each have a `get_worker_info()`, by which an opaque dataset would split itself.
            prefetch = spec.options["prefetch_factor"] or 1
            # It also draws as it iterates, and so do transforms on a device, in ways that cannot be tried out.
            takes_turns = opaque or (stage is None and targets_accelerator(load))
            return ThreadWorkers(job, 1 if opaque else count, prefetch, takes_turns=takes_turns)
        options = dict(spec.options)
        if config.split.seeded:  # The workers' base seed must not be drawn from the training process's generator.
            options["generator"] = torch.Generator().manual_seed(config.order.seed)
        return ProcessWorkers(job, count, options)


@functools.cache
def _close_at_exit(pid: int) -> None:
    """Close this process's pools before multiprocessing ends the workers, which torch would take for a crash."""
    multiprocessing.util.Finalize(None, close_all_pools, exitpriority=10)


def _close_in(pid: int, workers: Workers) -> None:
    if os.getpid() == pid:
        workers.close()
    else:
        # This is a forked child. Keep the workers referenced, as freeing them would try to shut them down.
        _parents_workers.append(workers)


def close_all_pools() -> None:
    """End all workers. Forked ones hold copies of this process's sockets, which would keep other ranks waiting."""
    for pool in list(_pools):
        pool.close()


def _version(spec: LoaderSpec) -> list[object]:
    """A value that changes when the records or transforms differ from those that the workers were started with."""
    source = spec.source
    version: list[object] = [source.version()]
    if spec.has_changed:
        version.append(object())  # A new object forces a restart.
    draws_here = targets_accelerator(source.load)  # Then this process's copies change as they draw.
    for thing in reachable(source.load):
        if isinstance(thing, SmartCacheDataset):
            version.append(object())  # Its cache rotates in the training process only, so the workers must restart.
        elif isinstance(thing, CachedTransform):
            version.append(thing.configuration)
        elif isinstance(thing, Transform) and not is_sequence(thing):
            version.append((id(thing), None if draws_here else _settings(thing)))
        elif isinstance(thing, Dataset | Load):
            for held in (vars(thing).get("data"), vars(thing).get("indices")):
                if isinstance(held, list | tuple):
                    version.append(None if held and isinstance(held[0], Dataset | Load) else _identities(held))
                elif not isinstance(held, Dataset | Load):
                    version.append(id(held))
    return version


def _settings(transform: Transform) -> list[object]:
    """Its attributes that are numbers or texts, such as a `prob` that the user raises from epoch to epoch."""
    values = (
        each for value in vars(transform).values() for each in (value if isinstance(value, tuple | list) else [value])
    )
    return [repr(each) for each in itertools.islice(values, 1024) if isinstance(each, int | float | str)]


def _identities(records: Sequence[object]) -> list[int]:
    return [hash(tuple(map(id, records[start : start + 4096]))) for start in range(0, len(records), 4096)]
