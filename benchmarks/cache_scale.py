"""Memory of 4 ranks with 2 workers each, and a cache of many small records."""

import functools
import gc
import random
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist
from ignite.engine import Engine, Events
from monai import data as D
from monai import transforms as T

from common import Figure, interleaved, on_ranks, pipeline, timed, volumes
from epochwise import PipelineHandler, SharedCache, SharedCacheDataset

RECORDS = 24
VOLUME_BYTES = 2 * 197 * 233 * 189 * 4


def field(path, name):
    return next(int(line.split()[1]) * 1024 for line in Path(path).read_text().splitlines() if line.startswith(name))


def memory_of_job(cached):
    """PSS of all ranks and workers, plus the shared pages that none of them maps."""
    # The baseline is the same job over one volume, so that it does the same work with almost nothing cached.
    data = volumes(RECORDS) if cached else volumes(1) * RECORDS
    loader = D.DataLoader(D.Dataset(data, pipeline()), shuffle=True, num_workers=2, persistent_workers=True)
    engine = Engine(lambda engine, batch: None)
    PipelineHandler(cache=True, uneven="free").attach(engine)
    found = []

    @engine.on(Events.EPOCH_COMPLETED(once=3))
    def look():
        dist.barrier()
        rollups = [f"/proc/{each.pid}/smaps_rollup" for each in psutil.Process().parent().children(recursive=True)]
        private = sum(field(each, "Pss:") - field(each, "Pss_Shmem:") for each in rollups)
        found.append(private + field("/proc/meminfo", "Shmem:"))
        dist.barrier()

    engine.run(loader, max_epochs=3)
    return found[0]


class Small(T.Transform):
    def __call__(self, index):
        return {"id": index, "values": np.full(256, index, np.float32)}


def read_some(dataset):
    indices = random.choices(range(len(dataset)), k=5000)
    return timed(lambda: [dataset[index] for index in indices]) / len(indices)


def measure():
    gc.collect()
    extra = on_ranks(4, memory_of_job, True) - on_ranks(4, memory_of_job, False)
    yield Figure(
        f"Memory for {RECORDS} volumes on 4 ranks with 2 workers each, against one copy",
        extra / ((RECORDS - 1) * VOLUME_BYTES),
        "x",
    )

    with SharedCache(2**30) as few, SharedCache(2**31) as many:
        datasets = {
            10_000: SharedCacheDataset(range(10_000), Small(), few),
            100_000: SharedCacheDataset(range(100_000), Small(), many),
        }
        datasets[10_000].warm(0, progress=False)
        before = field("/proc/meminfo", "Shmem:")
        filling = timed(lambda: all(datasets[100_000][index] for index in range(100_000)))
        held = field("/proc/meminfo", "Shmem:") - before
        reads = interleaved({count: functools.partial(read_some, each) for count, each in datasets.items()}, 7)
    yield Figure("Miss on a 1 KB record", filling / 100_000 * 1e6, "µs")
    yield from (
        Figure(f"Hit on a 1 KB record among {count:,}", seconds * 1e6, "µs") for count, seconds in reads.items()
    )
    yield Figure("Memory for 100,000 such records, against their bytes", held / (100_000 * 1024), "x")
