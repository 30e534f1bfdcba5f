"""Takes apart whatever an engine is given: a loader, a dataset, or a plain iterable of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from monai.data import ThreadDataLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from epochwise.sources.indexed import inherits, record_finder
from epochwise.sources.iterables import source_of_iterable
from epochwise.sources.load import Load, Loadable
from epochwise.sources.own_order import names_the_world
from epochwise.sources.protocol import PassConfig, Source
from epochwise.sources.samplers import announce_epoch, generator_of, is_torchs_own, kept_by, seeded_order, undistributed
from epochwise.sources.scanned import Scanned
from epochwise.sources.scans import length_of, set_epoch, with_dataset_checks
from epochwise.utils.batches import leading_size
from epochwise.utils.generators import isolated
from epochwise.utils.messages import warn

_WORKER_OPTIONS = (
    *("pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)


class ThreadedLoader(DataLoader):
    """A loader whose `num_workers` are threads, and whose options epochwise can read like a `DataLoader`'s."""


@dataclass
class LoaderSpec:
    """A source, and how its records become batches."""

    data: object  # the loader or iterable that was taken apart
    source: Source
    batch_size: int | None = None  # None: each key is a whole batch
    batched: bool = False  # whether `collate` takes a list of items
    drop_last: bool = False
    collate: Callable[[Any], object] | None = None
    workers: int = 0
    threads: bool = False
    repeats: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # for the DataLoader that runs the workers
    epoch: int | None = None  # the number that the datasets' `set_epoch` has been given

    def configure(self, config: PassConfig) -> PassConfig:
        if config.has_own_order and config.seeds_by_names:
            config = replace(config, rank_seeds=not names_the_world(self.data))
        return replace(config, batch_size=self.batch_size or 1, drop_last=self.drop_last, threads=self.threads)

    def steps(self, config: PassConfig) -> tuple[int | None, bool]:
        """The number of steps in a pass, and whether that number is exact."""
        steps, exact = self.source.steps(self.configure(config), self.workers)
        return steps and steps * self.repeats, exact


def spec_of(data: Any, config: PassConfig, serve: Callable[[Any], Loadable]) -> LoaderSpec:
    """Take `data` apart. `serve` adds the cache to a load."""
    stock = any(inherits(data, kind, "__iter__", "_get_iterator") for kind in (DataLoader, ThreadDataLoader))
    if not stock and not isinstance(data, ThreadedLoader):
        bare = source_of_iterable(data, serve).with_cache(serve) if isinstance(data, IterableDataset) else None
        return LoaderSpec(data, bare or _ready_made(data, serve))
    spec = LoaderSpec(data, Source(Load()), data.batch_size, data.batch_sampler is not None, data.drop_last)
    spec.collate = data.collate_fn
    spec.workers = data.num_workers
    spec.options = {name: getattr(data, name) for name in _WORKER_OPTIONS}
    _read_thread_options(data, spec)
    if isinstance(data.dataset, IterableDataset):
        spec.source = source_of_iterable(data.dataset, serve).with_cache(serve)
        return spec
    sampler, grouped = data.sampler, False
    if inherits(data.batch_sampler, BatchSampler, "__iter__"):
        batches = data.batch_sampler
        sampler = batches.sampler
        spec.batch_size = batches.batch_size
        spec.drop_last = batches.drop_last
    elif data.batch_sampler is not None:
        sampler, grouped = data.batch_sampler, True
    source = _sampled(data.dataset, undistributed(sampler) if config.deal else sampler, config)
    kept = kept_by(sampler) if config.deal and not grouped else None
    size = None if spec.batched else _indices_in
    spec.source = replace(source, grouped=grouped, kept=kept, size=size).with_cache(serve)
    return spec


def _sampled(dataset: Any, sampler: Iterable[object], config: PassConfig) -> Scanned:
    def scan(config: PassConfig, seed: int) -> Iterable[object]:
        if config.seeded:
            return seeded_order(sampler, config.start.number, seed)
        if config.set_epochs:
            announce_epoch(sampler, config.start.number)
        return sampler

    find = record_finder(dataset) or (lambda index: index)
    generator = None if config.seeded else generator_of(sampler)
    source = Scanned(dataset, dataset, 0, length_of(sampler), scan, find, indexed=True, generator=generator)
    source.users_order = not is_torchs_own(sampler)
    return with_dataset_checks(source, dataset)


def _ready_made(data: Any, serve: Callable[[Any], Loadable]) -> Scanned:
    def scan(config: PassConfig, seed: int) -> Iterable[object]:
        if data is None:  # an engine may run without data
            return itertools.repeat(None)
        set_epoch(data, config.start.number)
        if isinstance(data, DataLoader):  # a subclass that iterates in its own way
            announce_epoch(data.sampler if data.batch_sampler is None else data.batch_sampler, config.start.number)
        return isolated(data, seed) if config.seeded and not isinstance(data, list | tuple | range) else data

    if data is not None:
        serve(data)  # This only warns that the data cannot be cached.
    iterator = data if isinstance(data, Iterator) else None
    source = Scanned(Load(), length=length_of(data), scan=scan, iterator=iterator, size=leading_size, ready_made=True)
    source.users_order = not isinstance(data, list | tuple | range | None)
    return source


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
