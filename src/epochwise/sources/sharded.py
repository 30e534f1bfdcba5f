"""A stream of shards, of which each worker opens its own."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, repeat
from typing import Any

from epochwise.cache.keys.describe import Fingerprinter, digest
from epochwise.order.deal import Layout, deal
from epochwise.order.seeds import derive
from epochwise.order.shards import Origin, ShardProgress, assign
from epochwise.order.shuffle import buffered, permutation
from epochwise.order.steps import Place
from epochwise.sources.load import Load
from epochwise.sources.protocol import Cursor, PassConfig, Source, Split
from epochwise.sources.pulled import PullCursor
from epochwise.sources.shard_reading import Expected, records_of
from epochwise.sources.tasks import Fetched, Reader, ReaderJob, RecordFailed, Result, Whereabouts
from epochwise.utils.messages import brief

_END = object()


@dataclass(kw_only=True)
class Sharded(Source):
    shards: Sequence[object] = ()
    read: Callable[[Any], Iterable[object]] = iter
    sizes: dict[int, int] = field(default_factory=dict)
    retries: int = 0
    # For each shard's index, the shard that an earlier pass of this stream read there, and how many records it gave.
    counted: dict[int, tuple[object, int]] = field(default_factory=dict)

    kind = "sharded"

    def open(self, config: PassConfig, workers: int) -> Cursor:
        return ShardCursor(self, config, workers)

    def facts(self, config: PassConfig) -> dict[str, object]:
        # With `key=`, paths may differ by machine, so only the file names are compared.
        by_name = config.key is not None
        shards = [os.path.basename(x) if by_name and isinstance(x, str | os.PathLike) else x for x in self.shards]
        listed = f"{len(shards)} shards with the checksum {digest(Fingerprinter().text(shards)).hex()[:12]}"
        return super().facts(config) | {"list of shards": listed}

    def facts_of_sizes(self) -> dict[str, object]:
        sizes = f"given, with the checksum {digest(repr(self.sizes)).hex()[:12]}" if self.sizes else "not given"
        return {"list of sizes": sizes}

    def layout(self, split: Split) -> Layout:
        return Layout(0, 1, self.batch_size, self.drop_last)

    def steps(self, split: Split, workers: int) -> tuple[int | None, bool]:
        _, ranks = split.share
        return self.length and self.layout(split).steps(-(-self.length // ranks)), ranks == 1 and workers <= 1

    def for_workers(self, config: PassConfig) -> "Sharded":
        return replace(self, load=Load(), counted={})

    def version(self) -> object:
        return self.length, list(map(id, self.shards))

    def expected(self, shards: Iterable[int], saved: Mapping[int, int]) -> dict[int, Expected]:
        counted = {index: self.counted.get(index, (None, 0)) for index in shards}
        return {
            index: Expected(count if shard is self.shards[index] else 0, self.sizes.get(index, 0), saved.get(index, 0))
            for index, (shard, count) in counted.items()
        }

    def unloaded(self, config: PassConfig) -> tuple[Source, None]:
        return replace(self, load=Load()), None


class ShardCursor(PullCursor):
    source: Sharded

    def __init__(self, source: Sharded, config: PassConfig, workers: int) -> None:
        super().__init__(source, config, workers)
        self.seeks = self.has_origins = config.split.shared
        self.dealt = False
        self._shards = list(source.shards)  # The user may change the list for the next pass.
        readers = f"{config.split.ranks} ranks with {workers} workers and batches of {source.batch_size}"
        if self.seeks and (not config.start.begun or config.start.readers == readers):
            self.arrangement = readers

    def layout_facts(self) -> dict[str, object]:
        return super().layout_facts() | ({} if self.seeks else {"number of workers": self.workers})

    def shared_facts(self) -> dict[str, object]:
        return self.source.facts_of_sizes()

    def doing(self, worker: Whereabouts) -> str:
        return f"reading or loading records of shard {brief(self.source.shards[worker.reading])}"

    def name(self, place: Place) -> str:
        return f"record {place[1]} of shard {brief(self.source.shards[place[0]])}"

    def shard_sizes(self, progress: ShardProgress) -> dict[int, int]:
        sizes = {shard: progress.count(shard) for shard in range(len(self._shards))} if self.seeks else {}
        self.note_sizes(sizes)  # The next pass may give this rank a shard that another rank has read.
        return sizes

    def receive(self, result: Result, worker: int) -> None:
        self.note_sizes({origin.shard: origin.offset + 1 for origin in result.fetched.origins if origin.last})
        super().receive(result, worker)

    def note_sizes(self, sizes: Mapping[int, int]) -> None:
        self.source.counted.update({index: (self._shards[index], size) for index, size in sizes.items()})

    def readers(self) -> Sequence[Reader]:
        config, split = self.config, self.config.split
        # Copy the progress, because the original changes as steps run.
        progress = ShardProgress.from_plain(config.start.shards.to_plain())
        rank, ranks = split.share
        # The same readers go on with the shares that they had. Others divide what is left. Ranks that are not in
        # lockstep know only their own progress, and must still all split the shards alike.
        goes_on = self.arrangement is not None
        common = ShardProgress() if goes_on or (split.uneven == "free" and ranks > 1) else progress
        own = shares(self.source, config.shard_sizes, common, config.order.seed, ranks, self.workers)[rank]
        own = [[shard for shard in share if goes_on or not progress.finished(shard)] for share in own]
        turns = [goes_on * self.layout.steps(sum(map(progress.count, share))) for share in own]
        reader = functools.partial(_ShardReader, progress, self.layout, config.order.seed, config.record_seed, goes_on)
        return [
            reader(self.source.expected(share, config.shard_sizes), waits=had == max(turns) > min(turns))
            for share, had in zip(own, turns)
        ]


@dataclass
class _ShardReader:
    progress: ShardProgress
    layout: Layout
    seed: int
    record_seed: int
    goes_on: bool  # whether it continues the order that the pass had before a resume
    shards: dict[int, Expected]
    waits: bool  # whether it has had its turn in the round of the workers that the pass was stopped in

    def __call__(self, job: ReaderJob[Sharded]) -> Iterator[Result]:
        if self.waits:
            yield Result(dropped=0)

        def unused(pair: tuple[Origin, object] | None) -> bool:
            return pair is not None and not self.progress.holds(pair[0].shard, pair[0].offset)

        # To repeat its order, the buffer must also see the records that have been used.
        read = read_shards(job.context, self.shards, self.progress, job.whereabouts)
        seed = buffer_seed(self.seed, self.shards)
        shuffled = buffered(read if self.goes_on else filter(unused, read), job.context.shuffle, seed)
        records = (pair for pair in shuffled if pair and unused(pair))
        for share in deal(records, self.layout):
            if share.dropped:
                yield Result(dropped=len(share.step))
            else:
                yield Result(fetch_records(job, share.step, self.record_seed))


def fetch_records(job: ReaderJob[Sharded], records: Sequence[tuple[Origin, object]], seed: int) -> Fetched:
    """Load records that were read from shards. Only the worker has them, so it is the one to name a bad one."""

    def name(index: int) -> str:
        origin, record = records[index]
        return f"record {origin.offset} of shard {brief(job.context.shards[origin.shard])}, {brief(record)},"

    origins = [origin for origin, _ in records]
    places = [(origin.shard, origin.offset) for origin in origins]
    try:
        content = job.fetch([record for _, record in records], places, seed)
    except RecordFailed as failed:
        raise failed.named(name) from failed.__cause__
    return Fetched(content, places, origins=origins)


def shares(
    source: Sharded, learned: Mapping[int, int], progress: ShardProgress, seed: int, ranks: int, workers: int
) -> list[list[list[int]]]:
    """The unfinished shards, as `shares[rank][worker]`. Sizes only balance the load, so wrong ones lose no record."""
    order = [shard for shard in permutation(len(source.shards), derive(seed, "shards")) if not progress.finished(shard)]
    sizes = {**source.sizes, **learned}
    left = {shard: max(sizes[shard] - progress.count(shard), 0) for shard in order if shard in sizes}
    return [assign(share, left, workers) for share in assign(order, left, ranks)]


def buffer_seed(seed: int, share: Iterable[int]) -> int:
    return derive(seed, "buffer", *list(share)[:1])


def read_shards(
    source: Sharded, share: Mapping[int, Expected], progress: ShardProgress, whereabouts: Whereabouts
) -> Iterator[tuple[Origin, object] | None]:
    """One reader's records. A buffer's order depends on counts alone, so a used-up shard gives None for each."""
    for shard, expected in share.items():
        if progress.finished(shard):
            yield from repeat(None, progress.count(shard))
            continue
        whereabouts.reading = shard
        records = records_of(source.read, source.shards[shard], source.retries, expected)
        for offset, (record, following) in enumerate(pairwise(chain(records, [_END]))):
            yield Origin(shard, offset, following is _END), record
