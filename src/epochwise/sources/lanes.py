"""Shards in a fixed number of lanes, so that the order does not depend on the ranks and workers that host them.

Each lane reads its shards through a shuffle buffer of its own. Steps take from the lanes in turn:

    position   0  1  2  3  4  5 | 6  7  8  9 10 11         4 lanes, 2 ranks, batches of 3
    lane       0  1  2  3  0  1 | 2  3  0  1  2  3
    rank       0  1  0  1  0  1 | 0  1  0  1  0  1

A lane that has run out leaves holes. Filling them would need to know of the other ranks' lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice, repeat
from typing import Any

from epochwise.order.seeds import derive
from epochwise.order.shards import Origin, ShardProgress
from epochwise.order.shuffle import buffered
from epochwise.order.steps import Batch
from epochwise.sources.protocol import Cursor, Loading, PassConfig, RecordFailed, Result, Task
from epochwise.sources.shard_reading import Expected
from epochwise.sources.sharded import ShardCursor, Sharded, name_of, read_shard, shares
from epochwise.utils.messages import EpochwiseError


@dataclass
class Laned(Sharded):
    lanes: int = 1

    kind = "sharded in lanes"
    collates_late = True
    dealt_first = True

    def open(self, config: PassConfig, workers: int) -> Cursor:
        if config.drop_last or config.uneven == "drop":
            raise EpochwiseError(
                "With lanes, many steps near the end of a pass may be short, so none can be dropped. Leave out "
                "drop_last and uneven='drop'."
            )
        return _LaneCursor(self, config, workers)

    def most_workers(self, config: PassConfig) -> int:
        ranks = config.ranks if config.deal else 1
        if self.lanes % ranks:
            fitting = ", ".join(str(each) for each in range(1, self.lanes + 1) if self.lanes % each == 0)
            raise EpochwiseError(
                f"The number of ranks must divide lanes={self.lanes}, but it is {ranks}. These fit: {fitting}."
            )
        return self.lanes // ranks

    def facts(self, config: PassConfig) -> dict[str, Any]:
        return super().facts(config) | self.settings() | {"number of lanes": self.lanes}

    def steps(self, config: PassConfig, workers: int) -> tuple[int | None, bool]:
        return super().steps(config, workers)[0], False


class _LaneCursor(ShardCursor):
    def __init__(self, source: Laned, config: PassConfig, workers: int) -> None:
        super().__init__(source, config, workers)
        self._rank, self._ranks = (config.rank, config.ranks) if config.deal else (0, 1)

    def layout_facts(self) -> dict[str, Any]:
        return Cursor.layout_facts(self)

    def shared_facts(self) -> dict[str, Any]:
        return {"global batch size": self._ranks * self.config.batch_size}

    def readers(self) -> list[Any]:
        config, lanes = self.config, self.source.lanes
        shards = [
            each for (each,) in shares(self.source, config.shard_sizes, ShardProgress(), config.order_seed, lanes, 1)
        ]
        hosted = range(self._rank, lanes, self._ranks)
        start = config.start.taken if config.shared else config.start.steps * config.batch_size
        progress = ShardProgress.from_plain(config.start.shards.to_plain())  # the live one moves on
        bare = config.portable()
        return [
            _Reader(
                {
                    lane: self.source.expected(shards[lane], config.shard_sizes)
                    for lane in hosted[worker :: self.workers]
                },
                progress,
                bare,
                start,
                self._rank,
                self._ranks,
            )
            for worker in range(self.workers)
        ]

    def batches(self, loading: Loading) -> Iterator[Batch]:
        ended: set[int] = set()

        def tasks() -> Iterator[Task]:
            yield from (Task(reader=reader) for reader in self.readers())
            while len(ended) < self.workers:
                yield from (Task() for _ in range(self.workers))

        results = loading.results(tasks())
        while parts := list(islice(results, self.workers)):  # one from each worker
            for worker, part in enumerate(parts):
                if part.error is not None:
                    raise part.error
                ended.update([worker] if part.ended else [])
            if len(ended) < self.workers:
                yield self._merged([part.batch for part in parts], loading)

    def _merged(self, parts: list[Batch], loading: Loading) -> Batch:
        entries = sorted((slot, each, index) for each, part in enumerate(parts) for index, slot in enumerate(part.rows))
        origins = [parts[each].origins[index] for _, each, index in entries]
        self.note_ends(origins)
        batch = Batch([parts[each].data[index] for _, each, index in entries], bool(entries))
        batch.places = [origin[:2] for origin in origins]
        batch.hits, batch.misses = sum(part.hits for part in parts), sum(part.misses for part in parts)
        self.finish(batch, loading)
        # A sample's row is its slot in the step, holes included, so that ranks can be put in one order.
        slots = [slot for slot, _, _ in entries]
        places = dict(zip(slots, batch.places))
        batch.rows, batch.places = (
            [slots[row] for row in batch.rows],
            [places.get(slot, ()) for slot in range(self.config.batch_size)],
        )
        if self.config.shared:
            batch.origins, batch.taken = origins, self._ranks * self.config.batch_size
        return batch


@dataclass
class _Reader:
    """For each step, it loads the records of this rank that come from this worker's lanes."""

    lanes: dict[int, dict[int, Expected]]  # the shards of each
    progress: ShardProgress
    config: PassConfig
    start: int  # the position
    rank: int
    ranks: int

    def __call__(self, job: Any) -> Iterator[Result]:
        total, size, start = job.context.lanes, self.config.batch_size, self.start
        records = {lane: islice(self._lane(job, lane), len(range(lane, start, total)), None) for lane in self.lanes}
        seed = self.config.record_seed if self.config.seeds_records else None
        own = (position for position in count(start) if position % self.ranks == self.rank)
        while records:
            taken: list[Any] = []
            for slot, position in enumerate(islice(own, size)):
                if (lane := position % total) in records:
                    if (pair := next(records[lane], None)) is None:
                        del records[lane]
                    else:
                        taken.append((slot, *pair))
            slots, origins, keys = ([each[column] for each in taken] for column in range(3))
            try:
                batch = job.fetch(keys, [origin[:2] for origin in origins], seed)
            except RecordFailed as failed:
                names = [name_of(job.context, *pair) for pair in zip(origins, keys)]
                raise failed.named(names.__getitem__) from failed.__cause__
            if taken or records:
                yield Result(replace(batch, rows=slots, origins=origins))

    def _lane(self, job: Any, lane: int) -> Iterator[tuple[Origin, Any]]:
        def opening(shard: int) -> None:
            job.marks[1] = shard

        def records() -> Iterator[Any]:
            for shard, expected in self.lanes[lane].items():
                # The buffer's order depends on counts alone, so a shard that is used up need not be read again.
                finished = self.progress.finished(shard)
                yield from (
                    repeat(None, self.progress.count(shard))
                    if finished
                    else read_shard(job.context, shard, expected, opening)
                )

        return buffered(records(), job.context.shuffle, derive(self.config.order_seed, "lane", lane))
