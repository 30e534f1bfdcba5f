"""Warm reads of full-size volumes (load, orient, scale | random 96^3 crop, flip, collate), and the first epoch."""

import functools
import resource
import tempfile

from monai import data as D
from monai import transforms as T

from common import KEYS, Figure, interleaved, loading, pipeline, timed, volumes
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


def first_epoch(cached):
    with SharedCache(max_bytes=2**32) as cache:
        dataset = (
            SharedCacheDataset(volumes(RECORDS), pipeline(), cache)
            if cached
            else D.Dataset(volumes(RECORDS), pipeline())
        )
        return timed(lambda: read_all(dataset))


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
        del datasets

        def with_label_crop(kind, **options):
            crop = T.RandCropByPosNegLabeld(KEYS, "label", (96, 96, 96), num_samples=2)
            return kind(data, pipeline(crop), **options)

        def with_stored_indices(kind, **options):
            crop = T.RandCropByPosNegLabeld(
                KEYS,
                "label",
                (96, 96, 96),
                num_samples=2,
                fg_indices_key="label_fg_indices",
                bg_indices_key="label_bg_indices",
            )
            return kind(
                data,
                T.Compose(
                    [
                        *loading(),
                        T.FgBgToIndicesd("label"),
                        crop,
                        T.DeleteItemsd(["label_fg_indices", "label_bg_indices"]),
                    ]
                ),
                **options,
            )

        makers = {"RandCropByPosNegLabeld": with_label_crop, "the same with FgBgToIndicesd cached": with_stored_indices}
        crops = {
            name: warm_reads({"ours": make(SharedCacheDataset), "stock": make(D.CacheDataset, **quiet)}, 5)
            for name, make in makers.items()
        }
    first = interleaved({cached: functools.partial(first_epoch, cached) for cached in (False, True)}, 7)

    yield from (Figure(f"Warm read, {name}", value, "ms") for name, value in ms.items())
    ours = ms["SharedCache"]
    for name, least in (('CacheDataset(runtime_cache="processes")', 6), ("CacheDataset", 5)):
        yield Figure(f"Faster than {name}", ms[name] / ours, "x", at_least=least)
    yield Figure(
        "Time against the floor, copy_cache=False", ours / ms["CacheDataset(copy_cache=False)"], "x", at_most=1.8
    )
    yield Figure("Page faults per warm read", faults, "")
    for name in ("PersistentDataset", "LMDBDataset"):
        yield Figure(f"On disk, faster than {name}", ms[name] / ms["SharedCache on disk"], "x", at_least=3)
    for name, times in crops.items():
        yield Figure(f"Faster than CacheDataset, {name} ({times['ours']:.0f} ms)", times["stock"] / times["ours"], "x")
    yield Figure("First epoch against no cache", first[True] / first[False], "x", at_most=1.25)
