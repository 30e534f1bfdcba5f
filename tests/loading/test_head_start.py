"""Persistent workers load the first batches of the next epoch early, and no such batch is ever out of date."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset
from torch.utils.data import DistributedSampler

from epochwise import prepare
from support.ranks import wait_for

COUNT, DEPTH = 12, 4


class Noted(T.RandomizableTransform):
    """Reads the record's file and a shared one, draws a number, and notes each call."""

    def __init__(self, folder, shared=None):
        super().__init__()
        self.folder, self.shared, self.scale = str(folder), shared, 1

    def __call__(self, record):
        with open(f"{self.folder}/calls", "a") as calls:
            calls.write(".")
        with open(f"{self.folder}/offset") as offset:
            more = int(offset.read()) + (0 if self.shared is None else int(np.asarray(self.shared)[0]))
        size = os.stat(record["path"]).st_size  # No audit hook hears this, as with a reader in C.
        return {"id": record["id"], "value": self.scale * size + more, "drawn": self.R.rand()}


def job(folder, change, workers, shared=None):
    folder.mkdir()
    data = [{"id": number, "path": str(folder / f"{number}.txt")} for number in range(COUNT)]
    for path in (*(each["path"] for each in data), folder / "offset"):
        with open(path, "w") as file:
            file.write("1")
    dataset = Dataset(data, noted := Noted(folder, shared))
    sampler = DistributedSampler(dataset, 1, 0)
    loader = DataLoader(dataset, batch_size=2, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)
    batches = []
    with prepare(loader, seed=3) as prepared:
        for epoch in range(3):
            sampler.set_epoch(7 if change == "number" and epoch == 1 else epoch)
            batches += [{key: each.tolist() for key, each in batch.items()} for batch in prepared]
            if workers and not epoch and shared is None:
                wait_for(lambda: (folder / "calls").stat().st_size == COUNT + 2 * DEPTH)
            if change == "records":
                dataset.data = dataset.data[::-1]
            elif change == "transform":
                noted.scale += 1
            elif change == "opened file":
                (folder / "offset").write_text(str(10 ** (epoch + 1)))
            elif change == "named files":
                for each in folder.glob("*.txt"):
                    each.write_text("1" * (epoch + 2))
            elif change == "memory":
                shared[0] += 1
        calls = (folder / "calls").stat().st_size
    return batches, calls


@pytest.mark.parametrize("change", [None, "records", "transform", "number", "opened file", "named files"])
def test_epochs_are_those_of_a_loader_without_workers(change, tmp_path):
    batches, calls = job(tmp_path / "workers", change, 2)
    assert batches == job(tmp_path / "none", change, 0)[0]
    assert change or calls <= 3 * COUNT + 2 * DEPTH, "no record has been loaded twice for one epoch"
    assert change != "number" or calls == 3 * COUNT + 2 * DEPTH, "it is tried only once"


@pytest.mark.parametrize("memory", [lambda: multiprocessing.RawArray("i", 1), lambda: torch.zeros(1).share_memory_()])
def test_nothing_is_loaded_early_if_the_workers_share_memory_with_the_loop(memory, tmp_path):
    assert job(tmp_path / "workers", "memory", 2, memory()) == job(tmp_path / "none", "memory", 0, memory())
