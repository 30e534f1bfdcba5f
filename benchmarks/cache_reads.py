"""Warm reads of full-size volumes (load, orient, scale | random 96^3 crop, flip, collate), with no engine."""

import functools
import resource
import tempfile

from monai import data as D

from common import Figure, interleaved, pipeline, timed, volumes
from epochwise import SharedCache, SharedCacheDataset

RECORDS = 4


def read_all(dataset):
    for index in range(len(dataset)):
        D.list_data_collate([dataset[index]])


def warm_reads(datasets, rounds):
    for dataset in datasets.values():
        read_all(dataset)
    contenders = {name: functools.partial(timed, functools.partial(read_all, each)) for name, each in datasets.items()}
    return {name: 1000 * seconds / RECORDS for name, seconds in interleaved(contenders, rounds).items()}


def measure():
    data, quiet = volumes(RECORDS), {"progress": False}
    with tempfile.TemporaryDirectory() as folder, SharedCache() as memory, SharedCache(directory=folder) as disk:
        datasets = {
            "SharedCache": SharedCacheDataset(data, pipeline(), memory),
            "SharedCache on disk": SharedCacheDataset(data, pipeline(), disk),
            "CacheDataset(copy_cache=False)": D.CacheDataset(data, pipeline(), copy_cache=False, **quiet),
            "CacheDataset": D.CacheDataset(data, pipeline(), **quiet),
            'CacheDataset(runtime_cache="processes")': D.CacheDataset(data, pipeline(), runtime_cache="processes"),
            "PersistentDataset": D.PersistentDataset(data, pipeline(), f"{folder}/persistent"),
            "LMDBDataset": D.LMDBDataset(data, pipeline(), f"{folder}/lmdb", **quiet),
        }
        ms = warm_reads(datasets, 25)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        read_all(datasets["SharedCache"])
        faults = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / RECORDS

    yield from (Figure(f"Warm read, {name}", value, "ms") for name, value in ms.items())
    yield Figure("Page faults per warm read", faults, "")
