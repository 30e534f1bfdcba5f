"""Takes apart whatever an engine is given: a loader, a dataset, or a plain iterable of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from monai.data import ThreadDataLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.sources.epochs import set_epoch
from epochwise.sources.indexed import records_in
from epochwise.sources.iterables import source_of_iterable
from epochwise.sources.load import Load
from epochwise.sources.protocol import Order, PassConfig, Serve, Source, Split
from epochwise.sources.samplers import Sampling, samplers_of
from epochwise.sources.scanned import Scanned
from epochwise.utils.batches import samples_of_ready_made
from epochwise.utils.generators import isolated
from epochwise.utils.messages import EpochwiseError, warn
from epochwise.utils.walk import inherits, leaves_of, length_of

_WATCHED = 2
_WORKER_OPTIONS = (
    *("pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)


class ThreadedLoader(DataLoader):
    """A loader whose `num_workers` are threads, and whose options epochwise can read like a `DataLoader`'s."""


@dataclass
class LoaderSpec:
    """A source, and the workers that make batches of its records."""

    data: object  # the loader or iterable that was taken apart
    source: Source
    batched: bool = False  # whether `collate` takes a list of items. If not, each key is a whole batch.
    collate: Callable[..., object] | None = None
    workers: int = 0
    threads: bool = False
    repeats: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # for the DataLoader that runs the workers
    epoch: int | None = None  # the number that epochwise has given to the datasets' `set_epoch`
    device: torch.device | None = None  # where the batches are to arrive
    following: PassConfig | None = None  # the pass that is likely to come next
    has_changed: bool = False  # whether the user has called it, which the copies of persistent workers have missed

    def steps(self, config: PassConfig) -> tuple[int | None, bool]:
        """The number of steps in a pass, and whether that number is exact."""
        steps, exact = self.source.steps(config.split, self.workers)
        return steps and steps * self.repeats, exact


def spec_of(data: Any, config: PassConfig, serve: Serve = lambda load: load) -> LoaderSpec:
    """Take `data` apart. Without `serve`, it uses no cache."""
    stock = any(inherits(data, kind, "__iter__", "_get_iterator") for kind in (DataLoader, ThreadDataLoader))
    if not stock and not isinstance(data, ThreadedLoader):
        if isinstance(data, IterableDataset):
            return LoaderSpec(data, source_of_iterable(data, serve, config.start).with_cache(serve))
        return LoaderSpec(data, _ready_made(data, config.split, serve))
    if isinstance(data.dataset, IterableDataset):
        source = source_of_iterable(data.dataset, serve, config.start)
        source = replace(source, batch_size=data.batch_size or 1, drop_last=data.drop_last)
    else:
        source = _sampled(data, config.split)
    spec = LoaderSpec(data, source.with_cache(serve), data.batch_sampler is not None, data.collate_fn, data.num_workers)
    spec.options = {name: getattr(data, name) for name in _WORKER_OPTIONS}
    _read_thread_options(data, spec)
    return spec


def _sampled(loader: Any, split: Split) -> Scanned:
    # A stock batch sampler only cuts its sampler's indices into batches, which epochwise does for all ranks.
    cutter = loader.batch_sampler if inherits(loader.batch_sampler, BatchSampler, "__iter__") else loader
    grouped = cutter is loader and loader.batch_sampler is not None
    sampling, records = Sampling(loader.batch_sampler if grouped else cutter.sampler, split), records_in(loader.dataset)
    return Scanned(
        load=loader.dataset,
        dataset=loader.dataset,
        length=sampling.length,
        batch_size=cutter.batch_size or 1,
        drop_last=cutter.drop_last,
        users_order=sampling.is_users,
        scan=sampling,
        record=records.find or (lambda index: index),
        indexed=True,
        generator=sampling.generator,
        grouped=grouped,
        size=_indices_in if loader.batch_sampler is None else None,
        kept=None if grouped else sampling.kept,
        hidden=records.hidden,
        rewritten=records.rewritten,
    )


def _ready_made(data: Any, split: Split, serve: Serve) -> Scanned:
    is_plain = isinstance(data, list | tuple | range | None)

    def scan(order: Order) -> Iterable[object]:
        if data is None:  # an engine may run without data
            return itertools.repeat(None)
        # A subclass of `DataLoader` that iterates in its own way may still have samplers.
        for each in (data, *(samplers_of(data) if isinstance(data, DataLoader) else ())):
            set_epoch(each, order.epoch)
        return data if is_plain else _kept_intact(isolated(data, order.seeds) if split.seeded else data, split)

    if data is not None:
        serve(data)  # This only warns that the data cannot be cached.
    return Scanned(
        load=Load(),
        length=length_of(data),
        users_order=not is_plain,
        scan=scan,
        iterator=data if isinstance(data, Iterator) else None,
        size=_size_of,
        ready_made=True,
    )


def _kept_intact(batches: Iterable[object], split: Split) -> Iterator[object]:
    """Batches are read ahead of their steps. Raise if that overwrites one at the start of a pass before it has run."""
    steps = 2 if split.ranks == 1 else 3  # how many `Lockstep` holds at a time
    rest = (batch for batch in batches)
    for _ in range(_WATCHED):
        first, before = None, _contents(None)
        for number, batch in enumerate(itertools.islice(rest, steps * split.share[1])):
            if _contents(first) != before:
                raise EpochwiseError(
                    "Batches are read ahead of their steps, so each needs memory of its own, but reading one has "
                    "changed an earlier one. Yield a copy of the buffer, as with batch.clone()."
                )
            yield batch
            first = batch if number == 0 else first
            before = _contents(first)
    first = batch = None
    yield from rest


def _contents(batch: object) -> str:
    data = (each for each in leaves_of(batch) if isinstance(each, torch.Tensor | np.ndarray | str | int | float))
    return Fingerprinter().text(list(data))


def _size_of(batch: object) -> int:
    return len(samples_of_ready_made(batch).rows)


def _indices_in(key: Any) -> int:
    """The number of records that a key stands for. With `batch_size=None`, the sampler may be a batch sampler."""
    return len(key) if isinstance(key, list) or getattr(key, "ndim", 0) > 0 else 1


def uses_processes(loader: object) -> bool:
    context = getattr(loader, "multiprocessing_context", None)
    threads = isinstance(loader, ThreadedLoader) or (context and context.get_start_method() == "processthread")
    return bool(getattr(loader, "num_workers", 0)) and not threads


def _read_thread_options(loader: DataLoader[object], spec: LoaderSpec) -> None:
    spec.threads = isinstance(loader, ThreadedLoader)
    if not isinstance(loader, ThreadDataLoader):
        return
    spec.repeats = loader.repeats
    if loader.repeats != 1:
        warn(
            f"With ThreadDataLoader(repeats={loader.repeats}) each batch runs {loader.repeats} steps in a row, and an "
            f"epoch holds every record, so it has {loader.repeats} times len(loader) steps. A stock engine stops at "
            "len(loader) steps, in the middle of the data."
        )
    if not uses_processes(loader):
        spec.threads = True
        spec.workers = max(loader.num_workers, 1)
        spec.options["prefetch_factor"] = max(loader.buffer_size, loader.prefetch_factor or 1)
