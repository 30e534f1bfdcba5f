"""A worker uses its memory again, and does not grow."""

import os
import platform
import resource

import psutil
import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset, MetaTensor

from epochwise import prepare
from epochwise.utils.shortcuts import VARIABLE
from support.ranks import run_alone

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators are left as they are.")

MB = 2**20


class Volume(T.Transform):
    def __call__(self, record):
        return {"image": MetaTensor(torch.arange(80.0**3).view(1, 80, 80, 80))}


def with_memory(record):
    return record | {"memory": psutil.Process().memory_info().rss}


def with_faults_of_a_large_block(record):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.empty(512 * MB, dtype=torch.uint8)[:: 16 * MB] = 1  # It is larger than any gap in the heap.
    return {"faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before}


def batches_of(steps, epochs, cache):
    dataset = Dataset([{"id": 0}], [Volume(), *steps])
    loader = prepare(DataLoader(dataset, num_workers=1, persistent_workers=True), cache=cache)
    return (batch for _ in range(epochs) for batch in loader)


@pytest.mark.parametrize("random_size", [False, True])
def test_a_workers_memory_stays_flat_over_100_epochs(random_size, cache):
    steps = [
        T.RandSpatialCropd("image", 64, random_size=random_size),
        T.RandFlipd("image", 0.5),
        T.NormalizeIntensityd("image", nonzero=True),
        with_memory,
    ]
    memory = [int(batch["memory"]) for batch in batches_of(steps, 100, cache)]
    assert len(memory) == 100
    # A crop has 1 to 2 MB, so one that was kept in each epoch would add over 70 MB.
    assert max(memory[30:]) - max(memory[:30]) < 20 * MB


def faults_by_epoch(off):
    os.environ[VARIABLE] = off
    return [int(batch["faults"]) for batch in batches_of([with_faults_of_a_large_block], 12, cache=True)]


@pytest.mark.parametrize("off", ["", "worker_heap"])
def test_a_warm_worker_needs_no_fresh_pages_for_a_large_block(off):
    faults = run_alone(faults_by_epoch, off)  # A worker inherits its allocator's state, which earlier tests change.
    assert (min(faults[1:]) >= 32) == bool(off)
