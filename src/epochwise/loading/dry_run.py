"""Goes through a loader as one rank would, and notes which records come, without loading them where it can."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from epochwise.basics.walk import replaced
from epochwise.cache.describe import Fingerprinter
from epochwise.loading.crew import Crew
from epochwise.loading.opening import open_reading
from epochwise.loading.plan import Plan
from epochwise.order.position import PassPosition
from epochwise.order.seeds import derive
from epochwise.sources.kinds import Load, Opaque, Scanned
from epochwise.sources.recipe import Recipe, recipe_of
from epochwise.sources.samplers import chain_of


@dataclass
class Epoch:
    records: list[int] = field(default_factory=list)  # a number for each record's identity, in order
    steps: int = 0
    cut_short: bool = False
    shuffled: bool = False
    by_chance: bool = False  # its sampler draws with weights or replacement
    error: Exception | None = None


@dataclass
class _Identify:
    """Stands in for `collate_fn`."""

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
        self._ranks, self._handlers, self._presharded, self._key = ranks, handlers, presharded, key
        self._max_steps = max_steps
        self._bare: tuple[Any, Any] = None, None  # a loader, and its copy without the transform

    def read(self, loader: Any, rank: int, epoch: int) -> Epoch:
        deal = self._handlers and not self._presharded
        plan = Plan(0, PassPosition(epoch), rank, self._ranks, deal=deal, seeded=self._handlers)
        return self._epoch(loader, plan, whole=False)

    def read_whole(self, loader: Any, epoch: int) -> Epoch:
        """All that the source holds: one rank, no workers, nothing dropped."""
        return self._epoch(loader, Plan(0, PassPosition(epoch), deal=True, seeded=self._handlers), whole=True)

    def _epoch(self, loader: Any, plan: Plan, *, whole: bool) -> Epoch:
        recipe = recipe_of(
            loader, deal=plan.deal, seeded=plan.seeded, prepare=lambda load: load, set_epochs=self._handlers
        )
        if whole:
            recipe.workers, recipe.drop_last = 0, False
        epoch = _described(loader, recipe)
        limit = self._max_steps * (self._ranks if whole else 1)
        stock_iterable = not self._handlers and isinstance(getattr(loader, "dataset", None), IterableDataset)
        batches = self._stock(loader, recipe) if stock_iterable else self._ours(loader, recipe, plan)
        try:
            for batch in islice(batches, limit):
                epoch.records += batch
                epoch.steps += 1
            epoch.cut_short = epoch.steps == limit
        except Exception as error:
            epoch.error = error
        return epoch

    def _ours(self, loader: Any, recipe: Recipe, plan: Plan) -> Iterator[list[int]]:
        source = recipe.source
        recipe.collate = identify = _Identify(self._key, recipe.batch_size is not None or recipe.grouped)
        if isinstance(source, Scanned):  # the order does not depend on the workers
            find = source.record
            if find is None and self._key is not None:  # `key` needs the record, and not just its index
                find = source.load.record
            identify.record = (lambda key: find([key])[0]) if recipe.grouped and find else find
            recipe.workers = 0
        recipe.source, recipe.repeats = replace(source, load=Load()), 1
        crew = Crew()
        try:
            yield from (each.data for each in open_reading(loader, recipe, plan, crew).batches() if each.records)
        finally:
            crew.dismiss()

    def _stock(self, loader: DataLoader[Any], recipe: Recipe) -> Iterator[list[int]]:
        if self._bare[0] is not loader:  # one copy serves all epochs, as a dataset may count them
            dataset = loader.dataset if isinstance(recipe.source, Opaque) else replaced(loader.dataset, transform=None)
            own = {"collate_fn": _Identify(self._key, recipe.batch_size is not None), "drop_last": recipe.drop_last}
            workers = 0 if recipe.threads else recipe.workers
            options: dict[str, Any] = (recipe.options if workers else {}) | own
            self._bare = loader, DataLoader(dataset, recipe.batch_size, num_workers=workers, **options)
        yield from self._bare[1]


def _described(loader: Any, recipe: Recipe) -> Epoch:
    samplers = [each for name in ("batch_sampler", "sampler") for each in chain_of(getattr(loader, name, None))]
    draws = any(hasattr(each, "generator") or getattr(each, "shuffle", False) is True for each in samplers)
    by_chance = any(hasattr(each, "weights") or getattr(each, "replacement", False) for each in samplers)
    return Epoch(shuffled=draws or recipe.source.shuffle > 1, by_chance=by_chance)
