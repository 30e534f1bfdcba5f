"""Takes apart whatever an engine is given: a loader, a dataset, or a plain iterable of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from monai.data import ThreadDataLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from epochwise.basics.generators import isolated
from epochwise.basics.messages import warn
from epochwise.sources.indexed import inherits, record_finder
from epochwise.sources.iterables import source_of_iterable
from epochwise.sources.kinds import Load, Opaque, Scanned, Source
from epochwise.sources.samplers import announce_epoch, seeded_order, undistributed
from epochwise.sources.scans import length_of, set_epoch

_WORKER_OPTIONS = (
    *("pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)


class ThreadedLoader(DataLoader):
    """A loader whose `num_workers` are threads, and whose options epochwise can read like a `DataLoader`'s."""


@dataclass
class Recipe:
    """A source, and how its records become batches."""

    source: Source
    batch_size: int | None = None  # None: each key is a whole batch
    grouped: bool = False  # each key is a list of indices, from a batch sampler
    ready_made: bool = False  # each key is a finished batch, so there is nothing to load
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None
    workers: int = 0
    threads: bool = False
    repeats: int = 1
    set_epochs: bool = True
    sampler: Any = None  # the user's own, if it is used with its own randomness
    options: dict[str, Any] = field(default_factory=dict)  # for the DataLoader that runs the workers

    def records_in(self, key: Any) -> int:
        if self.ready_made:
            return _leading_size(key)
        return len(key) if self.grouped else 1


def recipe_of(data: Any, *, deal: bool, seeded: bool, prepare: Callable[[Any], Any], set_epochs: bool = True) -> Recipe:
    """`deal`: the records will be split between ranks. `prepare` gives a load its cache.

    Without `set_epochs`, calling `set_epoch` on the sampler is left to the user's own loop.
    """
    if not any(inherits(data, kind, "__iter__") for kind in (DataLoader, ThreadDataLoader)) and not isinstance(
        data, ThreadedLoader
    ):
        return _without_loader(data, seeded, prepare)
    recipe = Recipe(Source(None), data.batch_size, drop_last=data.drop_last, collate=data.collate_fn)
    recipe.set_epochs = set_epochs
    recipe.workers, recipe.options = data.num_workers, {name: getattr(data, name) for name in _WORKER_OPTIONS}
    _read_thread_options(data, recipe)
    if isinstance(data.dataset, IterableDataset):
        recipe.source = _prepared(source_of_iterable(data.dataset, prepare), prepare)
        return recipe

    sampler = data.sampler
    if inherits(data.batch_sampler, BatchSampler, "__iter__"):
        batches = data.batch_sampler
        sampler, recipe.batch_size, recipe.drop_last = batches.sampler, batches.batch_size, batches.drop_last
    elif data.batch_sampler is not None:
        sampler, recipe.grouped = data.batch_sampler, True
    if deal:
        sampler = undistributed(sampler)
    if not seeded:
        recipe.sampler = sampler

    def scan(number: int, seed: int) -> Iterable[Any]:
        if seeded:
            return seeded_order(sampler, number, seed)
        if set_epochs:
            announce_epoch(sampler, number)
        return sampler

    find = record_finder(data.dataset) or _same
    record = (lambda indices: [find(index) for index in indices]) if recipe.grouped else find
    recipe.source = Scanned(prepare(data.dataset), data.dataset, 0, length_of(sampler), scan, record, indexed=True)
    return recipe


def _without_loader(data: Any, seeded: bool, prepare: Callable[[Any], Any]) -> Recipe:
    if isinstance(data, IterableDataset):
        return Recipe(_prepared(source_of_iterable(data, prepare), prepare))

    def scan(number: int, seed: int) -> Iterable[Any]:
        if data is None:  # an engine may run without data
            return itertools.repeat(None)
        set_epoch(data, number)
        return isolated(data, seed) if seeded and not isinstance(data, list | tuple | range) else data

    if data is not None:
        prepare(data)  # which says that it cannot be cached
    iterator = data if isinstance(data, Iterator) else None
    return Recipe(Scanned(Load(), length=length_of(data), scan=scan, iterator=iterator), ready_made=True)


def _prepared(source: Source, prepare: Callable[[Any], Any]) -> Source:
    if isinstance(source, Opaque):
        prepare(source.dataset)  # which says that it cannot be cached
        return source
    return replace(source, load=prepare(source.load))


def _read_thread_options(loader: Any, recipe: Recipe) -> None:
    recipe.threads = isinstance(loader, ThreadedLoader)
    if not isinstance(loader, ThreadDataLoader):
        return
    recipe.repeats = loader.repeats
    if loader.repeats != 1:
        warn(
            f"With ThreadDataLoader(repeats={loader.repeats}) each batch runs {loader.repeats} steps in a row, and an "
            f"epoch holds every record, so it has {loader.repeats} times len(loader) steps. A stock engine stops at "
            "len(loader) steps, in the middle of the data."
        )
    if loader.num_workers == 0 or _has_thread_workers(loader):
        recipe.threads, recipe.workers = True, max(loader.num_workers, 1)
        recipe.options["prefetch_factor"] = max(loader.buffer_size, loader.prefetch_factor or 1)


def _has_thread_workers(loader: ThreadDataLoader) -> bool:
    context = loader.multiprocessing_context
    return context is not None and context.get_start_method() == "processthread"


def _same(key: Any) -> Any:
    return key


def _leading_size(batch: Any) -> int:
    """How many records a finished batch holds: the length of its first array."""
    if getattr(batch, "ndim", 0):
        return len(batch)
    items = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    arrays = [item for item in items if getattr(item, "ndim", 0)]
    if arrays:
        return len(arrays[0])
    return len(batch) if isinstance(batch, list) and batch else 1
