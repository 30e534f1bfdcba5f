"""What the rest of epochwise knows about any source. Each kind is a `Source` and a `Cursor` in one file."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from epochwise.order.deal import Layout
from epochwise.order.position import PassPosition
from epochwise.order.seeds import derive
from epochwise.order.shards import ShardProgress
from epochwise.order.steps import Batch
from epochwise.sources.holdings import Holdings
from epochwise.sources.load import Loadable
from epochwise.sources.survey import Survey
from epochwise.sources.tasks import Delivery, Reader, RunTasks, Whereabouts


def map_here(load: Loadable, keys: Iterable[object]) -> Iterator[tuple[Any, Any]]:
    return ((key, load[key]) for key in keys)


@dataclass(frozen=True)
class PassConfig:
    """What one rank needs to know to read one pass."""

    seed: int = 0
    start: PassPosition = field(default_factory=PassPosition)  # where to start or resume, and the pass's number
    rank: int = 0
    ranks: int = 1
    deal: bool = False  # whether all ranks read one source and split it
    seeded: bool = False  # whether the order and each record's random numbers come from `seed`
    uneven: str = "exact"
    key: Callable[[Any], object] | None = None
    shard_sizes: dict[int, int] = field(default_factory=dict)
    set_epochs: bool = True  # if False, calling `set_epoch` is left to the user's own loop
    rank_seeds: bool = True  # whether presharded ranks each shuffle with a seed of their own
    seeds_by_names: bool = True  # whether names in the data's code may turn `rank_seeds` off, as up to format 2
    skips: bool = False  # whether a record that fails to load is skipped
    batch_size: int = 1  # `batch_size`, `drop_last` and `threads` come from the loader
    drop_last: bool = False
    threads: bool = False
    # Yields each key with `load[key]`, in order, for a scan that must load to know its keys.
    map_ahead: Callable[[Loadable, Iterable[Any]], Iterator[tuple[Any, Any]]] = map_here

    def portable(self) -> "PassConfig":
        """A copy without the functions, which can be sent to a worker."""
        return replace(self, key=None, map_ahead=map_here)

    @property
    def pass_seed(self) -> int:
        return derive(self.seed, self.start.number)

    @property
    def has_own_order(self) -> bool:
        return self.seeded and self.rank_seeds and not self.deal and self.rank > 0

    @property
    def order_seed(self) -> int:
        """The seed of the shuffle.

        Presharded ranks may each have their own, so that they do not draw the same cases.
        """
        return derive(self.pass_seed, "rank", self.rank) if self.has_own_order else self.pass_seed

    @property
    def record_seed(self) -> int:
        """The base of the records' seeds.

        It differs between presharded ranks, as their records have the same numbers.
        """
        return derive(self.pass_seed, "records", 0 if self.deal else self.rank)

    @property
    def seeds_records(self) -> bool:
        # Threads always need it, because their copies of a transform would all draw the same numbers.
        return self.seeded or self.threads

    @property
    def shared(self) -> bool:
        """Whether a position in the source means the same on every rank."""
        return self.deal or self.ranks == 1


@dataclass
class Source:
    """A dataset, taken apart into cheap keys and a costly `load[key]`."""

    load: Loadable
    dataset: Any = None  # what workers see as `get_worker_info().dataset`
    shuffle: int = 0  # the buffer size, if there is one
    length: int | None = None  # only a forecast, unless the records are indexed

    kind: ClassVar[str]  # checkpoints hold this name
    separable: ClassVar[bool] = True  # whether `load` does the costly work, and not the dataset as it yields
    # whether the training process collates, as a batch comes from several workers
    collates_late: ClassVar[bool] = False
    dealt_first: ClassVar[bool] = False  # whether the order is independent of the workers

    @property
    def order_is_users(self) -> bool:
        """Whether the user's code makes the order, so that it may choose this rank's records by the seed."""
        return False

    @property
    def has_cheap_keys(self) -> bool:
        return self.separable

    @property
    def hides_records(self) -> bool:
        """Whether the keys do not show all that the dataset holds, so that ranks must compare its `holdings`."""
        return False

    def keys(self, config: PassConfig) -> Iterable[object]:
        """One pass of what the user's code gives, if `order_is_users`."""
        return ()

    def most_workers(self, config: PassConfig) -> int:
        """The most workers that this source can keep busy."""
        return sys.maxsize

    def open(self, config: PassConfig, workers: int) -> "Cursor":
        raise NotImplementedError

    def facts(self, config: PassConfig) -> dict[str, object]:
        """What must be the same on all ranks that share the source, and the same after a resume."""
        return {"kind of source": self.kind, "shuffle size": self.shuffle}

    def settings(self) -> dict[str, object]:
        """What else decides the order. It must be the same on all ranks, but may change at a resume."""
        return {}

    def layout(self, config: PassConfig) -> Layout:
        if config.deal:
            return Layout(config.rank, config.ranks, config.batch_size, config.drop_last, config.uneven)
        return Layout(0, 1, config.batch_size, config.drop_last)

    def steps(self, config: PassConfig, workers: int) -> tuple[int | None, bool]:
        """The number of steps in a pass, and whether that number is exact."""
        return (None if self.length is None else self.layout(config).steps(self.length)), True

    def with_cache(self, serve: Callable[[Any], Loadable]) -> "Source":
        return replace(self, load=serve(self.load))

    def for_workers(self, config: PassConfig) -> object:
        """What the source's readers need besides `load`. They find it as `job.context`."""

    def version(self) -> object:
        """Persistent workers are started again when this changes."""
        return self.length

    def holdings(self) -> Holdings | None:
        """Digests of what a map-style dataset holds, if `hides_records`."""

    def probe(self, config: PassConfig) -> Reader | None:
        """A reader that surveys the same few items twice, or None if items cannot be loaded again."""

    def every_record(self) -> "Source":
        """This source without a sampler that draws only some of the records."""
        return self

    def unloaded(self, config: PassConfig) -> tuple["Source", Callable[[Any], object] | None]:
        """For a dry run: this source without its costly half, and a function that turns its items into records."""
        raise NotImplementedError


class Cursor:
    """Reads one rank's part of one pass, from `config.start` on. Each batch says how it moves the position."""

    def __init__(self, source: Source, config: PassConfig, workers: int) -> None:
        self.source = source
        self.config = config
        self.workers = workers
        self.layout = source.layout(config)
        self.dealt = config.deal  # whether all ranks see every record, so that their fingerprints and ends must match
        self.has_origins = False  # whether the position consists of each record's origin, which all ranks must learn
        self.dropped = 0  # this rank's records that were dropped
        # (count, fingerprint) of the records that were skipped on a resume
        self.replayed: tuple[int, int] | None = None
        self.iterator: Iterator[object] | None = None  # the innermost iterator, which may be unable to restart
        self.sampler_state: str | None = None
        self.survey: Survey | None = None  # a survey of the items, if the fingerprint cannot identify them

    def deliveries(self, run: RunTasks) -> Iterator[Delivery]:
        raise NotImplementedError

    def doing(self, worker: Whereabouts) -> str | None:
        """What this worker is busy with, for a stall report. None if the training process is the slow one."""
        raise NotImplementedError

    def layout_facts(self) -> dict[str, object]:
        """What must be the same after a resume, if the position is only a count of steps."""
        sizes: dict[str, object] = {"number of ranks": self.config.ranks, "batch size": self.layout.batch_size}
        return {"sharing of the source": "one for all ranks"} if self.config.shared else sizes

    def shared_facts(self) -> dict[str, object]:
        """What must be the same on all ranks that share the source, but may change at a resume."""
        return {"batch size": self.layout.batch_size} if self.dealt else {}

    def records_left(self, batches: Iterator[Batch]) -> int:
        """Count this rank's records that have not been delivered yet. This uses up the pass."""
        return sum(batch.records for batch in batches if not batch.repeats_left)

    def shard_sizes(self, progress: ShardProgress) -> dict[int, int]:
        """The sizes of the shards, as a whole pass has shown them."""
        return {}
