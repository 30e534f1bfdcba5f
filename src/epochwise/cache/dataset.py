"""`SharedCacheDataset`: MONAI's `CacheDataset` over a store that all ranks and workers share."""

import copy
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence

from monai.data import Dataset, get_track_meta
from torch.utils.data import DataLoader

from epochwise.cache.shared import SharedCache, default_cache, handle_of
from epochwise.cache.transform import CachedTransform
from epochwise.utils.distributed import has_group
from epochwise.utils.generators import globals_kept
from epochwise.utils.messages import (
    EpochwiseError,
    brief,
    is_skippable,
    require_count,
    require_switch,
    summary,
    with_progress,
)


def own_copy(record: object) -> object:
    """A shallow copy of a dict, because many transforms assign to theirs, which would change the user's datalist."""
    return copy.copy(record) if isinstance(record, dict) else record


class SharedCacheDataset(Dataset):
    """A replacement for MONAI's `CacheDataset` that keeps one copy for each machine. It needs no engine or handler.

    It fills as it is read. Building or reading it is no collective, so some ranks may leave it alone.

    Args:
        data: The records, such as a datalist.
        transform: The pipeline. What comes before its first random transform is cached.
        cache: The `SharedCache` to use. `None` means the job's cache in memory.
        cache_rate: The share of the records to cache, from the first on.
        cache_num: The most records to cache.
        num_workers: With 2 or more, it fills as it is built, by `warm` with that many processes. So it does with
            `None`, which leaves their number to `warm`.
        progress: Whether `warm` shows a progress bar.
        copy_cache: It has no effect, because a hit copies no volume and nothing can write into the cache.

    Example:
        dataset = epochwise.SharedCacheDataset(files, transforms)
        first = dataset[0]
    """

    def __init__(
        self,
        data: Sequence[object],
        transform: Sequence[Callable[..., object]] | Callable[..., object] | None = None,
        cache: SharedCache | None = None,
        *,
        cache_rate: float = 1.0,
        cache_num: int = sys.maxsize,
        num_workers: int | None = 1,
        progress: bool = True,
        copy_cache: bool = True,
    ) -> None:
        if cache is not None and not isinstance(cache, SharedCache):
            raise TypeError(f"cache must be a SharedCache or None, got {cache!r}. Pass cache_num= by its name.")
        if not isinstance(cache_rate, int | float) or not cache_rate >= 0:
            raise ValueError(f"cache_rate must be a number from 0 to 1, got {cache_rate!r}.")
        require_count("cache_num", cache_num, 0)
        require_count("num_workers", num_workers, 0, optional=True)
        require_switch("progress", progress)
        require_switch("copy_cache", copy_cache)
        super().__init__(data, transform)
        self.cache = cache or default_cache()
        self.has_own_cache = cache is not None
        self.set_rate, self.set_num = cache_rate, cache_num  # CacheDataset's names for them
        handle_of(self.cache).join_job()
        self._cached = CachedTransform(self.transform, self.cache, get_track_meta())
        self._cached.expect(data, self.cache_num)
        self.progress = progress
        # What a rank puts into memory before it has a group is not the job's, and would be computed again.
        is_early = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not has_group()
        if (num_workers is None or num_workers > 1) and (handle_of(self.cache).directory or not is_early):
            self.warm(num_workers)

    @property
    def track_meta(self) -> bool | None:
        """The setting of `set_track_meta` when it was built. As in `CacheDataset`, the cached part runs under it."""
        return self._cached.track_meta

    @property
    def cache_num(self) -> int:
        """How many records, from the first on, are cached."""
        return min(self.set_num, int(len(self.data) * self.set_rate), len(self.data))

    def set_data(self, data: Sequence[object]) -> None:
        """Replace the records. Those that were cached before are still found in the cache.

        Args:
            data: The new records.
        """
        self.data = data
        self._cached.expect(data, self.cache_num)

    def warm(self, num_workers: int | None = None, *, progress: bool | None = None) -> None:
        """Fill the cache now. Ranks that call this share the work, and each returns when all of it is done.

        Records that fail do not stop it. At the end, an `EpochwiseError` lists them all.

        Args:
            num_workers: Processes to fill with. By default this rank's share of the cores, up to 8.
            progress: Show a progress bar, if tqdm is installed. By default, as the dataset was told.
        """
        require_count("num_workers", num_workers, 0, optional=True)
        require_switch("progress", progress)
        if num_workers is None:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            num_workers = min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 8)
        progress = self.progress if progress is None else progress
        filler = _Filler(self)
        count = 0 if multiprocessing.current_process().daemon else min(num_workers, len(filler))
        # `CacheDataset` fills with threads, so a script need not be fit for the processes that Python 3.14 starts.
        forks = count and sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None
        loader = DataLoader(filler, None, num_workers=count, multiprocessing_context="fork" if forks else None)
        with globals_kept():
            results = list(with_progress(loader, "Filling the cache", len(filler)) if progress else loader)
            # Some records were being computed by another rank. Wait for them, or take over if that rank has died.
            results = [filler.fill(index, wait=True) if each is False else each for index, each in enumerate(results)]
        if bad := [f"\n  {each}" for each in results if isinstance(each, str)]:
            raise EpochwiseError(
                f"{len(bad)} of {len(results)} records failed to load, and the rest are cached. Mend or remove them, "
                f"or train with max_skipped={len(bad)}.{''.join(bad)}"
            )

    def _current(self) -> CachedTransform:
        if self._cached.transform is not self.transform or self._cached.cache is not self.cache:
            self._cached = CachedTransform(self.transform, self.cache, self.track_meta)
        return self._cached

    def _transform(self, index: int) -> object:
        record = own_copy(self.data[index])
        return self._current()(record) if index % len(self) < self.cache_num else self.transform(record)


class _Filler(Dataset):
    """Computes each entry that no other process has claimed, and sends no data back."""

    def __init__(self, dataset: SharedCacheDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return self.dataset.cache_num

    def _transform(self, index: int) -> bool | str:
        return self.fill(index, wait=False)

    def fill(self, index: int, *, wait: bool) -> bool | str:
        """Whether the record is done, or why it failed."""
        if handle_of(self.dataset.cache).full:
            return True
        record = None
        try:
            record = own_copy(self.dataset.data[index])
            return self.dataset._current().fill(own_copy(record), wait=wait)
        except Exception as error:
            if not is_skippable(error):
                raise
            return f"record {index}, {brief(record)}: {summary(error)}"
