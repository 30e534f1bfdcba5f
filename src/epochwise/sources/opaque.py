"""An `IterableDataset` that loads as it yields. Each worker iterates it, and its items are dealt afterwards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.order.deal import Layout, deal
from epochwise.order.position import Facts
from epochwise.order.seeds import derive, fold
from epochwise.sources.epochs import set_epoch
from epochwise.sources.load import Loadable
from epochwise.sources.protocol import MOST_MARKS, Cursor, Identify, Order, PassConfig, Serve, Source, Split
from epochwise.sources.pulled import PullCursor
from epochwise.sources.seeding import seed_transforms
from epochwise.sources.tasks import Fetched, Reader, ReaderJob, RecordFailed, Result, Whereabouts, load_error
from epochwise.utils.generators import isolated
from epochwise.utils.messages import EpochwiseError, warn

_FIRST = 4  # how many items of each worker are compared with those of the others, also if they are on a GPU


@dataclass(kw_only=True)
class Opaque(Source):
    is_dry: bool = False  # A dry run counts the records that come twice, and does not stop at them.

    kind = "opaque"
    separable = False

    def open(self, config: PassConfig, workers: int) -> Cursor:
        return _OpaqueCursor(self, config, workers)

    def steps(self, split: Split, workers: int) -> tuple[int | None, bool]:
        # With several workers the count is only a forecast, because each ends on a short batch of its own.
        return super().steps(split, workers)[0], workers <= 1

    def with_cache(self, serve: Serve) -> Source:
        serve(cast(Loadable, self.dataset))  # This only warns that the dataset cannot be cached.
        return self

    def for_workers(self, config: PassConfig) -> Identify | None:
        return config.key

    def unloaded(self, config: PassConfig) -> tuple[Source, None]:
        return replace(self, is_dry=True), None


class _OpaqueCursor(PullCursor):
    def __init__(self, source: Opaque, config: PassConfig, workers: int) -> None:
        super().__init__(source, config, workers)
        self.seeks = config.split.shared and workers == 1
        self._is_dry = source.is_dry
        self._name = type(source.dataset).__name__
        self._starts: list[list[int]] = [[] for _ in range(workers)]  # the marks of each worker's first items
        self._fingerprint = 0

    def layout_facts(self) -> Facts:
        facts = super().layout_facts() | {"number of workers": self.workers}
        if self.config.split.shared and not self.seeks:
            facts["global batch size"] = self.layout.step_size
        return facts

    def doing(self, worker: Whereabouts) -> str:
        return f"loading item {worker.reading} of {self._name}"

    def readers(self) -> Sequence[Reader]:
        order, split = replace(self.config.order, map_ahead=None), self.config.split
        if order.sets_epoch:
            set_epoch(self.source.dataset, order.epoch)
        if split.deal and split.ranks > 1:
            warn(
                f"{self._name} loads as it yields, so its loading is repeated on every rank, and most of it is thrown "
                "away. To deal the records before they are loaded, use epochwise.Stream(records, transform). If the "
                "dataset splits itself by rank, pass presharded=True."
            )
        skip = self.config.start.taken if self.seeks else 0
        marked = MOST_MARKS // self.workers if split.presharded else _FIRST
        return [_ItemReader(worker, order, self.layout, skip, marked) for worker in range(self.workers)]

    def receive(self, result: Result, worker: int) -> None:
        super().receive(result, worker)
        # Each step's fingerprint is to cover the steps before it, from all workers.
        self._fingerprint = derive(self._fingerprint, result.fetched.fingerprint)
        result.fetched = replace(result.fetched, fingerprint=self._fingerprint)
        if self.config.split.presharded:
            self.marks += result.marks
        start = self._starts[worker]
        is_news = len(start) < _FIRST and (result.marks or result.ended)
        start += result.marks[: _FIRST - len(start)]
        is_whole = len(start) == _FIRST or (start and result.ended)
        if self.workers > 1 and is_news and is_whole and self._starts == [start] * self.workers:
            text = (
                f"All {self.workers} workers of {self._name} yield the same records, so an epoch holds each "
                f"{self.workers} times. Split them by get_worker_info() in its __iter__, or use epochwise.Stream, "
                "which does that."
            )
            # Fewer items, or items that look alike, may be equal by chance.
            if len(set(start)) == _FIRST and not self._is_dry:
                raise EpochwiseError(text)
            warn(text)


@dataclass
class _ItemReader:
    """Reads one worker's items. Worker k yields the same items on every rank, and each rank keeps its share."""

    worker: int
    order: Order
    layout: Layout
    skip: int
    marked: int  # how many of its first items get a mark

    def __call__(self, job: ReaderJob[Identify | None]) -> Iterator[Result]:
        items = self._items(job)
        spares = [("", item) for index, item in enumerate(islice(items, self.skip)) if index < self.layout.ranks]
        for share in deal(self._entries(job.context, items), self.layout, self.skip, spares):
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
            texts = [text for text, _ in share.step]
            fingerprint = fold(0, share.start, texts) if self.layout.ranks > 1 else 0
            fetched = Fetched(content, places, own_items=len(share.own), taken=len(share.step), fingerprint=fingerprint)
            yield Result(fetched, marks=list(map(derive, texts[: max(self.skip + self.marked - share.start, 0)])))

    def _entries(self, key: Identify | None, items: Iterator[object]) -> Iterator[tuple[str, object]]:
        """Yield each item with the text that identifies it, where ranks or workers compare that.

        Other ranks' items are replaced by None, so that a step does not keep them in memory.
        """
        rank, ranks = self.layout.rank, self.layout.ranks
        for index, item in enumerate(items):
            text = ""
            if ranks > 1 or index < self.marked:
                text = Fingerprinter(reads_devices=index < _FIRST).text(item if key is None else key(item))
            yield text, item if index % ranks == rank or index < ranks else None

    def _items(self, job: ReaderJob[object]) -> Iterator[object]:
        dataset = items = job.dataset
        if self.order.sets_epoch:
            set_epoch(dataset, self.order.epoch)
        if job.seeds_records:
            seeds = self.order.seeds.derived("worker", self.worker)
            seed_transforms(dataset, seeds.torch)
            items = dataset if job.in_thread else isolated(dataset, seeds)
        whereabouts = job.whereabouts
        whereabouts.reading = 0
        try:
            for item in items:
                yield item
                whereabouts.reading += 1
        except Exception as error:
            raise load_error(f"item {whereabouts.reading} of {type(dataset).__name__}", error) from error
