"""From building a dataset to the end of its first epoch, for `CacheDataset` and `SharedCacheDataset`."""

import functools
import time

import torch.distributed as dist
from monai import data as D

from common import Figure, interleaved, on_ranks, pipeline, volumes
from epochwise import SharedCacheDataset, prepare

RECORDS, CORES = 32, 2


def first_epoch(kind):
    dist.barrier()
    began = time.perf_counter()
    dataset = kind(volumes(RECORDS), pipeline(), num_workers=CORES // dist.get_world_size(), progress=False)
    if kind is D.CacheDataset:
        loader = D.DataLoader(dataset, batch_size=2, sampler=D.DistributedSampler(dataset))
    else:
        loader = prepare(D.DataLoader(dataset, batch_size=2, shuffle=True), uneven="free")
    for _ in loader:
        pass
    dist.barrier()
    return time.perf_counter() - began


def measure():
    for ranks in (1, 2):
        kinds = (D.CacheDataset, SharedCacheDataset)
        stock, ours = interleaved(
            {each: functools.partial(on_ranks, ranks, first_epoch, each) for each in kinds}, 3
        ).values()
        yield Figure(f"`CacheDataset` with {ranks} of {CORES} cores as ranks", stock, "s")
        yield Figure("`SharedCacheDataset` against that", ours / stock, "x")
