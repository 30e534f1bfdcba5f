"""What the rest of epochwise knows about any source. Each kind is a `Source` and a `Cursor` in one file."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

from epochwise.order.deal import Layout
from epochwise.order.position import Facts, PassPosition
from epochwise.order.seeds import Seeds, derive
from epochwise.order.shards import ShardProgress
from epochwise.order.steps import Batch
from epochwise.sources.load import Loadable
from epochwise.sources.tasks import Arrival, RunTasks, Task, Whereabouts

MOST_MARKS = 1024  # how many of its first records a presharded rank compares with those of the others

Identify = Callable[..., object]  # the user's `key`
Serve = Callable[[Loadable], Loadable]  # It adds the cache to a load.
# It yields each key with `load[key]`, in order, and lets workers do the loading.
MapAhead = Callable[[Loadable, Iterable[object]], Iterator[tuple[object, object]]]


@dataclass(frozen=True)
class Split:
    """How the ranks divide the data, and which of them this is."""

    rank: int = 0
    ranks: int = 1
    deal: bool = False  # whether all ranks read one source and split it
    uneven: str = "exact"
    seeded: bool = False  # whether the order and each record's random numbers come from the job's seed

    @property
    def shared(self) -> bool:
        """Whether a position in the source means the same on every rank."""
        return self.deal or self.ranks == 1

    @property
    def presharded(self) -> bool:
        """Whether several ranks each seed data of their own."""
        return self.seeded and not self.shared

    @property
    def share(self) -> tuple[int, int]:
        """Which share of its source this rank takes, and of how many."""
        return (self.rank, self.ranks) if self.deal else (0, 1)


@dataclass(frozen=True)
class Order:
    """All that a scan may depend on."""

    epoch: int = 0  # for `set_epoch`, and for a `Stream`'s function
    seeds: Seeds = Seeds(0, 0, 0)  # noqa: RUF009
    isolates: bool = False  # whether even a plain iterable gets global generators of its own
    sets_epoch: bool = True  # If not, calling `set_epoch` is left to the user's own loop.
    map_ahead: MapAhead | None = None  # for a scan that must load to know its keys

    @property
    def seed(self) -> int:
        """The seed of shuffles. It goes with torch's generator, from which a stock loader shuffles."""
        return self.seeds.torch


@dataclass(frozen=True)
class PassConfig:
    """Which part of which pass this rank reads, and with which seeds."""

    start: PassPosition
    split: Split = field(default_factory=Split)
    key: Identify | None = None
    skips: bool = False  # whether a record that fails to load is skipped
    shard_sizes: dict[int, int] = field(default_factory=dict)
    order: Order = field(default_factory=Order)
    record_seed: int = 0  # With a record's place, it gives that record's seed.

    def with_seeds(self, seed: int, offset: int = 0) -> "PassConfig":
        """The pass under the job's seed, with one order for all ranks. `offset` leads from its number to its epoch."""
        start, split = self.start, self.split
        epoch = start.number + offset
        seeds = Seeds.equal(derive(seed, epoch if start.order_number is None else start.order_number))
        order = Order(epoch if start.users_epoch is None else start.users_epoch, seeds, split.presharded)
        # The records of presharded ranks have the same places, so their seeds must differ by rank.
        record_seed = derive(derive(seed, epoch), "records", 0 if split.deal else split.rank)
        return replace(self, order=order, record_seed=record_seed)

    def with_own_seeds(self, but: Collection[str]) -> "PassConfig":
        """The pass with seeds of this rank's own for the order, but for the generators with these names."""
        common = self.order.seeds
        own = common.derived("rank", self.split.rank) if self.split.rank else common
        seeds = own._replace(**{name: getattr(common, name) for name in Seeds._fields if name in but})
        return replace(self, order=replace(self.order, seeds=seeds))


@dataclass(kw_only=True)
class Source:
    """A dataset, taken apart into cheap keys and a costly `load[key]`, and how its keys are cut into batches."""

    load: Loadable
    dataset: object = None  # what workers see as `get_worker_info().dataset`
    shuffle: int = 0  # the buffer size, if there is one
    length: int | None = None  # only a forecast, unless the records are indexed
    batch_size: int = 1
    drop_last: bool = False
    users_order: bool = False  # whether the user's code makes the order, so that it may choose records by the seed
    ready_made: bool = False  # whether each key is a finished batch, so that there is nothing to load

    kind: ClassVar[str]  # checkpoints hold this name
    separable: ClassVar[bool] = True  # whether `load` does the costly work, and not the dataset as it yields
    # whether the training process collates, as a batch comes from several workers
    collates_late: ClassVar[bool] = False
    dealt_first: ClassVar[bool] = False  # whether the order is independent of the workers
    has_fingerprint: ClassVar[bool] = False  # whether a resume compares the records that it skips with the position

    def most_workers(self, split: Split) -> int:
        """The most workers that this source can keep busy."""
        return sys.maxsize

    def open(self, config: PassConfig, workers: int) -> "Cursor":
        raise NotImplementedError

    def facts(self, config: PassConfig) -> Facts:
        """What must be the same on all ranks that share the source, and the same after a resume."""
        return {"kind of source": self.kind, "shuffle size": self.shuffle}

    def layout(self, split: Split) -> Layout:
        if split.deal:
            return Layout(split.rank, split.ranks, self.batch_size, self.drop_last, split.uneven)
        return Layout(0, 1, self.batch_size, self.drop_last)

    def steps(self, split: Split, workers: int) -> tuple[int | None, bool]:
        """The number of steps in a pass, and whether that number is exact."""
        return (None if self.length is None else self.layout(split).steps(self.length)), True

    def with_cache(self, serve: Serve) -> "Source":
        return replace(self, load=serve(self.load))

    def for_workers(self, config: PassConfig) -> object:
        """What the source's readers need besides `load`. They find it as `job.context`."""

    def version(self) -> object:
        """Persistent workers are started again when this changes."""
        return self.length

    def first_tasks(self, config: PassConfig, count: int) -> list[Task]:
        """The first tasks of a pass that has not begun, if finding them runs no code of the user's."""
        return []

    def sample(self) -> "Source | None":
        """A few of the records, if ranks must load them to see whether they hold the same."""

    def every_record(self) -> "Source":
        """This source without a sampler that draws only some of the records."""
        return self

    def unloaded(self, config: PassConfig) -> tuple["Source", Identify | None]:
        """For a dry run: this source without its costly half, and a function that turns its items into records."""
        raise NotImplementedError


class Cursor:
    """Reads one rank's part of one pass, from `config.start` on. Each batch says how it moves the position."""

    def __init__(self, source: Source, config: PassConfig, workers: int) -> None:
        self.source = source
        self.config = config
        self.workers = workers
        self.layout = source.layout(config.split)
        self.dealt = config.split.deal  # whether all ranks see every record, so that their fingerprints must match
        self.has_origins = False  # whether the position consists of each record's origin, which all ranks must learn
        self.dropped = 0  # this rank's records that were dropped
        # (count, fingerprint) of the records that were skipped on a resume
        self.replayed: tuple[int, int] | None = None
        self.iterator: Iterator[object] | None = None  # the innermost iterator, which may be unable to restart
        self.arrangement: str | None = None  # as `PassPosition.readers`
        self.sampler_state: str | None = None
        # A number for each of the first records, where ranks must compare more than the fingerprint.
        self.marks: list[int] = []

    def arrivals(self, run: RunTasks) -> Iterator[Arrival]:
        raise NotImplementedError

    def doing(self, worker: Whereabouts) -> str | None:
        """What this worker is busy with, for a stall report. None if the training process is the slow one."""
        raise NotImplementedError

    def layout_facts(self) -> Facts:
        """What must be the same after a resume, if the position is only a count of steps."""
        sizes: Facts = {"number of ranks": self.config.split.ranks, "batch size": self.layout.batch_size}
        return {"sharing of the source": "one for all ranks"} if self.config.split.shared else sizes

    def shared_facts(self) -> Facts:
        """What must be the same on all ranks that share the source, but may change at a resume."""
        return {"batch size": self.layout.batch_size} if self.dealt else {}

    def records_left(self, batches: Iterator[Batch]) -> int:
        """Count this rank's records that have not been delivered yet. This uses up the pass."""
        return sum(batch.records for batch in batches if not batch.repeats_left)

    def shard_sizes(self, progress: ShardProgress) -> dict[int, int]:
        """The sizes of the shards, as a whole pass has shown them."""
        return {}
