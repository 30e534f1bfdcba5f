"""Goes through a loader as one rank would, and notes which records come, without loading them where it can."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.feed.opener import Opener
from epochwise.feed.sameness import generator_marks, seeded_alike, with_rank_seeds
from epochwise.order.position import PassPosition
from epochwise.order.seeds import derive
from epochwise.sources.protocol import Identify, PassConfig, Split
from epochwise.sources.samplers import samplers_of
from epochwise.sources.spec import LoaderSpec, spec_of
from epochwise.utils.generators import globals_kept
from epochwise.utils.messages import EpochwiseError, with_progress
from epochwise.utils.walk import replaced


@dataclass
class DryEpoch:
    records: list[int] = field(default_factory=list)  # a number for each record's identity, in order
    steps: int = 0
    cut_short: bool = False
    shuffled: bool = False
    by_chance: bool = False  # whether the sampler draws with weights or replacement
    error: Exception | None = None


@dataclass
class _Identify:
    """A `collate_fn` that returns a number for the identity of each record, in place of a batch."""

    key: Identify | None
    batched: bool
    record: Identify | None = None

    def __call__(self, items: Any) -> list[int]:
        records = items if self.batched else [items]
        records = records if self.record is None else map(self.record, records)
        return [derive(Fingerprinter().text(each if self.key is None else self.key(each))) for each in records]


class DryRun:
    def __init__(self, ranks: int, *, handlers: bool, presharded: bool, key: Identify | None, max_steps: int) -> None:
        self._ranks = ranks
        self._handlers = handlers
        self._presharded = presharded
        self._key = key
        self._max_steps = max_steps
        self._shared: tuple[str, ...] = ()  # as in `Seeding`
        self._bare: tuple[Any, Any] = None, None  # a loader, and its copy without the transform

    def settle_seeds(self, as_rank: Callable[[int, Callable[[object], list[int]]], list[int]]) -> None:
        """See, as a job would, which generators presharded ranks have seeded alike.

        `as_rank(rank, look)` calls `look` with that rank's loader, and returns the result.
        """
        if not (self._handlers and self._presharded):
            return
        config = self._config(1, 0, self._ranks, deal=False)
        everyone = []
        for rank in range(self._ranks):
            with globals_kept():
                everyone.append(as_rank(rank, lambda data: generator_marks(spec_of(data, config))))
        self._shared = seeded_alike(everyone)

    def read(self, loader: object, rank: int, epoch: int) -> DryEpoch:
        deal = self._handlers and not self._presharded
        return self._epoch(loader, self._config(epoch, rank, self._ranks, deal=deal), whole=False)

    def read_whole(self, loader: object, epoch: int) -> DryEpoch:
        """Read every record of the source, as one rank with no workers that drops nothing."""
        return self._epoch(loader, self._config(epoch, 0, 1, deal=True), whole=True)

    def bad_records(self, loader: object) -> list[str]:
        """Load every record singly, with the loader's own workers, and return the errors of those that fail."""
        opener = Opener()
        config = PassConfig(PassPosition(1), Split(deal=True, seeded=True), skips=True).with_seeds(0)
        spec = opener.spec(loader, config)
        # A source without a length may be endless.
        most = None if spec.source.length else self._max_steps * spec.source.batch_size
        source = replace(spec.source.every_record(), batch_size=1, drop_last=False)
        spec = replace(spec, source=source, collate=_nothing, repeats=1)
        bad: list[str] = []
        try:
            for batch in with_progress(islice(opener.read(spec, config), most), "Loading", spec.steps(config)[0]):
                bad += batch.failures.values()
        except EpochwiseError as error:  # such as a shard that cannot be read
            bad.append(f"{error} What follows it was not loaded.")
        return bad

    def _config(self, epoch: int, rank: int, ranks: int, *, deal: bool) -> PassConfig:
        split = Split(rank, ranks, deal, seeded=self._handlers)
        config = PassConfig(PassPosition(epoch), split, self._key).with_seeds(0)
        return replace(config, order=replace(config.order, sets_epoch=self._handlers))

    def _epoch(self, loader: Any, config: PassConfig, *, whole: bool) -> DryEpoch:
        spec = spec_of(loader, config)
        if config.split.presharded:
            config = with_rank_seeds(spec, config, self._shared)
        if whole:
            spec.workers = 0
            spec.source.drop_last = False
        epoch = _described(loader, spec)
        limit = self._max_steps * (self._ranks if whole else 1)
        stock_iterable = not self._handlers and isinstance(getattr(loader, "dataset", None), IterableDataset)
        batches = self._stock(loader, spec) if stock_iterable else self._ours(spec, config)
        try:
            for batch in islice(batches, limit):
                epoch.records += batch
                epoch.steps += 1
            epoch.cut_short = epoch.steps == limit
        except Exception as error:
            epoch.error = error
        return epoch

    def _ours(self, spec: LoaderSpec, config: PassConfig) -> Iterator[list[int]]:
        source, record = spec.source.unloaded(config)
        workers = 0 if spec.source.dealt_first else spec.workers
        identify = _Identify(self._key, spec.batched, record)
        spec = replace(spec, source=source, collate=identify, workers=workers, repeats=1)
        yield from (batch.data for batch in Opener().read(spec, config) if batch.records)

    def _stock(self, loader: DataLoader[Any], spec: LoaderSpec) -> Iterator[list[int]]:
        # One copy serves all epochs, because a dataset may count how often it is iterated.
        if self._bare[0] is not loader:
            dataset = replaced(loader.dataset, transform=None) if spec.source.separable else loader.dataset
            own = {"collate_fn": _Identify(self._key, spec.batched), "drop_last": spec.source.drop_last}
            workers = 0 if spec.threads else spec.workers
            options: dict[str, Any] = (spec.options if workers else {}) | own
            self._bare = loader, DataLoader(dataset, loader.batch_size, num_workers=workers, **options)
        yield from self._bare[1]


def _nothing(items: Any) -> int:
    return 0


def _described(loader: Any, spec: LoaderSpec) -> DryEpoch:
    samplers = samplers_of(loader)
    draws = any(hasattr(each, "generator") or getattr(each, "shuffle", False) is True for each in samplers)
    by_chance = any(hasattr(each, "weights") or getattr(each, "replacement", False) for each in samplers)
    return DryEpoch(shuffled=draws or spec.source.shuffle > 1, by_chance=by_chance)
