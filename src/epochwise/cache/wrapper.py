"""`cached`: the shared cache for a dataset of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from monai.transforms import Compose, InvertibleTransform, Randomizable

from epochwise.cache.dataset import own_copy
from epochwise.cache.shared import SharedCache, default_cache, handle_of
from epochwise.cache.transform import CachedTransform
from epochwise.utils.messages import brief
from epochwise.utils.pipeline import chain, is_sequence


class CachedPipeline(Compose):
    """What `cached` returns. MONAI seeds and inverts it as it would the pipeline inside.

    It is a `Compose`, because MONAI's datasets wrap anything else in one, and that would derive other seeds for it.
    """

    def __init__(self, transform: Callable[..., object], cache: SharedCache) -> None:
        vars(self).update(vars(chain(transform)))  # The constructor of `Compose` would reseed the transform.
        self._cached = CachedTransform(transform, cache)

    @property
    def cache(self) -> SharedCache:
        return self._cached.cache

    def __call__(
        self, input_: object, start: int = 0, end: int | None = None, threading: bool = False, lazy: bool | None = None
    ) -> object:
        if start or end is not None or lazy:  # The cache holds only what the pipeline gives by its own settings.
            return super().__call__(input_, start, end, threading, lazy)
        return self._cached(own_copy(input_))

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> "CachedPipeline":
        if isinstance(self._cached.transform, Randomizable):
            self._cached.transform.set_random_state(seed, state)
        return self

    def inverse(self, data: object) -> object:
        transform = self._cached.transform
        return transform.inverse(data) if isinstance(transform, InvertibleTransform) else data

    def walked_parts(self) -> list[object]:
        return [self._cached]


def cached(
    transform: Sequence[Callable[..., object]] | Callable[..., object], cache: SharedCache | None = None
) -> Callable[..., Any]:
    """Return a pipeline whose deterministic transforms run once per machine, for a dataset class of your own.

    Call it once, in the dataset's `__init__`. Then call the result with a cheap record, such as a file's name, because
    the cache finds its entries by the record.

    Args:
        transform: The pipeline, or a list of transforms. What comes before its first random transform is cached.
        cache: The `SharedCache` to use. `None` means the job's cache in memory.

    Example:
        load = epochwise.cached(transforms)
        first = load(files[0])
    """
    if cache is not None and not isinstance(cache, SharedCache):
        raise TypeError(f"cache must be a SharedCache or None, got {brief(cache)}.")
    if isinstance(transform, list | tuple) and all(map(callable, transform)):
        transform = Compose(transform)
    if not callable(transform):
        raise TypeError(
            f"transform must be a callable or a list of them, got {brief(transform)}. Pass the pipeline that your "
            "dataset applies to each record."
        )
    if isinstance(transform, Randomizable) and not is_sequence(transform):
        return transform  # It is random from its start, so nothing of it can be cached.
    cache = cache or default_cache()
    handle_of(cache).join_job()
    return CachedPipeline(transform, cache)
