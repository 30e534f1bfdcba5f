"""Takes a loader apart, and routes its datasets through the cache that was asked for."""

from collections.abc import Generator
from typing import Any

from epochwise.cache.shared import SharedCache, default_cache, handle_of
from epochwise.feed.options import Options
from epochwise.loading.pool import WorkerPool
from epochwise.loading.reader import BatchReader
from epochwise.order.steps import Batch
from epochwise.sources.protocol import PassConfig
from epochwise.sources.rewire import Caching
from epochwise.sources.spec import LoaderSpec, spec_of, uses_processes
from epochwise.utils.messages import Once


class Opener:
    def __init__(self) -> None:
        self.once = Once()
        self.cache: SharedCache | None = None  # the cache that the latest loader has used

    def spec(self, data: Any, config: PassConfig, options: Options | None = None) -> LoaderSpec:
        options = options or Options()
        cache = (options.own_cache or default_cache()) if options.caches else self.cache
        caching = Caching(cache, everything=options.caches)
        caching.spares_devices = not uses_processes(data) and not options.device_bytes
        with self.once.filtering():
            spec = spec_of(data, config, caching)
        self.cache = caching.cache
        if self.cache is not None:
            handle_of(self.cache).join_job()
        return spec

    def read(self, spec: LoaderSpec, config: PassConfig) -> Generator[Batch, None, None]:
        """Read one pass as `config` describes it, without talking to other ranks or moving a position."""
        pool = WorkerPool()
        try:
            with self.once.filtering():
                batches = BatchReader(spec, config, pool).batches()
            while True:
                with self.once.filtering():
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch
        finally:
            pool.close()
