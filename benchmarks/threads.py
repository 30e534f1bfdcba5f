"""`ThreadLoader` beside MONAI's `ThreadDataLoader` and process workers, on cached volumes."""

import functools
import time

from monai import data as D

from common import Figure, interleaved, pipeline, timed, volumes
from epochwise import SharedCacheDataset, ThreadLoader


def epoch(loader):
    return timed(lambda: sum(1 for _ in loader)) / len(loader)


def start(loader):
    began = time.perf_counter()
    for _ in loader:
        return time.perf_counter() - began
    raise AssertionError("the loader is empty")


def measure():
    dataset = SharedCacheDataset(volumes(4) * 25, pipeline())
    dataset.warm(0, progress=False)
    loaders = {
        "ThreadLoader, 1 thread": ThreadLoader(dataset, 2),
        "ThreadDataLoader, default": D.ThreadDataLoader(dataset, batch_size=2),
        "ThreadLoader, 2 threads": ThreadLoader(dataset, 2, num_workers=2),
        "ThreadDataLoader, 2 thread workers": D.ThreadDataLoader(
            dataset, batch_size=2, num_workers=2, use_thread_workers=True
        ),
        "DataLoader, 2 forked workers": D.DataLoader(dataset, batch_size=2, num_workers=2),
    }
    seconds = interleaved({name: functools.partial(epoch, each) for name, each in loaders.items()}, 15)
    yield from (Figure(f"Batch of 2, {name}", each * 1000, "ms") for name, each in seconds.items())
    times = list(seconds.values())
    yield Figure("Time against ThreadDataLoader, 1 thread", times[0] / times[1], "x")
    yield Figure("Time against ThreadDataLoader, 2 threads", times[2] / times[3], "x")
    spawned = D.DataLoader(dataset, batch_size=2, num_workers=2, multiprocessing_context="spawn")
    starts = interleaved(
        {"threads": lambda: start(loaders["ThreadLoader, 2 threads"]), "spawn": lambda: start(spawned)}, 2
    )
    yield Figure("Starts an epoch faster than spawned workers", starts["spawn"] / starts["threads"], "x")
