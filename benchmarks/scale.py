"""Cheap records, a very long list, and the control traffic."""

import functools
import os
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
from epochwise.utils import shortcuts

STEPS, BATCH, NAMES = 200, 64, 5_000_000
STATUS = 8  # numbers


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


def cost_of_a_round(exchange):
    """Seconds until all ranks have it, and the CPU seconds of the first rank and of the mean rank."""
    rounds = 2000 // dist.get_world_size()
    exchange()
    began, cpu_began = time.perf_counter(), time.process_time()
    for _ in range(rounds):
        exchange()
    seconds, cpu = (time.perf_counter() - began) / rounds, (time.process_time() - cpu_began) / rounds
    total = torch.tensor(cpu)
    dist.all_reduce(total)
    return seconds, cpu, total.item() / dist.get_world_size()


def compare_statuses():
    """A step's status with nothing else to do: on one machine, as it would go between machines, and by gloo's ring."""
    control = roll_call(range(dist.get_world_size()), None, None)
    os.environ[shortcuts.VARIABLE] = "local_sockets"
    over_gloo = roll_call(range(dist.get_world_size()), None, None)
    rows = list(torch.zeros(control.ranks, STATUS, dtype=torch.int64))
    return {
        "epochwise": cost_of_a_round(lambda: control.collect(control.post([0] * STATUS))),
        "epochwise over gloo": cost_of_a_round(lambda: over_gloo.collect(over_gloo.post([0] * STATUS))),
        "gloo's ring": cost_of_a_round(lambda: dist.all_gather(rows, torch.zeros(STATUS, dtype=torch.int64))),
    }


def measure():
    cheap = on_ranks(2, compare_cheap_records)
    yield Figure(f"CPU time of a step of {BATCH} trivial records, stock", cheap[False] * 1000, "ms")
    yield Figure("The same with PipelineHandler", cheap[True] * 1000, "ms")
    for ours, name in ((False, "stock"), (True, "PipelineHandler")):
        seconds, size = sorted(on_ranks(2, to_first_batch, ours) for _ in range(3))[1]
        yield Figure(f"First batch of {NAMES:,} names, {name}", seconds, "s")
        yield Figure(f"Memory for it, {name}", size / 1e6, "MB")
    for ranks in (2, 8, 32):
        for name, costs in on_ranks(ranks, compare_statuses).items():
            for what, seconds in zip(("latency", "CPU time of the first rank", "CPU time of the mean rank"), costs):
                yield Figure(f"Status on {ranks} ranks, {name}: {what}", seconds * 1000, "ms")
