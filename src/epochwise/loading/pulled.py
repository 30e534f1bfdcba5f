"""Reading a source that each worker opens for itself."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from epochwise.basics.messages import brief, warn
from epochwise.cache.describe import Fingerprinter, digest
from epochwise.loading.crew import Crew
from epochwise.loading.job import RecordFailed, Task, load_error
from epochwise.loading.plan import Plan
from epochwise.loading.readers import OpaqueReader, ShardReader
from epochwise.loading.reading import Reading
from epochwise.order.seeds import derive
from epochwise.order.shards import ShardProgress
from epochwise.ranks.lockstep import Batch
from epochwise.sources.kinds import Sharded
from epochwise.sources.recipe import Recipe
from epochwise.sources.scans import set_epoch
from epochwise.sources.shards import shares


class PulledReading(Reading):
    """Each worker reads for itself, and this process asks them for batches in turn."""

    def __init__(self, data: Any, recipe: Recipe, plan: Plan, crew: Crew) -> None:
        super().__init__(data, recipe, plan, crew)
        self._ended: set[int] = set()
        self._samples: list[str] = []
        # Without a position that is common to the readers, batches are loaded again and thrown away.
        self._by_position = plan.one_source and (isinstance(recipe.source, Sharded) or self.workers.count == 1)
        self._pulled = islice(self._pull(), 0 if self._by_position else plan.start.steps, None)

    def source_facts(self) -> dict[str, Any]:
        source = self.recipe.source
        if not isinstance(source, Sharded):
            return super().source_facts()
        by_name = self.plan.key is not None  # then paths may differ by machine
        shards = [
            os.path.basename(each) if by_name and isinstance(each, str | os.PathLike) else each
            for each in source.shards
        ]
        listed = f"{len(shards)} shards with the checksum {digest(Fingerprinter().text(shards)).hex()[:12]}"
        return super().source_facts() | {"list of shards": listed}

    def layout_facts(self) -> dict[str, Any]:
        facts = super().layout_facts()
        if isinstance(self.recipe.source, Sharded) and self._by_position:
            return facts
        facts["number of workers"] = self.workers.count
        return (
            facts | {"global batch size": self.layout.step_size}
            if self.plan.one_source and not self._by_position
            else facts
        )

    def records_left(self) -> int:
        return sum(batch.records for batch in self._pulled)

    def _batches(self) -> Iterator[Batch]:
        for batch in self._pulled:
            try:
                yield self._finish(batch)
            except RecordFailed as failed:
                raise load_error(f"the record at {batch.origins[failed.index]}", failed) from failed.__cause__

    def _pull(self) -> Iterator[Batch]:
        for number, result in enumerate(self._results(self._tasks())):
            if result.error is not None:
                raise result.error
            self.dropped += result.dropped
            if result.sample is not None:
                self._compare_workers(result.sample)
            if result.ended:
                self._ended.add(number % self.workers.count)
            elif result.batch.loaded or result.batch.taken:
                if not self.plan.one_source:
                    result.batch.origins = []
                yield result.batch

    def _tasks(self) -> Iterator[Task]:
        for reader in self._readers():
            yield Task(reader=reader)
        while len(self._ended) < self.workers.count:
            yield Task()

    def _readers(self) -> list[Any]:
        source, plan, count = self.recipe.source, self.plan, self.workers.count
        if isinstance(source, Sharded):
            progress = ShardProgress.from_plain(plan.start.shards.to_plain())  # the live one moves on
            rank, ranks = (plan.rank, plan.ranks) if plan.deal else (0, 1)
            own = shares(source, plan.shard_sizes, progress, plan.pass_seed, ranks, count)[rank]
            record_seed = self._record_seed if self._seeds else None
            return [ShardReader(share, progress, self.layout, plan.pass_seed, record_seed) for share in own]
        number = plan.start.number if self.recipe.set_epochs else None
        if number is not None:
            set_epoch(source.dataset, number)
        if plan.deal and plan.ranks > 1:
            warn(
                f"{type(source.dataset).__name__} loads as it yields, so its loading is repeated on every rank, and "
                "most of it is thrown away. To deal the records before they are loaded, use epochwise.Stream(records, "
                "transform). If the dataset splits itself by rank, pass presharded=True."
            )
        skip = plan.start.taken if self._by_position else 0
        seeds = [derive(plan.pass_seed, "worker", worker) if self._seeds else None for worker in range(count)]
        return [OpaqueReader(number, self.layout, seed, skip) for seed in seeds]

    def _compare_workers(self, sample: str) -> None:
        self.sample = self.sample or sample
        self._samples.append(sample)
        count = self.workers.count
        if count > 1 and self._samples == [sample] * count:
            warn(
                f"All {count} workers of {type(self.recipe.source.dataset).__name__} yield the same records, so an "
                f"epoch holds each {count} times. Split them by get_worker_info() in its __iter__, or use "
                "epochwise.Stream, which does that."
            )

    def _doing(self, worker: int) -> str:
        source, mark = self.recipe.source, self.workers.marks(worker)[1]
        if isinstance(source, Sharded):
            return f"reading or loading records of shard {brief(source.shards[mark])}"
        return f"loading item {mark} of {type(source.dataset).__name__}"
