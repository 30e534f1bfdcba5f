"""Shards in a fixed number of lanes, so that the order does not depend on the ranks and workers that host them.

Each lane reads its shards through a shuffle buffer of its own. Steps take from the lanes in turn:

    position   0  1  2  3  4  5 | 6  7  8  9 10 11         4 lanes, 2 ranks, batches of 3
    lane       0  1  2  3  0  1 | 2  3  0  1  2  3
    rank       0  1  0  1  0  1 | 0  1  0  1  0  1

A lane that has run out leaves holes in the steps. To fill them, a rank would need to know the other ranks' lanes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from epochwise.order.seeds import derive
from epochwise.order.shards import Origin, ShardProgress
from epochwise.order.shuffle import buffered
from epochwise.sources.protocol import Cursor, PassConfig, Split
from epochwise.sources.shard_reading import Expected
from epochwise.sources.sharded import ShardCursor, Sharded, fetch_records, read_shards, shares
from epochwise.sources.tasks import Fetched, Items, Reader, ReaderJob, Result
from epochwise.utils.messages import EpochwiseError


@dataclass(kw_only=True)
class Laned(Sharded):
    lanes: int = 1

    kind = "sharded in lanes"
    collates_late = True
    dealt_first = True

    def open(self, config: PassConfig, workers: int) -> Cursor:
        if self.drop_last or config.split.uneven == "drop":
            raise EpochwiseError(
                "With lanes, many steps near the end of a pass may be short, so none can be dropped. Leave out "
                "drop_last and uneven='drop'."
            )
        return _LaneCursor(self, config, workers)

    def most_workers(self, split: Split) -> int:
        _, ranks = split.share
        if self.lanes % ranks:
            fitting = ", ".join(str(each) for each in range(1, self.lanes + 1) if self.lanes % each == 0)
            raise EpochwiseError(
                f"The number of ranks must divide lanes={self.lanes}, but it is {ranks}. These fit: {fitting}."
            )
        return self.lanes // ranks

    def facts(self, config: PassConfig) -> dict[str, object]:
        return super().facts(config) | self.facts_of_sizes() | {"number of lanes": self.lanes}

    def steps(self, split: Split, workers: int) -> tuple[int | None, bool]:
        return super().steps(split, workers)[0], False


class _LaneCursor(ShardCursor):
    source: Laned

    def __init__(self, source: Laned, config: PassConfig, workers: int) -> None:
        super().__init__(source, config, workers)
        self.arrangement = None  # The order does not depend on it.
        self._rank, self._ranks = config.split.share

    def layout_facts(self) -> dict[str, object]:
        return Cursor.layout_facts(self)

    def shared_facts(self) -> dict[str, object]:
        return super().shared_facts() | {"global batch size": self._ranks * self.source.batch_size}

    def readers(self) -> Sequence[Reader]:
        config, lanes, seed = self.config, self.source.lanes, self.config.order.seed
        shards = [each for (each,) in shares(self.source, config.shard_sizes, ShardProgress(), seed, lanes, 1)]
        hosted = range(self._rank, lanes, self._ranks)
        start = config.start.taken if config.split.shared else config.start.steps * self.source.batch_size
        # Copy the progress, because the original changes as steps run.
        progress = ShardProgress.from_plain(config.start.shards.to_plain())
        reader = functools.partial(_LaneReader, progress, seed, config.record_seed, start, self._rank, self._ranks)
        expected = {lane: self.source.expected(shards[lane], config.shard_sizes) for lane in hosted}
        return [reader({lane: expected[lane] for lane in hosted[at :: self.workers]}) for at in range(self.workers)]

    def steps_from(self, results: Iterator[Result]) -> Iterator[Fetched]:
        """Merge one part from each worker into a step. On a resume, the readers skip to the start by themselves."""
        while parts := list(islice(results, self.workers)):
            if not all(part.ended for part in parts):
                yield self._merged([part.fetched for part in parts])

    def _merged(self, parts: list[Fetched]) -> Fetched:
        items: dict[int, object] = {}
        origins: dict[int, Origin] = {}
        for part in parts:
            if part.slots and isinstance(part.content, Items):
                items.update(zip(part.slots, part.content.values))
                origins.update(zip(part.slots, part.origins))
        slots = sorted(items)
        return Fetched(
            Items([items[slot] for slot in slots]),
            places=[(origins[slot].shard, origins[slot].offset) for slot in slots],
            slots=slots,
            origins=[origins[slot] for slot in slots],
            taken=self._ranks * self.source.batch_size,
            hits=sum(part.hits for part in parts),
            misses=sum(part.misses for part in parts),
        )


@dataclass
class _LaneReader:
    """Loads, for each step, the records of this rank that come from this worker's lanes."""

    progress: ShardProgress
    seed: int
    record_seed: int
    start: int  # the position at which the pass starts or resumes
    rank: int
    ranks: int
    lanes: dict[int, dict[int, Expected]]  # the shards of each lane

    def __call__(self, job: ReaderJob[Laned]) -> Iterator[Result]:
        total, size, start = job.context.lanes, job.context.batch_size, self.start
        records = {lane: islice(self._lane(job, lane), len(range(lane, start, total)), None) for lane in self.lanes}
        own = (position for position in count(start) if position % self.ranks == self.rank)
        while records:
            taken: dict[int, tuple[Origin, object]] = {}  # By slot.
            for slot, position in enumerate(islice(own, size)):
                if (lane := position % total) in records:
                    if (pair := next(records[lane], None)) is None:
                        del records[lane]
                    else:
                        taken[slot] = pair
            if taken or records:
                yield Result(replace(fetch_records(job, list(taken.values()), self.record_seed), slots=list(taken)))

    def _lane(self, job: ReaderJob[Laned], lane: int) -> Iterator[tuple[Origin, object] | None]:
        records = read_shards(job.context, self.lanes[lane], self.progress, job.whereabouts)
        return buffered(records, job.context.shuffle, derive(self.seed, "lane", lane))
