"""Scans of plain iterables and sequences, and the buffer shuffle on top of any scan."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from epochwise.order.seeds import derive
from epochwise.order.shuffle import buffered
from epochwise.sources.indexed import hides_records, load_of, record_finder, rewritten_records
from epochwise.sources.load import Load
from epochwise.sources.protocol import PassConfig
from epochwise.sources.scanned import Scanned
from epochwise.utils.generators import isolated


def is_indexable(data: object) -> bool:
    if isinstance(data, IterableDataset | Iterator | Mapping) or hasattr(data, "iloc"):  # pandas indexes by label
        return False
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def set_epoch(thing: Any, number: int) -> None:
    if callable(getattr(thing, "set_epoch", None)):
        thing.set_epoch(number)


def with_dataset_checks(source: Scanned, dataset: object) -> Scanned:
    """Add what is needed to compare the ranks' data to a source that reads a map-style dataset."""
    unknown = dataset if hasattr(dataset, "__len__") and hides_records(dataset) else None
    return replace(source, unknown=unknown, rewritten=rewritten_records(dataset))


def scan_of(data: Any) -> Scanned:
    """The scan for any data. Indexable data is scanned by index, so that a rank fetches only its own records."""
    if is_indexable(data):
        length = len(data)
        record = record_finder(data)
        source = Scanned(load_of(data), None, 0, length, lambda config, seed: range(length), record, indexed=True)
        return with_dataset_checks(source, data)

    def scan(config: PassConfig, seed: int) -> Iterable[object]:
        set_epoch(data, config.start.number)
        return isolated(data, seed) if isinstance(data, IterableDataset) or config.has_own_order else data

    iterator = data if isinstance(data, Iterator) else None
    return Scanned(Load(), length=length_of(data), scan=scan, iterator=iterator, users_order=True)


def shuffled(source: Scanned, size: int) -> Scanned:
    if size < 2:
        return source
    depth = source.shuffle  # This goes into the seed, because two buffers in a row must not draw the same numbers.

    def scan(config: PassConfig, seed: int) -> Iterable[object]:
        return buffered(source.scan(config, seed), size, derive(seed, "shuffle", depth))

    return replace(source, scan=scan, shuffle=depth + size)


def continues(iterator: object) -> bool:
    """Whether `iter` on this iterator goes on where it stopped, rather than rewinding it."""
    code = getattr(getattr(type(iterator), "__iter__", None), "__code__", None)
    return isinstance(iterator, Iterator) and (code is None or not code.co_names)
