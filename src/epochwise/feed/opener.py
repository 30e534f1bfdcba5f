"""Takes a loader apart, and routes its datasets through the cache that was asked for."""

from collections.abc import Generator
from typing import Any

import torch

from epochwise.cache.shared import SharedCache, default_cache, handle_of
from epochwise.feed.options import Device, Options, device_named
from epochwise.loading.pool import WorkerPool
from epochwise.loading.reader import BatchReader
from epochwise.order.steps import Batch
from epochwise.sources.protocol import PassConfig
from epochwise.sources.rewire import Caching
from epochwise.sources.spec import LoaderSpec, spec_of, uses_processes
from epochwise.utils.messages import EpochwiseError, Once


class Opener:
    def __init__(self) -> None:
        self.once = Once()
        self.cache: SharedCache | None = None  # the cache that the latest loader has used
        self.engines_device: Device = None

    def spec(self, data: Any, config: PassConfig, options: Options | None = None) -> LoaderSpec:
        options = options or Options()
        cache = (options.own_cache or default_cache()) if options.caches else self.cache
        caching = Caching(cache, everything=options.caches)
        caching.spares_devices = not uses_processes(data) and not options.device_bytes
        with self.once.filtering():
            spec = spec_of(data, config, caching)
        if options.device is True and self.engines_device is None:
            raise EpochwiseError(
                "device=True stands for engine.state.device, which MONAI's engines have, but there is none here. Name "
                "the device, as in device='cuda'."
            )
        spec.device = _present(device_named(self.engines_device if options.device is True else options.device))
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


def _present(device: torch.device | None) -> torch.device | None:
    """The device as a tensor names it. A GPU without a number is the one that this rank has chosen."""
    if device is None or device.type == "cpu":
        return device and torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise EpochwiseError(
            f"device={str(device)!r} needs that GPU, but this process sees {count}. Pass device='cpu', or leave it out."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
