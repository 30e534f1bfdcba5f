"""What passes between a cursor, which knows the records, and the workers, which load them.

cursor --Task--> worker --Result--> cursor --Arrival--> BatchReader --Batch--> the ranks
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from monai.data import get_track_meta

from epochwise.order.shards import Origin
from epochwise.order.steps import Place
from epochwise.utils.messages import EpochwiseError, summary

Context_co = TypeVar("Context_co", covariant=True)


@dataclass(frozen=True)
class Items:
    """Loaded items that the training process has yet to collate."""

    values: Sequence[object]


@dataclass(frozen=True)
class Collated:
    """What `collate_fn` has made of some items. Without rows, there is nothing to run."""

    data: object = None
    rows: Sequence[int] = ()  # For each sample in `data`, the index of its item.
    unclear: bool = False  # as in `Batch`
    failures: Mapping[int, str] = field(default_factory=dict)  # By index: why that item was skipped.


@dataclass(frozen=True)
class Fetched:
    """One step's items, and what is known of them."""

    content: Items | Collated = field(default_factory=Collated)
    places: Sequence[Place] = ()  # One for each item.
    slots: Sequence[int] | None = None  # One for each item, if this rank's share of the step may have holes.
    own_items: int | None = None  # If it is set, the items from this index on are padding.
    records: int | None = None  # If one item is a whole batch: how many records of this rank's own it holds.
    origins: Sequence[Origin] = ()  # This field and those below are as in `Batch`.
    keys: Sequence[object] | None = None
    taken: int = 0
    fingerprint: int = 0
    hits: int = 0
    misses: int = 0


@dataclass(frozen=True)
class Arrival:
    """What a cursor hands on for one step."""

    fetched: Fetched
    name: Callable[[int], str]  # Names the record of the item with this index, for a message.
    when_collated: Callable[[], None] | None = None


class Whereabouts(ctypes.Structure):
    """What a worker is working on, for stall reports. That of a worker process lies in shared memory."""

    _fields_ = (
        ("pid", ctypes.c_int64),  # of a worker process, once it has started
        ("loading", ctypes.c_int64),  # the index of the key that is being loaded
        ("reading", ctypes.c_int64),  # the number of the shard, or of the iterable's item, that is being read
    )


class ReaderJob(Protocol[Context_co]):
    """The worker, as a reader that runs in it sees it."""

    dataset: Any
    seeds_records: bool

    @property
    def context(self) -> Context_co:
        """What `Source.for_workers` has returned."""

    @property
    def in_thread(self) -> bool: ...

    @property
    def whereabouts(self) -> Whereabouts: ...

    def fetch(self, keys: Sequence[object], places: Sequence[Place], seed: int) -> Items | Collated:
        """Load the keys, and assemble their items."""

    def assemble(self, items: Sequence[object]) -> Items | Collated:
        """Collate the items, unless that is left to the training process."""


# A reader goes through a worker's part of one pass. Each kind of source has readers for its own kind of context.
Reader = Callable[[ReaderJob[Any]], Iterator["Result"]]


@dataclass
class Task:
    """For a worker: either keys to load, or a request for the next batch of its own reader."""

    keys: Sequence[object] | None = None
    places: Sequence[Place] = ()
    seed: int = 0  # together with a key's place, this gives that record's seed
    reader: Reader | None = None  # starts a new pass
    # The keys of the entries cached on the GPU that this worker has not been told of yet.
    keys_on_device: list[bytes] = field(default_factory=list)
    epoch: int | None = None  # for the `set_epoch` of a persistent worker's datasets
    track_meta: bool = field(default_factory=get_track_meta)


@dataclass
class Result:
    fetched: Fetched = field(default_factory=Fetched)
    ended: bool = False  # whether this worker's reader has run out
    dropped: int | None = None  # set in place of a batch that is dropped, to this rank's number of records in it
    marks: Sequence[int] = ()  # as in `Cursor`
    notes: list[str] = field(default_factory=list)
    stamps: Mapping[str, str] = field(
        default_factory=dict
    )  # of the files behind a batch that is loaded for a later pass
    error: BaseException | None = None


# The workers, as a cursor sees them. Task n goes to worker `n % workers`, and the results come in order.
RunTasks = Callable[[Iterable[Task]], Iterator[Result]]


class RecordFailed(Exception):
    """Loading has failed. The arguments are the indices of the task's keys, which the cursor turns into names."""

    def named(self, name: Callable[[int], str]) -> EpochwiseError:
        more = f" and {len(self.args) - 8} more" if len(self.args) > 8 else ""
        return load_error(" and ".join(map(name, self.args[:8])) + more, self.__cause__ or self)


def load_error(what: str, cause: BaseException) -> EpochwiseError:
    error = EpochwiseError(f"Loading {what} failed. {summary(cause)}")
    error.__cause__ = cause
    return error
