"""Presharded ranks share a seed only where their data needs that, whatever names its code holds."""

import random

import torch
import torch.distributed as dist
from monai.data import Dataset
from torch.utils import data as U

from epochwise import PipelineHandler, Stream, check
from support.ranks import rank, run_ranks
from support.toys import echo, flat, resume, watch

N = 16


class Unnamed:
    def __call__(self, number):
        return number


class Named:
    def __call__(self, number):
        return self.world_to_voxel(number)

    def world_to_voxel(self, number):
        return number


class Items(U.IterableDataset):
    def __init__(self, numbers, transform):
        self.numbers, self.transform = numbers, transform

    def __iter__(self):
        return map(self.transform, self.numbers())


class Parts(U.IterableDataset):
    """It shuffles in place, and no name says that it takes a part."""

    def __init__(self, transform):
        self.numbers, self.first, self.step, self.transform = list(range(N)), rank(), 2, transform

    def __iter__(self):
        random.shuffle(self.numbers)
        return map(self.transform, self.numbers[self.first :: self.step])


class PartSampler(U.Sampler):
    def __iter__(self):
        return iter(torch.randperm(N).tolist()[rank() :: 2])


def draws():
    return [random.randrange(10**9) for _ in range(8)]


def shuffled_then_split():
    return random.sample(range(N), N)[dist.get_rank() :: dist.get_world_size()]


def loaders(transform):
    many, own = range(10**6), list(range(rank(), N, 2))
    return {
        "alike, sampler": U.DataLoader(Dataset(many, transform), 4, sampler=U.RandomSampler(many, True, 8)),
        "alike, opaque": U.DataLoader(Items(draws, transform), 4),
        "alike, stream": U.DataLoader(Stream(draws, transform), 4),
        "own list": U.DataLoader(Items(lambda: random.sample(own, len(own)), transform), 4),
        "split, asks": U.DataLoader(Items(shuffled_then_split, transform), 4),
        "split, stream": U.DataLoader(Stream(lambda: random.sample(range(N), N)[rank() :: 2], transform), 4),
        "split, holds": U.DataLoader(Parts(transform), 4),
        "split, sampler": U.DataLoader(Dataset(range(N), transform), 4, sampler=PartSampler()),
    }


def handler():
    return PipelineHandler(presharded=True, seed=1, network=torch.nn.Identity())


def epochs_of(data):
    random.seed(0)
    engine = echo(handler())
    seen = watch(engine)
    engine.run(data, max_epochs=2)
    return [flat(epoch) for epoch in seen]


def read_all():
    return [{name: epochs_of(data) for name, data in loaders(kind()).items()} for kind in (Unnamed, Named)]


def test_a_name_changes_nothing_and_no_record_comes_twice():
    (first, first_named), (second, second_named) = run_ranks(2, read_all)
    for name in first:
        assert (first[name], second[name]) == (first_named[name], second_named[name]), name
        for one, other in zip(first[name], second[name]):
            assert len(set(one + other)) == len(one + other) == N, name
    assert [each // 2 for each in first["own list"][0]] != [each // 2 for each in second["own list"][0]]


def test_a_dry_run_gives_a_common_seed_to_data_that_takes_its_part():
    report = check(lambda: U.DataLoader(Parts(Unnamed()), 4), world_size=2, presharded=True)
    assert (report.records, report.lost, report.repeated) == (N, 0, 0)


def test_a_dry_run_gives_ranks_that_draw_alike_their_own_seeds_whatever_the_names():
    drawn = [[], []]

    def key(number):
        drawn[rank()].append(number)
        return number

    check(lambda: U.DataLoader(Items(draws, Named()), 4), world_size=2, presharded=True, key=key)
    first, second = (list(dict.fromkeys(each))[:8] for each in drawn)  # `key` sees a record more than once.
    assert len(set(first + second)) == 16


def resume_with_and_without_the_field():
    engine = echo(handler())
    engine.run(loaders(Named())["own list"])
    new = engine.state_dict() | {"max_epochs": 2}
    fields = {name: each for name, each in new["epochwise"].items() if name != "seeds_by_names"}
    old = new | {"epochwise": fields | {"format": 2}}
    found = (resume(state, loaders(Named())["own list"], handler()) for state in (old, new))
    return [[each // 2 for each in flat(seen[0])] for seen in found]


def test_an_old_checkpoint_keeps_the_seeds_that_names_gave_it():
    (first_old, first_new), (second_old, second_new) = run_ranks(2, resume_with_and_without_the_field)
    assert first_old == second_old == first_new != second_new
