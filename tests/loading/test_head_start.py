"""Persistent workers load the first batches of the next epoch early, and no such batch is ever out of date."""

import argparse
import contextlib
import multiprocessing
import sqlite3
import time
from os.path import getsize

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset
from numpy import loadtxt
from torch.utils.data import DistributedSampler, get_worker_info

from epochwise import prepare
from support.ranks import wait_for

COUNT, DEPTH = 12, 4


class Noted(T.RandomizableTransform):
    """Reads a file that no record names, draws a number, and notes each call."""

    def __init__(self, folder):
        T.RandomizableTransform.__init__(self)
        self.folder, self.scale, self.args = str(folder), 1, argparse.Namespace(more=0)

    def __call__(self, record):
        with open(f"{self.folder}/calls", "a") as calls:
            calls.write(".")
        with open(f"{self.folder}/offset") as offset:
            value = self.scale * int(record["image"][0, 0]) + int(offset.read()) + record.get("more", self.args.more)
        return {"id": record["id"], "value": value, "drawn": self.R.rand()}


def job(folder, change, workers, source=None):
    folder.mkdir()
    data = [{"id": number, "image": str(folder / f"{number}.npy")} for number in range(COUNT)]
    for each in data:
        np.save(each["image"], [[1]])
    (folder / "offset").write_text("1")
    read, write = source(folder) if source else (T.Identity(), None)
    dataset = Dataset(data, [T.LoadImaged("image"), T.Flipd("image"), read, Noted(folder)])
    dataset.transform(data[0], end=2)  # A transform that has run holds more than a new one.
    sampler = DistributedSampler(dataset, 1, 0)
    loader = DataLoader(dataset, batch_size=2, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)
    batches = []
    # A hit of the cache opens no file, so only the record shows which one it stands for.
    with prepare(loader, seed=3, cache=change == "named files") as prepared:
        for epoch in range(3):
            sampler.set_epoch(7 if change == "number" and epoch == 1 else epoch)
            batches += [{key: each.tolist() for key, each in batch.items()} for batch in prepared]
            if workers and not epoch and not source:
                wait_for(lambda: (folder / "calls").stat().st_size == COUNT + min(4 * workers, COUNT))
            if change == "records":
                dataset.data = dataset.data[::-1]
            elif change == "transform":
                dataset.transform.transforms[-1].scale += 1
            elif change == "opened file":
                (folder / "offset").write_text(str(10 ** (epoch + 1)))
            elif change == "named files":
                for each in folder.glob("*.npy"):
                    np.save(each, [[epoch + 2] * (epoch + 2)])
            elif write:
                write(epoch + 1)
        calls = (folder / "calls").stat().st_size
    return batches, calls


@pytest.mark.parametrize("change", [None, "records", "transform", "number", "opened file", "named files"])
def test_epochs_are_those_of_a_loader_without_workers(change, tmp_path):
    batches, calls = job(tmp_path / "workers", change, 2)
    assert batches == job(tmp_path / "none", change, 0)[0]
    assert change or calls <= 3 * COUNT + 2 * DEPTH, "no record has been loaded twice for one epoch"
    assert change != "number" or calls == 3 * COUNT + 2 * DEPTH, "it is tried only once"


@pytest.mark.parametrize("change", [None, "opened file"])
def test_so_are_epochs_with_fewer_steps_than_the_workers_load_ahead(change, tmp_path):
    batches, calls = job(tmp_path / "workers", change, 5)
    assert batches == job(tmp_path / "none", change, 0)[0]
    assert change or calls <= 4 * COUNT, "no record has been loaded twice for one epoch"


def in_memory(memory):
    return lambda record: record | {"more": int(memory[0])}, lambda number: memory.__setitem__(0, number)


def in_a_database(folder):
    def ask(path, question):
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute(question).fetchone()

    path = str(folder / "numbers.db")
    return (
        lambda record: record | {"more": ask(path, "pragma user_version")[0]},
        lambda number: ask(path, f"pragma user_version = {number}"),
    )


class Sizes:
    def __init__(self, path):
        self.path = str(path)

    def __call__(self, record):
        return record | {"more": self.size(self.path)}

    @staticmethod
    def size(path):
        return getsize(path)


class SizesByImport:
    def __init__(self, path):
        self.path = str(path)

    def __call__(self, record):
        import os

        return record | {"more": os.stat(self.path).st_size}


def in_a_size(reader):
    def source(folder):
        (path := folder / "sized").touch()
        return reader(path), lambda number: path.write_text("." * number)

    return source


def in_a_map(folder):
    """Writes through a map that stays open do not change the file's time."""
    bank = np.lib.format.open_memmap(path := str(folder / "bank.map"), "w+", int, (1,))
    bank[0] = 0
    return lambda record: record | {"more": int(np.load(path, mmap_mode="r")[0])}, in_memory(bank)[1]


def in_a_new_file(folder):
    def read(record, path=str(folder / "new.txt")):
        try:
            return record | {"more": int(loadtxt(path))}
        except OSError:
            return record

    return read, lambda number: np.savetxt(folder / "new.txt", [number])


SOURCES = {
    "a map": in_a_map,
    "a file that is new": in_a_new_file,
    "an array of multiprocessing": lambda _: in_memory(multiprocessing.RawArray("i", 1)),
    "a view of one": lambda _: in_memory(np.frombuffer(multiprocessing.RawArray("i", 1), np.int32)),
    "a shared tensor": lambda _: in_memory(torch.zeros(1).share_memory_()),
    "a database": in_a_database,
    "a static method": in_a_size(Sizes),
    "an import in the call": in_a_size(SizesByImport),
    "a path": in_a_size(lambda path: lambda record: record | {"more": path.stat().st_size}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_nothing_is_loaded_early_by_a_pipeline_with_an_input_that_cannot_be_checked(source, tmp_path):
    batches, calls = job(tmp_path / "workers", None, 2, SOURCES[source])
    assert [batch["value"] for batch in batches] == [[2 + epoch] * 2 for epoch in range(3) for _ in range(COUNT // 2)]
    assert calls == 3 * COUNT


@pytest.mark.parametrize("place", ["collate_fn", "worker_init_fn"])
def test_nor_by_a_loader_whose_own_functions_have_one(place):
    shared = multiprocessing.Value("i", 0)
    functions = {
        "collate_fn": lambda items: torch.tensor(items) + shared.value,
        "worker_init_fn": lambda _: setattr(get_worker_info().dataset, "transform", lambda x: x + shared.value),
    }

    class Numbers(torch.utils.data.Dataset):
        data, transform = [0] * 8, int

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.transform(self.data[index])

    loader = torch.utils.data.DataLoader(
        Numbers(), 2, num_workers=1, persistent_workers=True, **{place: functions[place]}
    )
    with prepare(loader) as prepared:
        for shared.value in range(3):
            assert [batch.tolist() for batch in prepared] == [[shared.value] * 2] * 4
            time.sleep(0.1)  # Early batches would be loaded by now.
