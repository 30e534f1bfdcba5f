"""What travels from the workers to the user's step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from fractions import Fraction
from typing import Any

from epochwise.order.seeds import derive
from epochwise.order.shards import Origin

Place = tuple[int, ...]  # where a record stands in its pass, whichever rank loads it


class StopRequest(IntFlag):
    """Ranks join their requests, and the highest counts."""

    END_EPOCH = 1
    SKIP_EPOCH_COMPLETED = 2
    END_RUN = 4
    SKIP_COMPLETED = 8
    OF_ENGINE = 15
    SIGINT = 16  # these two travel the same way, and are for `ResumeHandler`
    SIGTERM = 32
    OUT_OF_STEP = 64  # A plain loop has trained on a batch in another batch's step.


@dataclass(frozen=True)
class Batch:
    """What one rank has loaded for one step. A slot is the index of a record in this rank's share of the step."""

    data: Any = None
    loaded: bool = False  # `data` can be run, if only as padding
    records: int = 0  # of this rank's own
    rows: Sequence[int] = ()  # For each sample in `data`, the slot of its record.
    places: Sequence[Place] = ()  # By slot. A slot that has no record has `()`.
    unclear: bool = False  # its arrays disagree on the number of samples
    taken: int = 0  # this and the next two say how the step moves the position
    fingerprint: int = 0  # of the pass up to and including this step
    origins: Sequence[Origin] = ()
    failures: Mapping[int, str] = field(default_factory=dict)  # By slot: why that record was skipped.
    repeats_left: int = 0
    hits: int = 0
    misses: int = 0


@dataclass(frozen=True)
class Step:
    """What the ranks have agreed on."""

    data: Any
    batch: Batch
    seed: int  # of this pass's records
    counts: tuple[int, ...]  # each rank's real samples
    filler: bool  # this rank holds no record of its own
    weight: float  # of this rank's gradient
    records: int  # this and the next three are for all ranks together
    origins: list[Origin]
    taken: int
    fingerprint: int
    skipped: list[str]  # the records that failed to load, on any rank
    last: bool  # of the pass
    empty_after: int  # steps that follow, but in which no rank holds anything

    @property
    def is_empty(self) -> bool:
        """No rank holds a sample, so it does not run."""
        return not any(self.counts)

    @property
    def is_even(self) -> bool:
        return len(set(self.counts)) == 1

    @property
    def shares(self) -> list[Fraction]:
        """Each rank's part of the step."""
        return [Fraction(count, sum(self.counts)) for count in self.counts]

    @property
    def count(self) -> int:
        return 0 if self.filler else len(self.batch.rows)

    @property
    def ids(self) -> list[int]:
        """A number for each real sample. It is the same on any layout, and new in each pass."""
        batch, seen, ids = self.batch, Counter[int](), []
        for row in batch.rows[: self.count]:
            ids.append(derive(self.seed, *batch.places[row], seen[row], batch.repeats_left))
            seen[row] += 1
        return ids


def in_record_order(places: Sequence[Sequence[Place]]) -> list[tuple[int, int]]:
    """From the places of each rank's values: the rank and index of each value, in the order that one process has."""
    keyed = ((place, rank, index) for rank, own in enumerate(places) for index, place in enumerate(own))
    return [(rank, index) for _, rank, index in sorted(keyed)]


def shallow_copy(data: Any) -> Any:
    """Step functions pop from and assign to the batch, and a filler or repeat needs it as it was loaded."""
    return data.copy() if type(data) in (dict, list) else data
