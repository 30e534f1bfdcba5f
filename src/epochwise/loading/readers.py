"""Sources that each worker reads for itself: shards, and opaque iterable datasets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from epochwise.basics.generators import isolated
from epochwise.basics.messages import brief
from epochwise.cache.describe import Describer, Fingerprinter, Undescribable, digest
from epochwise.loading.job import Job, RecordFailed, Result, load_error, seeds_for
from epochwise.order.deal import Layout, deal
from epochwise.order.seeds import fold
from epochwise.order.shards import ShardProgress
from epochwise.ranks.lockstep import Batch
from epochwise.sources.scans import set_epoch
from epochwise.sources.seeding import seed_transforms
from epochwise.sources.shards import read_shards

_SAMPLED = 4


@dataclass
class ShardReader:
    share: list[int]
    progress: ShardProgress
    layout: Layout
    seed: int
    record_seed: int | None

    def __call__(self, job: Job) -> Iterator[Result]:
        source = job.shards
        assert source is not None

        def opening(shard: int) -> None:
            job.marks[1] = shard

        for hand in deal(read_shards(source, self.share, self.progress, self.seed, opening), self.layout):
            if hand.dropped:
                yield Result(dropped=len(hand.step))
                continue
            origins, records = [origin for origin, _ in hand.step], [record for _, record in hand.step]
            seeds = None if self.record_seed is None else seeds_for(self.record_seed, *(each[:2] for each in origins))
            try:
                batch = job.fetch(records, seeds)
            except RecordFailed as failed:
                shard, offset, _ = origins[failed.index]
                what = f"record {offset} of shard {brief(source.shards[shard])}, {brief(records[failed.index])},"
                raise load_error(what, failed.__cause__ or failed) from failed.__cause__
            yield Result(replace(batch, records=len(records), origins=origins))


@dataclass
class OpaqueReader:
    """Every rank's worker number k yields the same items, and each rank keeps its share of them."""

    number: int | None  # for `set_epoch`
    layout: Layout
    seed: int | None
    skip: int

    def __call__(self, job: Job) -> Iterator[Result]:
        fingerprint = 0
        samples: list[str] = []
        items = self._items(job)
        spares = [("", item) for index, item in enumerate(islice(items, self.skip)) if index < self.layout.ranks]
        for hand in deal(self._entries(job, items, samples), self.layout, self.skip, spares):
            for position, (identity, _) in enumerate(hand.step, hand.start):
                fingerprint = fold(fingerprint, position, identity)
            if hand.dropped:
                yield Result(dropped=len(hand.own))
                continue
            own = [item for _, (_, item) in hand.own + hand.padding]
            batch = job.assemble(own) if own else Batch()
            batch.records, batch.taken, batch.fingerprint = len(hand.own), len(hand.step), fingerprint
            yield Result(batch, sample=digest("".join(samples)).hex() if hand.start == self.skip else None)

    def _entries(self, job: Job, items: Iterator[Any], samples: list[str]) -> Iterator[tuple[str, Any]]:
        """(identity, item), without the items of other ranks, so that a step does not hold them all in memory."""
        rank, ranks = self.layout.rank, self.layout.ranks
        for index, item in enumerate(items):
            if index < _SAMPLED:
                samples.append(_full_description(item))
            identity = "" if job.key is None else Fingerprinter().text(job.key(item))
            yield identity, item if index % ranks == rank or index < ranks else None

    def _items(self, job: Job) -> Iterator[Any]:
        dataset = items = job.dataset
        if self.number is not None:
            set_epoch(dataset, self.number)
        if self.seed is not None:
            seed_transforms(dataset, self.seed)
            items = dataset if job.in_thread else isolated(dataset, self.seed)
        job.marks[1] = 0
        try:
            for item in items:
                yield item
                job.marks[1] += 1
        except Exception as error:
            raise load_error(f"item {job.marks[1]} of {type(dataset).__name__}", error) from error


def _full_description(item: Any) -> str:
    try:
        return Describer().text(item)
    except (Undescribable, RecursionError):
        return Fingerprinter().text(item)
