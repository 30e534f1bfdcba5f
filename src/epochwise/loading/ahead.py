"""Workers for a scan that must load to know its keys, as that of a patch dataset must."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from epochwise.cache.pipeline import targets_accelerator
from epochwise.loading.pool import WorkerPool
from epochwise.sources.load import Loadable
from epochwise.sources.protocol import PassConfig, map_here
from epochwise.sources.scanned import Scanned
from epochwise.sources.spec import LoaderSpec
from epochwise.sources.tasks import Collated, RecordFailed, Task, load_error
from epochwise.utils.messages import brief, warn
from epochwise.utils.walk import replaced


def map_ahead(
    spec: LoaderSpec, config: PassConfig, load: Loadable, keys: Iterable[object]
) -> Iterator[tuple[Any, Any]]:
    """Yield each key with `load[key]`, loaded by temporary workers that have the loader's number and options."""
    if targets_accelerator(load):
        yield from map_here(load, keys)
        return
    options = spec.options | {"persistent_workers": False, "prefetch_factor": 1, "pin_memory": False}
    own = replaced(spec, source=Scanned(load, spec.source.dataset), batched=False, collate=None, options=options)
    pool, sent = WorkerPool(), deque[object]()

    def tasks() -> Iterator[Task]:
        for key in keys:
            sent.append(key)
            yield Task([key], [(0,)])

    try:
        for result in pool.acquire(own, replace(config, skips=False)).run(tasks()):
            for note in result.notes:
                warn(note)
            if isinstance(result.error, RecordFailed):
                raise load_error(f"the image {brief(sent[0])}", result.error.__cause__ or result.error)
            if result.error is not None:
                raise result.error
            assert isinstance(result.fetched.content, Collated)  # Nothing is left to do on a device.
            yield sent.popleft(), result.fetched.content.data
    finally:
        pool.close()
