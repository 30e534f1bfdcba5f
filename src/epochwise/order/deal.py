"""Which rank gets which record.

Seven records, batches of 2, two ranks:

    position   0  1  2  3 | 4  5  6
    rank       0  1  0  1 | 0  1  0
    step       0          | 1 (short)

A step holds the same records in any layout with the same `batch_size * ranks`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """How records are cut into steps, and which rank is asking."""

    rank: int = 0
    ranks: int = 1
    batch_size: int = 1
    drop_last: bool = False
    uneven: str = "exact"

    @property
    def step_size(self) -> int:
        return self.batch_size * self.ranks

    @property
    def smallest_step(self) -> int:
        """A last step with fewer records than this is dropped."""
        if self.drop_last:
            return self.step_size
        return self.ranks if self.uneven == "drop" else 1

    def short_step(self, records: int) -> list[int]:
        """Each rank's records in the last step, or nothing if that step is full or is dropped."""
        rest = records % self.step_size
        return [len(range(rank, rest, self.ranks)) for rank in range(self.ranks)] if rest >= self.smallest_step else []

    def steps(self, records: int) -> int:
        """The steps that this rank runs. With uneven="free", it skips a short last step that has no record for it."""
        full, rest = divmod(records, self.step_size)
        has_record_in_rest = self.uneven != "free" or rest > self.rank
        runs_short_step = rest >= self.smallest_step and has_record_in_rest
        return full + runs_short_step


@dataclass(frozen=True)
class Share(Generic[T]):
    """One step, as one rank sees it."""

    start: int  # position of the step's first record
    step: list[T]  # the records of all ranks
    own: list[tuple[int, T]]  # (position, record)
    padding: list[tuple[int, T]]  # repeats that follow `own` in the batch
    dropped: bool


def deal(records: Iterable[T], layout: Layout, start: int = 0, spares: Sequence[T] = ()) -> Iterator[Share[T]]:
    """Cut records, numbered from `start`, into steps. Only the last step can be short.

    Padding repeats the first records of the pass. If `start` is past those records, pass them as `spares`.
    """
    # A generator hides the source's `__iter__`, which `islice` calls each time and which rewinds some iterators.
    stream = (record for record in records)
    while step := list(islice(stream, layout.step_size)):
        padded = step
        if layout.uneven == "pad":
            spares = spares or step[: layout.ranks]
            padded = step + list(islice(cycle(spares), -len(step) % layout.ranks))
        mine = [(start + index, padded[index]) for index in range(layout.rank, len(padded), layout.ranks)]
        real = len(range(layout.rank, len(step), layout.ranks))
        yield Share(start, step, mine[:real], mine[real:], dropped=len(step) < layout.smallest_step)
        if len(step) < layout.step_size:
            return  # some sources fail when they are read past their end
        start += len(step)
