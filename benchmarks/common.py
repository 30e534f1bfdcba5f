"""The volumes, the pipeline and the timing that the benchmarks share."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from monai import transforms as T

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from mri_data import template

KEYS = ("image", "label")


@dataclass
class Figure:
    name: str
    value: float
    unit: str

    def row(self):
        return f"| {self.name} | {self.value:.{3 if self.value < 2 else 1 if self.value < 100 else 0}f} {self.unit} |"


def volumes(count):
    """The full-size T1 and its grey-matter map, as `count` different records."""
    return [{"image": str(template("t1")), "label": str(template("gm")), "id": index} for index in range(count)]


def loading():
    return [
        T.LoadImaged(KEYS, ensure_channel_first=True),
        T.Orientationd(KEYS, axcodes="RAS", labels=None),
        T.ScaleIntensityd("image"),
    ]


def pipeline(crop=None):
    return T.Compose([*loading(), crop or T.RandSpatialCropd(KEYS, (96, 96, 96)), T.RandFlipd(KEYS, 0.5, 0)])


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def interleaved(contenders, rounds):
    """Each contender returns seconds. They take turns, so that a drift of the machine hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            times[name].append(measure())
    return {name: statistics.median(each) for name, each in times.items()}


def _rank(rank, ranks, folder, results, function, args):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    os.environ["LOCAL_RANK"] = str(rank)
    result = function(*args)
    if rank == 0:
        results.put(result)
    dist.barrier()


def on_ranks(ranks, function, *args):
    """What rank 0 returns."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = (ranks, folder, results, function, args)
        processes = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(ranks)]
        for process in processes:
            process.start()
        result = results.get(timeout=600)
        for process in processes:
            process.join()
    return result
