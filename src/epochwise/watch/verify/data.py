"""Inside a run of `verify`: gives each pass its few steps, and notes what the transforms make of each record."""

import inspect
import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import monai.transforms.transform
import numpy as np
import torch
from monai.data import CacheDataset, get_track_meta
from torch.utils.data import DataLoader, DistributedSampler

from epochwise.cache.tracking import tracking
from epochwise.feed.feed import DataFeed
from epochwise.feed.fetcher import PassOpening
from epochwise.feed.run import pass_config
from epochwise.loading.items import ItemLoader
from epochwise.loading.reader import BatchReader
from epochwise.loops import loader as loops
from epochwise.order.seeds import derive
from epochwise.order.steps import Batch, Place
from epochwise.saving.policy import Policy
from epochwise.sources.scanned import Scanned
from epochwise.sources.spec import spec_of
from epochwise.sources.tasks import Arrival
from epochwise.utils.batches import STACKING_COLLATES
from epochwise.utils.events import on
from epochwise.utils.messages import collecting
from epochwise.utils.pipeline import Leaf
from epochwise.utils.walk import leaves_of, length_of
from epochwise.watch.trial.inside import Call, cut, require_group, wrap
from epochwise.watch.trial.notes import note, surely, this_trial
from epochwise.watch.verify.entries import Counted, Opened, Orders, Traced, sketches

orders = cast(Orders, this_trial().orders)
record_names: dict[tuple[int, Place], str] = {}  # by the seed of the pass and the place in it
own_collates: dict[str, str] = {}  # by the loader's name

_loading = threading.local()  # Its `seed` is that of the record that this thread loads.


@on(PassOpening)
def _shorten(event: PassOpening) -> None:
    require_group()
    with surely():
        spec, role, split = event.spec, event.run.role, event.config.split
        source, ranks = spec.source, orders.most_ranks
        note(Opened(role.name, source.batch_size, _obstacle(event)))
        if spec.batched and spec.collate not in STACKING_COLLATES:
            own_collates[role.name] = getattr(spec.collate, "__name__", type(spec.collate).__name__)
        size = orders.batch_sizes.get(role.name, source.batch_size)
        if not role.trains:
            keys = _records_to_evaluate(size) + isinstance(source, Scanned)
        elif _obstacle(event):
            keys = size * orders.steps
        else:
            # The batch shrinks rather than grows, as one GPU may have no room for those of several.
            whole = max(size // ranks, 1) * ranks
            size, keys = whole // split.share[1], _records_in(event, whole)
        spec.source = replace(source, batch_size=size)
        cut(spec, event.config, keys)


def _records_to_evaluate(size: int) -> int:
    """Those of the full steps. Where the data allows, one more makes the ranks' shares unequal."""
    return size * orders.most_ranks * max(orders.steps // orders.most_ranks, 1)


def _records_in(event: PassOpening, whole: int) -> int:
    """The first epoch ends in a step with fillers, and the second in an uneven one. Later ones have a single step."""
    if event.epoch > 2:
        return whole
    source = event.spec.source
    fewest = max(orders.fewest, orders.most_ranks if event.run.role.reduction == "global" else 1)
    last = whole if source.drop_last else max(1 if event.epoch < 2 else whole - 1, fewest)
    full = orders.steps - 1 if source.length is None else min(orders.steps - 1, (source.length - last) // whole)
    return max(full, 0) * whole + last


def _obstacle(event: PassOpening) -> str | None:
    spec, source = event.spec, event.spec.source
    if event.run.options.presharded or not event.run.options.seeds_order:
        return "each rank reads data of its own"
    if isinstance(source, Scanned):
        return "the data comes as ready-made batches" if source.size and event.run.role.trains else None
    if source.separable:
        return None if source.dealt_first else "the shards have no lanes"
    return "the dataset loads as it yields, in several workers" if spec.workers > 1 else None


def _as_at_first(counted: Counted) -> int | None:
    """Ranks get the first run's global batch, whatever the script gives each, so a schedule must get its steps too."""
    note(counted)
    at_first = [each.steps for each in orders.lengths if replace(each, steps=counted.steps) == counted]
    return at_first[0] if len(at_first) == 1 else counted.steps


def _step_count(count: Call, feed: DataFeed, uneven: str) -> int | None:
    steps, records = count(feed, uneven), length_of(getattr(feed.fetcher.data, "dataset", None))
    return steps if uneven == "free" else _as_at_first(Counted(records, steps, is_stock=False))


def _with_a_name_of_its_own(init: Call, loader: loops.PreparedLoader, data: object, options: Any, name: str) -> None:
    """One line may prepare several loaders. Their lengths tell them apart, and are the same in each run."""
    records = None if options.presharded else length_of(getattr(data, "dataset", None))
    init(loader, data, options, name if records is None else f"{name} ({records} records)")


def _prepared_length(length: Call, loader: loops.PreparedLoader) -> int:
    """That of an evaluation is its short pass's, because Lightning takes as many batches as `len` promises."""
    steps, feed, role = length(loader), loader._feed, loader._role()
    if role.trains or feed.options.epoch_length:
        return steps
    config = pass_config(feed.options, feed.position, role.uneven)
    with collecting([]):
        spec = spec_of(feed.fetcher.data, config)
    if not isinstance(source := spec.source, Scanned) or source.length is None:
        return steps
    size = orders.batch_sizes.get(role.name, source.batch_size)
    records = min(source.kept or source.length, _records_to_evaluate(size) + 1)
    return replace(source, batch_size=size).layout(config.split).steps(records) * spec.repeats


def _stock_length(length: Call, loader: DataLoader[object]) -> int | None:
    """Without a `DistributedSampler`, it does not follow the global batch in a real job either."""
    steps = length(loader)
    at_first = _as_at_first(Counted(length_of(loader.dataset), steps, is_stock=True))
    return at_first if isinstance(loader.sampler, DistributedSampler) else steps


def _name_records(batch_of: Call, reader: BatchReader, arrival: Arrival) -> Batch:
    for index, place in enumerate(arrival.fetched.places):
        record_names[reader.config.record_seed, place] = arrival.name(index).rstrip(",")
    return batch_of(reader, arrival)


def _checksum(value: object) -> int:
    def parts() -> Iterator[str]:
        for leaf in leaves_of(value):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                leaf = torch.from_numpy(leaf.astype(np.float64))
            if isinstance(leaf, torch.Tensor):
                yield sketches(leaf).tobytes().hex()
            elif isinstance(leaf, str | os.PathLike | int | float):
                yield os.path.basename(str(leaf))  # The folder may be the run's own.

    return derive(*parts())


def _trace_record(load: Call, loader: ItemLoader, key: object, index: int, seed: int | None, *rest: object) -> Any:
    _loading.seed = seed
    try:
        item = load(loader, key, index, seed, *rest)
    finally:
        _loading.seed = None
    if seed is not None:
        note(Traced(seed, None, _checksum(key), _checksum(item)))
    return item


def _trace_transform(apply: Call, transform: object, data: object, *args: object, **kwargs: object) -> Any:
    if (seed := getattr(_loading, "seed", None)) is None:
        return apply(transform, data, *args, **kwargs)
    given = _checksum(data)
    result = apply(transform, data, *args, **kwargs)
    note(Traced(seed, Leaf(transform, False, ()).name, given, _checksum(result)))
    return result


def _fill_on_demand(fill: Call, dataset: CacheDataset, *args: object) -> list[object]:
    """A `CacheDataset` would load all of its records for a run that needs a few. It loads an empty slot when read."""
    if type(dataset) is not CacheDataset or dataset.hash_as_key:
        return fill(dataset, *args)
    vars(dataset)["tracked_meta"] = get_track_meta()
    return [None] * dataset.cache_num


def _as_when_filled(load: Call, dataset: CacheDataset, index: int) -> object:
    with tracking(vars(dataset).get("tracked_meta")):
        return load(dataset, index)


def _save_each_case(init: Call, policy: Policy, *args: Any, **kwargs: object) -> None:
    """An inference of a few cases would else save nothing, and its restart would show nothing."""
    call = inspect.signature(init).bind(policy, *args, **kwargs)
    if call.arguments["cases"] is not None:
        call.arguments["every"] = 1
    init(*call.args, **call.kwargs)


def _set_epoch_length(feed: DataFeed, length: int | None) -> None:
    vars(feed)["epoch_length"] = length and min(length, orders.steps)


wrap(loops.PreparedLoader, "__init__", _with_a_name_of_its_own)
wrap(loops, "_step_count", _step_count)
wrap(loops.PreparedLoader, "__len__", _prepared_length)
wrap(DataLoader, "__len__", _stock_length)
wrap(BatchReader, "_batch_of", _name_records)
wrap(ItemLoader, "_item", _trace_record)
wrap(monai.transforms.transform, "_apply_transform", _trace_transform)
wrap(CacheDataset, "_fill_cache", _fill_on_demand)
wrap(CacheDataset, "_load_cache_item", _as_when_filled)
wrap(Policy, "__init__", _save_each_case)
DataFeed.epoch_length = property(lambda feed: vars(feed)["epoch_length"], _set_epoch_length)  # type: ignore[assignment]
