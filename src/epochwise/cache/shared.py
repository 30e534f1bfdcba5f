"""`SharedCache`, the store as users see it."""

import os
from collections.abc import Iterable

from epochwise.cache.store.handle import Handle
from epochwise.utils.messages import brief, is_path, require_count


class SharedCache:
    """Holds the results of deterministic transforms, once for all ranks and workers of a machine.

    Args:
        max_bytes: The most that the cache may hold. `None` allows half of the free memory, or, on disk, the free
            space. Records that no longer fit are loaded without the cache.
        directory: A folder that keeps the cache on disk, across jobs. `None` keeps it in shared memory, until its
            last process ends. In one job, all caches in memory with the same `max_bytes` hold the same entries.
        types: Your own classes that a cache on disk may hold. Reading it builds nothing but these,
            tensors, arrays and plain data.
        version: A value that goes into every cache key. Change it after a change that epochwise cannot see, such as
            to a database that a transform reads.

    Example:
        cache = epochwise.SharedCache(directory="cache", max_bytes=50 * 2**30)
        handler = epochwise.PipelineHandler(cache=cache)
    """

    def __init__(
        self,
        max_bytes: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        types: Iterable[type] = (),
        version: str | int | None = None,
    ) -> None:
        if isinstance(max_bytes, float) and max_bytes.is_integer():
            max_bytes = int(max_bytes)  # as in 8e9
        require_count("max_bytes", max_bytes, 0, optional=True)
        if directory is not None and not is_path(directory):
            raise TypeError(f"directory must be a folder's path or None, got {brief(directory)}.")
        if isinstance(types, str | bytes | type) or not isinstance(types, Iterable):
            raise TypeError(f"types must be a list of classes, got {brief(types)}.")
        types = tuple(types)
        if not all(isinstance(each, type) for each in types):
            raise TypeError(f"types must hold classes, got {types!r}.")
        if not isinstance(version, str | int | float | None):
            raise TypeError(f"version must be a string, a number or None, got {version!r}.")
        folder = None if directory is None else os.path.abspath(os.path.expanduser(directory))
        self._handle = Handle(max_bytes, folder, types, version)

    def stats(self) -> dict[str, int]:
        """Return `entries` and `bytes` of the whole cache, and `hits` and `misses` of this object in this process."""
        return {**self._handle.data().totals()._asdict(), "hits": self._handle.hits, "misses": self._handle.misses}

    def clear(self) -> None:
        """Remove every entry. Values that have been read stay valid, and no other file is touched."""
        self._handle.clear()

    def close(self) -> None:
        """Release the cache. Its memory is freed once no process holds it. Using the cache opens it again."""
        self._handle.close()

    def __enter__(self) -> "SharedCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"SharedCache(max_bytes={self._handle.max_bytes}, directory={self._handle.directory!r})"


_defaults: dict[int, SharedCache] = {}


def default_cache() -> SharedCache:
    """The job's cache in memory. The process keeps it, so that the next fold finds what the last one has loaded."""
    return _defaults.get(os.getpid()) or _defaults.setdefault(os.getpid(), SharedCache())


def handle_of(cache: SharedCache) -> Handle:
    return cache._handle
