"""`Batch` and `Step`, which carry the data from the workers to the user's code."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

from epochwise.order.seeds import derive
from epochwise.order.shards import Origin

Place = tuple[int, ...]  # where a record stands in its pass, whichever rank loads it
Weights = tuple[float, ...]  # for each rank, the factor on its gradient in one step


class StopRequest(IntFlag):
    """A rank's request to stop. The requests of all ranks are combined with OR, and the highest flag decides."""

    END_EPOCH = 1
    SKIP_EPOCH_COMPLETED = 2
    END_RUN = 4
    SKIP_COMPLETED = 8
    OF_ENGINE = 15  # a mask of the four flags above
    SIGINT = 16  # Signals reach the other ranks in the same way, so that all ranks save and stop together.
    SIGTERM = 32


@dataclass(frozen=True)
class Batch:
    """What one rank has loaded for one step. A slot is the index of a record in this rank's share of the step."""

    data: Any = None
    loaded: bool = False  # whether `data` can be run, even if it is only padding
    records: int = 0  # this rank's real records, without padding
    rows: Sequence[int] = ()  # For each sample in `data`, the slot of its record.
    places: Sequence[Place] = ()  # For each slot, the place of its record, or `()` if it has none.
    keys: Sequence[Any] | None = None  # For each slot, its index or list of indices, if the data has an index.
    unclear: bool = False  # whether `data` contradicts the count of `rows`, so that no weight may rest on it
    taken: int = 0  # `taken`, `fingerprint` and `origins` say how the step moves the position
    fingerprint: int = 0  # of the pass up to and including this step
    origins: Sequence[Origin] = ()
    failures: Mapping[int, str] = field(default_factory=dict)  # By slot: why that record was skipped.
    repeats_left: int = 0
    hits: int = 0
    misses: int = 0
    arrive: Callable[[], None] = lambda: None  # to be called before `data` is used, as it may be on its way to a GPU


@dataclass(frozen=True)
class Step:
    """One step that the ranks have agreed to run."""

    data: Any
    batch: Batch
    seed: int  # the seed from which this pass's records get theirs
    counts: tuple[int, ...]  # each rank's real samples
    filler: bool  # this rank holds no record of its own
    records: int  # `records`, `origins`, `taken` and `fingerprint` cover all ranks together
    origins: list[Origin]
    taken: int
    fingerprint: int
    skipped: list[str]  # the records that failed to load, on any rank
    last: bool  # whether this is the last step of the pass
    empty_after: int  # steps that follow, but in which no rank holds anything

    @property
    def is_empty(self) -> bool:
        """Whether no rank holds a sample. Such a step does not run."""
        return not any(self.counts)

    @property
    def count(self) -> int:
        return 0 if self.filler else len(self.batch.rows)

    @property
    def indices(self) -> list[int] | None:
        """The dataset's indices of this rank's records, or None if the data has no index."""
        if self.filler:
            return []
        if (keys := self.batch.keys) is None:
            return None
        loaded = (key for slot, key in enumerate(keys) if slot not in self.batch.failures)
        plain = (key.tolist() if hasattr(key, "tolist") else key for key in loaded)
        return [index for key in plain for index in (key if isinstance(key, list) else [key])]

    @property
    def ids(self) -> list[int]:
        """A number for each real sample. It is the same on any layout, and new in each pass."""
        batch = self.batch
        seen = Counter[int]()
        ids = []
        for row in batch.rows[: self.count]:
            ids.append(derive(self.seed, *batch.places[row], seen[row], batch.repeats_left))
            seen[row] += 1
        return ids


def weights_of(counts: Sequence[int], uneven: str, reduction: str | None) -> Weights:
    """The weights that turn DDP's mean over the ranks into the gradient of one process."""
    ranks = len(counts)
    if reduction == "sum":
        return tuple(float(ranks if count or uneven != "exact" else 0) for count in counts)
    if reduction == "global" or uneven != "exact" or not any(counts):
        return (1.0,) * ranks
    return tuple(count * ranks / sum(counts) for count in counts)


def in_record_order(places: Sequence[Sequence[Place]]) -> list[tuple[int, int]]:
    """Sort the values of all ranks into the order that one process would have, and return each as (rank, index).

    `places[rank][index]` is the place of that value's record.
    """
    keyed = ((place, rank, index) for rank, own in enumerate(places) for index, place in enumerate(own))
    return [(rank, index) for _, rank, index in sorted(keyed)]


def shallow_copy(data: Any) -> Any:
    """Copy the batch's container, because step functions change it and a filler or repeat needs it as it was loaded."""
    return data.copy() if type(data) in (dict, list) else data
