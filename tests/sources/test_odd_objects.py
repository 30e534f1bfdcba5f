"""Looking through the user's objects always ends, and what is found there is not judged by its name."""

import weakref
from collections import deque
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import Dataset
from torch.utils import data as U

from epochwise import PipelineHandler, ThreadLoader, prepare
from epochwise.utils import walk
from support.ranks import run_alone
from support.toys import batches_of, flat, plain


class Ring(U.Dataset):
    def __init__(self):
        self.data = self.dataset = self

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index


class Inventive(Ring):
    def __init__(self):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Inventive())


class RingSampler(U.Sampler):
    def __init__(self):
        self.sampler = self

    def __iter__(self):
        return iter(range(3))


def run_odd_loaders():
    mock = MagicMock()
    mock.__len__.return_value = 3
    mock.__iter__.side_effect = lambda: iter(range(3))
    loaders = [mock, U.DataLoader(Ring()), U.DataLoader(Inventive()), U.DataLoader(range(3), sampler=RingSampler())]
    return [
        flat(torch.as_tensor(each).view(-1).tolist() for each in batches_of(data, PipelineHandler(), epochs=2))
        for data in loaders
    ]


def test_mocks_rings_and_objects_that_invent_attributes_run():
    assert run_alone(run_odd_loaders, seconds=30) == [[0, 1, 2] * 2] * 4


def test_a_record_may_hold_itself():
    record = {"id": 1}
    record["all"] = [record]
    assert list(walk.leaves_of(record)) == [1]
    assert walk.map_leaves(record, str)["id"] == "1"


class Slotted:
    __slots__ = ("transform",)

    def __init__(self, transform):
        self.transform = transform


class Case:
    def __init__(self, transform):
        self.transform, self.itself = transform, self


def shift():
    return T.RandShiftIntensity(1, prob=1)


SHARED = shift()
PLACES = {  # what the dataset holds, and the way from that to a transform
    "the end of a long list": (lambda: [None] * 70 + [shift()], lambda held: held[-1]),
    "a list of over 10,000": (lambda: [{}] * 20_000 + [shift()], lambda held: held[-1]),
    "a dict of 70 dicts": (lambda: {n: {"train": shift()} for n in range(70)}, lambda held: held[69]["train"]),
    "objects in a long list": (lambda: [Case([shift()]) for _ in range(70)], lambda held: held[5].transform[0]),
    "slots in a long list": (lambda: [Slotted(shift()) for _ in range(70)], lambda held: held[5].transform),
    "slots": (lambda: Slotted(shift()), lambda held: held.transform),
    "a deque": (lambda: deque([shift()]), lambda held: held[0]),
}


class Holding(Ring):
    def __init__(self, make, find):
        self.held, self.find = make(), find

    def __getitem__(self, index):
        return self.find(self.held)(torch.zeros(1)).item()


class ByClass(Ring):
    transform = shift()

    def __getitem__(self, index):
        return self.transform(torch.zeros(1)).item()


class ByGlobal(Ring):
    def __getitem__(self, index):
        return SHARED(torch.zeros(1)).item()


@pytest.mark.parametrize("place", [*PLACES, ByClass, ByGlobal])
def test_a_transform_is_seeded_wherever_it_is_kept(place):
    def draws(workers):
        dataset = Holding(*PLACES[place]) if place in PLACES else place()
        return flat(map(plain, batches_of(U.DataLoader(dataset, num_workers=workers), PipelineHandler(seed=0))))

    first = draws(0)
    assert first == draws(0) == draws(2)
    assert len(set(first)) == 3


class Archives(U.Dataset):
    def __init__(self, path, count, name):
        vars(self).update({name: [np.load(path) for _ in range(count)], "gone": weakref.proxy(Ring.__new__(Ring))})
        self.name = name

    def __len__(self):
        return len(vars(self)[self.name])

    def __getitem__(self, index):
        return int(vars(self)[self.name][index]["value"]) + index


@pytest.mark.parametrize("count", [3, 70])
@pytest.mark.parametrize("name", ["files", "data"])
@pytest.mark.parametrize("kind", [U.DataLoader, ThreadLoader])
def test_a_dataset_may_hold_open_npz_files_and_dead_proxies(tmp_path, count, name, kind):
    np.savez(tmp_path / "case.npz", value=5)
    loader = kind(Archives(tmp_path / "case.npz", count, name), 4, num_workers=2 * (kind is ThreadLoader))
    assert flat(map(plain, batches_of(loader, PipelineHandler()))) == list(range(5, 5 + count))


class Drawing(T.RandomizableTransform):
    def __call__(self, record):
        return self.R.randint(10**9)


class Wrapping(torch.nn.Module):
    def __init__(self, holder):
        super().__init__()
        self.held = holder([Drawing()])

    def forward(self, record):
        return next(iter(self.held))(record)


@pytest.mark.parametrize("holder", [list, set])
def test_a_transform_inside_a_network_or_a_set_is_seeded_for_its_record(holder):
    def draws(workers):
        loader = U.DataLoader(Dataset(range(4), Wrapping(holder)), num_workers=workers)
        return [batch.item() for batch in prepare(loader, seed=0)]

    assert draws(0) == draws(2)


def test_so_is_one_that_is_taken_from_a_module_of_the_users():
    config = ModuleType("config")
    config.augment = Drawing()

    def draws(workers):
        loader = U.DataLoader(Dataset(range(4), lambda record: config.augment(record)), num_workers=workers)
        return [batch.item() for batch in prepare(loader, seed=0)]

    assert draws(0) == draws(2)
