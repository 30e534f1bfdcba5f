"""Goes through a loader as one rank would, and notes which records come, without loading them where it can."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.feed.opener import Opener
from epochwise.order.position import PassPosition
from epochwise.order.seeds import derive
from epochwise.sources.own_order import Evidence, conclude, evidence_at_rest, needs_trials, with_trials
from epochwise.sources.protocol import PassConfig
from epochwise.sources.samplers import chain_of
from epochwise.sources.spec import LoaderSpec, spec_of
from epochwise.utils.messages import EpochwiseError, with_progress
from epochwise.utils.walk import replaced


@dataclass
class Epoch:
    records: list[int] = field(default_factory=list)  # a number for each record's identity, in order
    steps: int = 0
    cut_short: bool = False
    shuffled: bool = False
    by_chance: bool = False  # whether the sampler draws with weights or replacement
    error: Exception | None = None


@dataclass
class _Identify:
    """A `collate_fn` that returns a number for the identity of each record, in place of a batch."""

    key: Callable[[Any], Any] | None
    batched: bool
    record: Callable[[Any], Any] | None = None

    def __call__(self, items: Any) -> list[int]:
        records = items if self.batched else [items]
        records = records if self.record is None else map(self.record, records)
        return [derive(Fingerprinter().text(each if self.key is None else self.key(each))) for each in records]


class DryRun:
    def __init__(
        self, ranks: int, *, handlers: bool, presharded: bool, key: Callable[[Any], Any] | None, max_steps: int
    ) -> None:
        self._ranks = ranks
        self._handlers = handlers
        self._presharded = presharded
        self._key = key
        self._max_steps = max_steps
        self._rank_seeds = True
        self._bare: tuple[Any, Any] = None, None  # a loader, and its copy without the transform

    def settle_seeds(self, as_rank: Callable[[int, Callable[[Any], Evidence]], Evidence]) -> None:
        """Find out, as a job would, whether presharded ranks each get a seed of their own for the order.

        `as_rank(rank, look)` calls `look` with that rank's loader, and returns the result.
        """
        if not (self._handlers and self._presharded) or self._ranks == 1:
            return
        ranks = range(self._ranks)
        everyone = [as_rank(rank, functools.partial(self._evidence, rank, tries=False)) for rank in ranks]
        if needs_trials(everyone):
            everyone = [as_rank(rank, functools.partial(self._evidence, rank, tries=True)) for rank in ranks]
        self._rank_seeds = conclude(everyone)

    def read(self, loader: Any, rank: int, epoch: int) -> Epoch:
        deal = self._handlers and not self._presharded
        return self._epoch(loader, PassConfig(0, PassPosition(epoch), rank, self._ranks, deal), whole=False)

    def read_whole(self, loader: Any, epoch: int) -> Epoch:
        """Read every record of the source, as one rank with no workers that drops nothing."""
        return self._epoch(loader, PassConfig(0, PassPosition(epoch), deal=True), whole=True)

    def bad_records(self, loader: Any) -> list[str]:
        """Load every record singly, with the loader's own workers, and return the errors of those that fail."""
        opener = Opener()
        config = PassConfig(0, PassPosition(1), deal=True, seeded=True, skips=True)
        spec = opener.spec(loader, config)
        # A source without a length may be endless.
        most = None if spec.source.length else self._max_steps * (spec.batch_size or 1)
        spec = replace(spec, source=spec.source.every_record(), batch_size=spec.batch_size and 1, collate=_nothing)
        spec.drop_last = False
        spec.repeats = 1
        bad: list[str] = []
        try:
            for batch in with_progress(islice(opener.read(spec, config), most), "Loading", spec.steps(config)[0]):
                bad += batch.failures.values()
        except EpochwiseError as error:  # such as a shard that cannot be read
            bad.append(f"{error} What follows it was not loaded.")
        return bad

    def _evidence(self, rank: int, loader: Any, *, tries: bool) -> Evidence:
        config = self._completed(PassConfig(0, PassPosition(1), rank, self._ranks))
        source = spec_of(loader, config, lambda load: load).source
        evidence = evidence_at_rest(loader, source, config)
        return with_trials(evidence, loader, source, config) if tries else evidence

    def _completed(self, config: PassConfig) -> PassConfig:
        config = replace(config, seeded=self._handlers, set_epochs=self._handlers, key=self._key)
        return replace(config, rank_seeds=self._rank_seeds, seeds_by_names=False)

    def _epoch(self, loader: Any, config: PassConfig, *, whole: bool) -> Epoch:
        config = self._completed(config)
        spec = spec_of(loader, config, lambda load: load)
        if whole:
            spec.workers = 0
            spec.drop_last = False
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
            own = {"collate_fn": _Identify(self._key, spec.batch_size is not None), "drop_last": spec.drop_last}
            workers = 0 if spec.threads else spec.workers
            options: dict[str, Any] = (spec.options if workers else {}) | own
            self._bare = loader, DataLoader(dataset, spec.batch_size, num_workers=workers, **options)
        yield from self._bare[1]


def _nothing(items: Any) -> int:
    return 0


def _described(loader: Any, spec: LoaderSpec) -> Epoch:
    samplers = [each for name in ("batch_sampler", "sampler") for each in chain_of(getattr(loader, name, None))]
    draws = any(hasattr(each, "generator") or getattr(each, "shuffle", False) is True for each in samplers)
    by_chance = any(hasattr(each, "weights") or getattr(each, "replacement", False) for each in samplers)
    return Epoch(shuffled=draws or spec.source.shuffle > 1, by_chance=by_chance)
