"""An `IterableDataset` that loads as it yields. Each worker iterates it, and its items are dealt afterwards."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.order.deal import Layout, deal
from epochwise.order.seeds import derive, fold
from epochwise.sources.load import Loadable
from epochwise.sources.protocol import Cursor, PassConfig, Source
from epochwise.sources.pulled import PullCursor
from epochwise.sources.scans import set_epoch
from epochwise.sources.seeding import seed_transforms
from epochwise.sources.survey import FIRST, Survey
from epochwise.sources.tasks import Fetched, Reader, ReaderJob, RecordFailed, Result, Whereabouts, load_error
from epochwise.utils.generators import isolated
from epochwise.utils.messages import warn

_SAMPLED = 4


class Opaque(Source):
    kind = "opaque"
    separable = False

    @property
    def order_is_users(self) -> bool:
        return True

    def keys(self, config: PassConfig) -> Iterable[object]:
        set_epoch(self.dataset, config.start.number)
        seed_transforms(self.dataset, config.order_seed)
        return isolated(self.dataset, config.order_seed)

    def open(self, config: PassConfig, workers: int) -> Cursor:
        return _OpaqueCursor(self, config, workers)

    def steps(self, config: PassConfig, workers: int) -> tuple[int | None, bool]:
        # With several workers the count is only a forecast, because each ends on a short batch of its own.
        return super().steps(config, workers)[0], workers <= 1

    def with_cache(self, serve: Callable[[Any], Loadable]) -> Source:
        serve(self.dataset)  # This only warns that the dataset cannot be cached.
        return self

    def for_workers(self, config: PassConfig) -> Callable[[Any], object] | None:
        return config.key

    def probe(self, config: PassConfig) -> Reader:
        return _Reader(0, config.portable(), Layout(), 0).probe

    def unloaded(self, config: PassConfig) -> tuple[Source, None]:
        return self, None


class _OpaqueCursor(PullCursor):
    def __init__(self, source: Opaque, config: PassConfig, workers: int) -> None:
        super().__init__(source, config, workers)
        self.seeks = config.shared and workers == 1
        self._name = type(source.dataset).__name__
        self._surveys: dict[int, Survey] = {}

    def layout_facts(self) -> dict[str, object]:
        facts = super().layout_facts() | {"number of workers": self.workers}
        if self.config.shared and not self.seeks:
            facts["global batch size"] = self.layout.step_size
        return facts

    def doing(self, worker: Whereabouts) -> str:
        return f"loading item {worker.reading} of {self._name}"

    def readers(self) -> Sequence[Reader]:
        config = self.config
        if config.set_epochs:
            set_epoch(self.source.dataset, config.start.number)
        if config.deal and config.ranks > 1:
            warn(
                f"{self._name} loads as it yields, so its loading is repeated on every rank, and most of it is thrown "
                "away. To deal the records before they are loaded, use epochwise.Stream(records, transform). If the "
                "dataset splits itself by rank, pass presharded=True."
            )
        skip = config.start.taken if self.seeks else 0
        return [_Reader(worker, config.portable(), self.layout, skip) for worker in range(self.workers)]

    def receive(self, result: Result, worker: int) -> None:
        super().receive(result, worker)
        if not result.surveys:
            return
        self._surveys[worker] = result.surveys[0]
        if self.config.deal and self.config.key is None:
            self.survey = Survey(complete=sum(each.complete for each in self._surveys.values()) == self.workers)
            for _, each in sorted(self._surveys.items()):
                self.survey.absorb(each)
        starts = [each.start(_SAMPLED) for each in self._surveys.values() if each.count]
        if self.workers > 1 and starts and starts == [starts[0]] * self.workers:
            warn(
                f"All {self.workers} workers of {self._name} yield the same records, so an epoch holds each "
                f"{self.workers} times. Split them by get_worker_info() in its __iter__, or use epochwise.Stream, "
                "which does that."
            )


@dataclass
class _Reader:
    """Reads one worker's items. Worker k yields the same items on every rank, and each rank keeps its share."""

    worker: int
    config: PassConfig
    layout: Layout
    skip: int

    def __call__(self, job: ReaderJob[Callable[[Any], object] | None]) -> Iterator[Result]:
        fingerprint = 0
        survey = Survey()
        items = self._items(job)
        spares = [("", item) for index, item in enumerate(islice(items, self.skip)) if index < self.layout.ranks]
        for share in deal(self._entries(job.context, items, survey), self.layout, self.skip, spares):
            fingerprint = fold(fingerprint, share.start, (identity for identity, _ in share.step))
            if share.dropped:
                yield Result(dropped=len(share.own))
                continue
            dealt = share.own + share.padding
            try:
                content = job.assemble([item for _, (_, item) in dealt])
            except RecordFailed as failed:
                names = [f"item {position} of {type(job.dataset).__name__}" for position, _ in dealt]
                raise failed.named(names.__getitem__) from failed.__cause__
            places = [(self.worker, position) for position, _ in dealt]
            fetched = Fetched(content, places, own_items=len(share.own), taken=len(share.step), fingerprint=fingerprint)
            yield Result(fetched, surveys=[copy.deepcopy(survey)] if share.start - self.skip < FIRST else [])
        yield Result(ended=True, surveys=[replace(survey, complete=True)])

    def probe(self, job: ReaderJob[object]) -> Iterator[Result]:
        yield Result(surveys=[Survey.of(self._items(job)) for _ in range(2)])

    def _entries(
        self, key: Callable[[Any], object] | None, items: Iterator[object], survey: Survey
    ) -> Iterator[tuple[str, object]]:
        """Yield (identity, item).

        Other ranks' items are replaced by None, so that a step does not keep them in memory.
        """
        rank, ranks = self.layout.rank, self.layout.ranks
        for index, item in enumerate(items):
            if index < _SAMPLED or (ranks > 1 and key is None):
                survey.add(item)
            identity = "" if key is None else Fingerprinter().text(key(item))
            yield identity, item if index % ranks == rank or index < ranks else None

    def _items(self, job: ReaderJob[object]) -> Iterator[object]:
        dataset = items = job.dataset
        config = self.config
        if config.set_epochs:
            set_epoch(dataset, config.start.number)
        if config.seeds_records:
            seed = derive(config.order_seed, "worker", self.worker)
            seed_transforms(dataset, seed)
            items = dataset if job.in_thread else isolated(dataset, seed)
        whereabouts = job.whereabouts
        whereabouts.note_reading(0)
        try:
            for item in items:
                yield item
                whereabouts.note_reading(whereabouts.reading + 1)
        except Exception as error:
            raise load_error(f"item {whereabouts.reading} of {type(dataset).__name__}", error) from error
