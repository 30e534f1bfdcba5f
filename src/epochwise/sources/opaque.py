"""An `IterableDataset` that loads as it yields. Each worker iterates it, and its items are dealt afterwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from epochwise.cache.keys.describe import Describer, Fingerprinter, Undescribable, digest
from epochwise.order.deal import Layout, deal
from epochwise.order.seeds import derive, fold
from epochwise.sources.protocol import Cursor, PassConfig, Result, Source, load_error
from epochwise.sources.pulled import PullCursor
from epochwise.sources.scans import set_epoch
from epochwise.sources.seeding import seed_transforms
from epochwise.utils.generators import isolated
from epochwise.utils.messages import warn

_SAMPLED = 4


class Opaque(Source):
    kind = "opaque"
    separable = False

    def open(self, config: PassConfig, workers: int) -> Cursor:
        return _OpaqueCursor(self, config, workers)

    def steps(self, config: PassConfig, workers: int) -> tuple[int | None, bool]:
        return super().steps(config, workers)[0], workers <= 1  # each worker ends on a short batch of its own

    def with_cache(self, serve: Callable[[Any], Any]) -> Source:
        serve(self.dataset)  # which says that it cannot be cached
        return self

    def for_workers(self, config: PassConfig) -> Any:
        return config.key

    def unloaded(self, config: PassConfig) -> tuple[Source, None]:
        return self, None


class _OpaqueCursor(PullCursor):
    def __init__(self, source: Opaque, config: PassConfig, workers: int) -> None:
        super().__init__(source, config, workers)
        self.seeks = config.shared and workers == 1
        self._name = type(source.dataset).__name__
        self._samples: list[str] = []

    def layout_facts(self) -> dict[str, Any]:
        facts = super().layout_facts() | {"number of workers": self.workers}
        return facts | {"global batch size": self.layout.step_size} if self.config.shared and not self.seeks else facts

    def doing(self, marks: Sequence[int]) -> str:
        return f"loading item {marks[1]} of {self._name}"

    def readers(self) -> list[Any]:
        config = self.config
        number = config.start.number if config.set_epochs else None
        if number is not None:
            set_epoch(self.source.dataset, number)
        if config.deal and config.ranks > 1:
            warn(
                f"{self._name} loads as it yields, so its loading is repeated on every rank, and most of it is thrown "
                "away. To deal the records before they are loaded, use epochwise.Stream(records, transform). If the "
                "dataset splits itself by rank, pass presharded=True."
            )
        skip = config.start.taken if self.seeks else 0
        seeds = [derive(config.pass_seed, "worker", worker) for worker in range(self.workers)]
        return [
            _Reader(worker, number, self.layout, seed if config.seeds_records else None, skip)
            for worker, seed in enumerate(seeds)
        ]

    def receive(self, result: Result) -> None:
        super().receive(result)
        if result.sample is None:
            return
        self.sample = self.sample or result.sample
        self._samples.append(result.sample)
        if self.workers > 1 and self._samples == [result.sample] * self.workers:
            warn(
                f"All {self.workers} workers of {self._name} yield the same records, so an epoch holds each "
                f"{self.workers} times. Split them by get_worker_info() in its __iter__, or use epochwise.Stream, "
                "which does that."
            )


@dataclass
class _Reader:
    """Every rank's worker number k yields the same items, and each rank keeps its share of them."""

    worker: int
    number: int | None  # for `set_epoch`
    layout: Layout
    seed: int | None
    skip: int

    def __call__(self, job: Any) -> Iterator[Result]:
        fingerprint = 0
        samples: list[str] = []
        items = self._items(job)
        spares = [("", item) for index, item in enumerate(islice(items, self.skip)) if index < self.layout.ranks]
        for share in deal(self._entries(job.context, items, samples), self.layout, self.skip, spares):
            for position, (identity, _) in enumerate(share.step, share.start):
                fingerprint = fold(fingerprint, position, identity)
            if share.dropped:
                yield Result(dropped=len(share.own))
                continue
            batch = job.assemble([item for _, (_, item) in share.own + share.padding])
            batch.places = [(self.worker, position) for position, _ in share.own + share.padding]
            batch.records = min(batch.records, len(share.own))
            batch.taken, batch.fingerprint = len(share.step), fingerprint
            yield Result(batch, sample=digest("".join(samples)).hex() if share.start == self.skip else None)

    def _entries(self, key: Any, items: Iterator[Any], samples: list[str]) -> Iterator[tuple[str, Any]]:
        """(identity, item), without the items of other ranks, so that a step does not hold them all in memory."""
        rank, ranks = self.layout.rank, self.layout.ranks
        for index, item in enumerate(items):
            if index < _SAMPLED:
                samples.append(_full_description(item))
            identity = "" if key is None else Fingerprinter().text(key(item))
            yield identity, item if index % ranks == rank or index < ranks else None

    def _items(self, job: Any) -> Iterator[Any]:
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
