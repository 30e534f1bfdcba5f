"""`Stream`: cheap records plus the costly transform, kept apart so that records are dealt before they load."""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from monai.transforms import Compose
from torch.utils.data import IterableDataset, get_worker_info

from epochwise.order.seeds import Seeds, derive
from epochwise.order.shards import ShardProgress
from epochwise.order.shuffle import buffered
from epochwise.sources.lanes import Laned
from epochwise.sources.load import Load, as_load
from epochwise.sources.protocol import Order
from epochwise.sources.scanned import Scanned, scan_of, shuffled
from epochwise.sources.sharded import Sharded, buffer_seed, read_shards, shares
from epochwise.sources.tasks import Whereabouts
from epochwise.utils.batches import outside_worker
from epochwise.utils.distributed import has_group
from epochwise.utils.generators import isolated
from epochwise.utils.messages import EpochwiseError, brief, require_count, warn


class Stream(IterableDataset):
    """A dataset of unknown length, made of cheap records, such as file names, and the transform that loads them.

    Under `PipelineHandler` or `prepare`, each record goes to one worker of one rank before the transform runs. Without
    them, the stream splits itself between a loader's workers, but not between ranks.

    Args:
        source: An iterable, or a function that returns a fresh one: `f()` or `f(epoch)`. Epochs count from 1.
            It must give the same records in the same order on every rank.
        transform: A callable or a list of them, applied to each record.
        shuffle: The size of the shuffle buffer. 0 keeps the order.

    Example:
        stream = epochwise.Stream(lambda: iter(files), transforms, shuffle=1000)
        batches = list(DataLoader(stream, batch_size=2))
    """

    def __init__(
        self,
        source: Iterable[Any] | Callable[..., Iterable[Any]],
        transform: Callable[..., object] | Sequence[Callable[..., object]] | None = None,
        *,
        shuffle: int = 0,
    ) -> None:
        usable = callable(source) or hasattr(source, "__iter__") or hasattr(source, "__getitem__")
        if not usable or isinstance(source, str | bytes | os.PathLike | Mapping):
            raise TypeError(
                f"source must be an iterable of records or a function that returns one, got {brief(source)}."
            )
        if isinstance(shuffle, bool) and shuffle:
            raise TypeError("shuffle is the size of the shuffle buffer, got True. Give a number, as in shuffle=1000.")
        require_count("shuffle", shuffle or 0, 0)
        if isinstance(transform, list | tuple):
            transform = Compose(transform)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, a list of callables or None, got {brief(transform)}.")
        self.source = source
        self.transform = transform
        self.shuffle = int(shuffle or 0)
        self._read: Callable[..., Iterable[object]] | None = None
        self._sizes: dict[int, int] = {}
        self._counted: dict[int, tuple[object, int]] = {}
        self._lanes: int | None = None
        self._retries = 0
        self._told = torch.tensor([-1, 0], device="cpu")  # the epoch, and whether it has warned
        with contextlib.suppress(RuntimeError):  # Shared memory lets persistent workers see both numbers.
            self._told.share_memory_()
        self._passes = 0

    @classmethod
    def from_shards(
        cls,
        shards: Iterable[Any],
        read: Callable[..., Iterable[object]],
        transform: Callable[..., object] | Sequence[Callable[..., object]] | None = None,
        *,
        shuffle: int = 0,
        sizes: Sequence[int] | Mapping[Any, int] | None = None,
        lanes: int | None = None,
        retries: int = 0,
    ) -> "Stream":
        """Make a stream from shards, such as tar files. Each rank opens only its own shards.

        The order of the shards changes each epoch. Without `lanes`, the batches depend on the numbers of ranks and
        workers.

        Args:
            shards: The same list on every rank, such as sorted paths.
            read: `read(shard)` yields that shard's records, in the same order each time.
            transform: As for `Stream`.
            shuffle: The size of each reader's shuffle buffer.
            sizes: The number of records in each shard, to balance the first pass. Later passes use the sizes found.
                A shard that ends early gets a warning, or an error if it is a tar stream that is cut off.
            lanes: Divide the shards into this many fixed sequences, each with its own shuffle buffer. The steps are
                then the same on any number of ranks that divides `lanes`, with any number of workers.
            retries: How often in a row a shard is opened again after its reader has failed, with a pause that
                doubles from a quarter of a second.

        Example:
            stream = epochwise.Stream.from_shards([files[:4], files[4:]], iter, transforms, lanes=2)
        """
        if isinstance(shards, str | bytes | os.PathLike) or not isinstance(shards, Iterable):
            raise TypeError(
                f"shards must be a list of shards, got {brief(shards)}. For a pattern, use sorted(glob(...))."
            )
        if not callable(read):
            raise TypeError(f"read must be a function that yields one shard's records, got {brief(read)}.")
        require_count("lanes", lanes, 1, optional=True)
        require_count("retries", retries, 0)
        listed = list(shards)
        stream = cls(listed, transform, shuffle=shuffle)
        stream._read = read
        stream._lanes = lanes
        stream._retries = retries
        if sizes is not None:
            is_list = isinstance(sizes, Iterable) and getattr(sizes, "ndim", 1) == 1
            if not is_list or isinstance(sizes, str | bytes | set | frozenset):
                raise TypeError(f"sizes must be a list or a dict with a count for each shard, got {brief(sizes)}.")
            if isinstance(sizes, Mapping) and not all(isinstance(shard, Hashable) for shard in listed):
                raise TypeError(f"sizes must be a list where shards cannot be keys of a dict, got {brief(sizes)}.")
            counts = [sizes.get(shard) for shard in listed] if isinstance(sizes, Mapping) else list(sizes)
            if len(counts) != len(listed):
                raise ValueError(f"sizes must hold one count for each of the {len(listed)} shards, got {len(counts)}.")
            for index, count in enumerate(counts):
                require_count(f"The size of shard {brief(listed[index])}", count, 0)
                stream._sizes[index] = int(count or 0)
        return stream

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch by hand. Only a loop that uses neither `PipelineHandler` nor `prepare` needs this.

        Args:
            epoch: The number that the source function gets, and that the shuffle is seeded with.
        """
        self._told[0] = epoch

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._passes += 1
        number = self._passes if (told := epoch_set_on(self)) is None else told
        if index == 0:
            warn_if_undealt(self)
        # A loader gives its workers consecutive seeds, and a new base in each epoch.
        seed = derive(worker.seed - worker.id if worker else torch.initial_seed(), number)
        source = source_of_stream(self, scan_of)
        if isinstance(source, Sharded):
            share = source.expected(shares(source, {}, ShardProgress(), seed, 1, workers)[0][index], {})
            pairs = filter(None, read_shards(source, share, ShardProgress(), Whereabouts()))
            keys: Iterable[object] = (record for _, record in buffered(pairs, source.shuffle, buffer_seed(seed, share)))
        else:
            keys = islice(_unsplit(source.scan(Order(number, Seeds.equal(seed)))), index, None, workers)
        empty = True
        for key in keys:
            empty = False
            yield source.load[key]
        if empty and self._passes > 1 and worker is None and isinstance(self.source, Iterator):
            raise EpochwiseError(
                f"A Stream needs a source that can start again, but {brief(self.source)} is spent. Pass a function "
                "that returns a fresh one, or give the handler restart=."
            )


def epoch_set_on(dataset: object) -> int | None:
    return int(dataset._told[0]) if isinstance(dataset, Stream) and dataset._told[0] >= 0 else None


def warn_if_undealt(dataset: object) -> None:
    ranks = dist.get_world_size() if has_group() else 1
    if isinstance(dataset, Stream) and ranks > 1 and not dataset._told[1]:
        dataset._told[1] = 1
        warn(
            f"This Stream is read without a handler or prepare, so each of the {ranks} ranks gets all of its records, "
            "unless its source splits them. To deal them, attach a PipelineHandler, or use epochwise.prepare."
        )


def _unsplit(keys: Iterable[object]) -> Iterator[object]:
    """Hide the worker's id from a source that would split itself by it, because the stream does the splitting."""
    iterator = itertools.chain.from_iterable([keys])
    while True:
        with outside_worker():
            try:
                key = next(iterator)
            except StopIteration:
                return
        yield key


def source_of_stream(stream: Stream, adapt: Callable[[object], Scanned]) -> Scanned | Sharded:
    """`adapt` turns the stream's own source, which may be a dataset again, into a scan."""
    data: Any = stream.source
    if stream._read is not None:
        return (functools.partial(Laned, lanes=stream._lanes) if stream._lanes else Sharded)(
            load=Load(None, stream.transform),
            shuffle=stream.shuffle,
            length=sum(stream._sizes.values()) or None,
            shards=data,
            read=stream._read,
            sizes=stream._sizes,
            retries=stream._retries,
            counted=stream._counted,
        )
    if isinstance(data, Iterable) or not callable(data):
        source = adapt(data)
    else:
        source = Scanned(load=Load(), scan=functools.partial(_call, data), users_order=True)
    source.load = as_load(source.load).then(stream.transform)
    return shuffled(source, stream.shuffle)


def _call(function: Callable[..., Iterable[object]], order: Order) -> Iterable[object]:
    if order.isolates:
        return isolated(_lazily(function, order), order.seeds)
    records = function(order.epoch) if _takes_epoch(function) else function()
    if not isinstance(records, Iterable) and not hasattr(records, "__getitem__"):
        raise TypeError(f"A Stream's source function must return an iterable of records, got {brief(records)}.")
    return records


def _lazily(function: Callable[..., Iterable[object]], order: Order) -> Iterator[object]:
    yield from _call(function, replace(order, isolates=False))


def _takes_epoch(function: Callable[..., Iterable[object]]) -> bool:
    """A parameter with a default is not for the epoch, as in `lambda files=files: ...`, unless it is named so."""
    try:
        first = next(iter(inspect.signature(function).parameters.values()), None)
    except ValueError:  # some built-ins have no signature
        return False
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    return first.default is first.empty or first.name == "epoch"
