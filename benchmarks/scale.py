"""Cheap records, a very long list, and the control traffic."""

import functools
import resource
import time

import psutil
import torch
import torch.distributed as dist
from ignite.engine import Engine
from monai.data import Dataset
from torch.utils.data import DataLoader, DistributedSampler

from common import Figure, interleaved, on_ranks
from epochwise import PipelineHandler
from epochwise.ranks.roll_call import roll_call

STEPS, BATCH, NAMES = 200, 64, 5_000_000


class Trivial(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * BATCH * 2

    def __getitem__(self, index):
        return torch.ones(8), index


def cpu_per_step(ours):
    dataset, times = Trivial(), []
    engine = Engine(lambda engine, batch: times.append(time.process_time()))
    if ours:
        PipelineHandler(network=torch.nn.Identity()).attach(engine)
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset))
    engine.run(loader)
    return (times[-1] - times[0]) / (STEPS - 1)


def compare_cheap_records():
    return interleaved({ours: functools.partial(cpu_per_step, ours) for ours in (False, True)}, 7)


def to_first_batch(ours):
    """Seconds, and bytes on top of the list."""
    dataset = Dataset([f"/data/scan{index}.nii.gz" for index in range(NAMES)], len)
    sampler, found = DistributedSampler(dataset), []
    loader = DataLoader(dataset, batch_size=BATCH, sampler=sampler, num_workers=1, persistent_workers=True)
    engine = Engine(lambda engine, batch: found.append(time.perf_counter()) or engine.terminate())
    if ours:
        PipelineHandler(network=torch.nn.Identity()).attach(engine)
    dist.barrier()
    held, began = psutil.Process().memory_info().rss, time.perf_counter()
    engine.run(loader)
    return found[0] - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - held


def control_cpu():
    """A step's status, sent a step before it is needed, with nothing else to do."""
    control = roll_call(range(dist.get_world_size()), None, None)
    sent, began = control.post([0] * 7), time.process_time()
    for _ in range(1000):
        sent, before = control.post([0] * 7), sent
        control.collect(before)
    control.settle()
    return (time.process_time() - began) / 1000


def measure():
    cheap = on_ranks(2, compare_cheap_records)
    yield Figure(f"CPU time of a step of {BATCH} trivial records, stock", cheap[False] * 1000, "ms")
    yield Figure("The same with PipelineHandler", cheap[True] * 1000, "ms")
    for ours, name in ((False, "stock"), (True, "PipelineHandler")):
        seconds, size = sorted(on_ranks(2, to_first_batch, ours) for _ in range(3))[1]
        yield Figure(f"First batch of {NAMES:,} names, {name}", seconds, "s")
        yield Figure(f"Memory for it, {name}", size / 1e6, "MB")
    for ranks in (2, 4, 8):
        yield Figure(
            f"CPU time of a step's control traffic, per rank of {ranks}", on_ranks(ranks, control_cpu) * 1000, "ms"
        )
