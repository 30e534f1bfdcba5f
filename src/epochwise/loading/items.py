"""Turns keys into items, each under the seed of its record."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from monai.data import get_track_meta
from torch.utils.data import Subset, get_worker_info

from epochwise.order.seeds import derive
from epochwise.order.steps import Place
from epochwise.sources.load import Load, Loadable
from epochwise.sources.seeding import RecordSeeder
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import RecordFailed, Whereabouts
from epochwise.utils.batches import STACKING_COLLATES
from epochwise.utils.messages import EpochwiseError, is_skippable, summary
from epochwise.utils.walk import leaves_of, replaced

T = TypeVar("T")

TRACK_META_RACE = (
    "set_track_meta is one flag for all threads, and it is changed while loader threads run, so a volume may miss its "
    "affine and its resampling. Set it before the loop and end the pipeline with EnsureTyped(track_meta=False), or "
    "load with worker processes."
)


@dataclass
class Skipped:
    """Stands for an item that failed to load."""

    why: str


class ItemLoader:
    """Each worker has one of its own."""

    def __init__(self, spec: LoaderSpec, load: Loadable, *, skips: bool) -> None:
        self.load = load
        self.whereabouts = Whereabouts()
        self.is_one_of_threads = False
        self.in_thread = False  # whether the training step may be using the global generators meanwhile
        self.stopping = False
        self.track_meta = get_track_meta()  # the value that MONAI's flag should have
        self._skips = skips
        self._collate = spec.collate
        self._seeder: RecordSeeder | None = None
        self._loads_whole_batches = spec.batched and _has_getitems(load)
        self._getitems_draws = False
        self._has_init = bool(spec.options.get("worker_init_fn") and getattr(spec.data, "num_workers", 0))

    @property
    def seeder(self) -> RecordSeeder:
        if self._seeder is None:  # The seeder is built late, because a `worker_init_fn` may change the pipeline.
            # Where that function has not run, the transforms do not show how it would have seeded them.
            twins_in = None if self._has_init and get_worker_info() is None else self.load
            self._seeder = RecordSeeder((self.load, self._collate), use_globals=not self.in_thread, twins_in=twins_in)
        return self._seeder

    def for_thread(self) -> "ItemLoader":
        return replaced(self, in_thread=True, is_one_of_threads=True, whereabouts=Whereabouts(), _seeder=None)

    def take_globals(self, has_them: bool) -> None:
        """Say whether this thread has the global generators to itself for now, so that it may seed them."""
        if self.in_thread == has_them:
            self.in_thread, self._seeder = not has_them, None

    def for_batch(self, keys: Sequence[object], places: Sequence[Place], seed: int | None) -> Sequence[object]:
        """The items as `collate_fn` is to get them. With a seed, the seeder must be active."""
        seeds = [None if seed is None else derive(seed, *place) for place in places]
        if self._loads_whole_batches:
            return self._whole_batch(self.load, keys, seeds)
        fetch = self.load.loader_of(keys) if type(self.load) is Load else self.load.__getitem__
        return [self._item(key, index, seeds[index], fetch) for index, key in enumerate(keys)]

    def guarded(self, index: int, fetch: Callable[[object], T], key: object) -> T | Skipped:
        """The item, or a `Skipped` if it fails to load and may be skipped."""
        try:
            return fetch(key)
        except Exception as error:
            if self._skips and is_skippable(error):
                return Skipped(summary(error))
            raise RecordFailed(index) from error

    def _whole_batch(self, dataset: Any, keys: Sequence[object], seeds: list[int | None]) -> Sequence[object]:
        """Load a batch by `__getitems__`.

        That method may do more than save time, such as pad the batch. So it is called for each record on its own only
        if it draws random numbers or fails.
        """
        with contextlib.suppress(RecordFailed):
            if not self._getitems_draws:
                whole = self._item(keys, 0, seeds[0], dataset.__getitems__)
                self._getitems_draws = seeds[0] is not None and self.seeder.has_drawn(seeds[0])
                if not self._getitems_draws and not isinstance(whole, Skipped):
                    return whole
        parts = [self._item([key], index, seeds[index], dataset.__getitems__) for index, key in enumerate(keys)]
        parts = [[part] if isinstance(part, Skipped) else part for part in parts]
        items = [part[0] for part in parts if isinstance(part, list) and len(part) == 1]
        if len(items) == len(keys) and (_fit_together(items) or self._collate not in STACKING_COLLATES):
            return items
        return self._item(keys, 0, seeds[0], dataset.__getitems__)

    def _item(self, key: object, index: int, seed: int | None, fetch: Callable[[object], object]) -> Any:
        if self.stopping:
            raise EpochwiseError("The loader was closed.")
        self.whereabouts.loading = index
        if seed is not None:
            self.seeder.seed(seed)
        item = self.guarded(index, fetch, key)
        if seed is not None and (self.seeder.joins_twins() or self.seeder.has_missed_cuda):
            self.seeder.seed(seed)
            item = self.guarded(index, fetch, key)
        if self.is_one_of_threads and get_track_meta() != self.track_meta:
            raise EpochwiseError(TRACK_META_RACE)
        return item


def _fit_together(items: Sequence[object]) -> bool:
    loaded = (item for item in items if not isinstance(item, Skipped))
    return len({tuple(np.shape(leaf) for leaf in leaves_of(item)) for item in loaded}) <= 1


def _has_getitems(data: object) -> bool:
    return _has_getitems(data.dataset) if type(data) is Subset else bool(getattr(data, "__getitems__", None))
