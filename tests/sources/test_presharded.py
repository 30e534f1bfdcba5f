"""The data of presharded ranks draws alike where the script has seeded them alike, as it would without epochwise."""

import random

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.utils import set_determinism
from torch.utils import data as U

from epochwise import PipelineHandler, Stream, check
from support.ranks import rank, run_ranks
from support.toys import echo, flat, outcome, resume, watch

N = 16


class Items(U.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers())


class Named(Items):
    def __init__(self, numbers):
        self.numbers, self.voxel_to_world, self.spare = numbers, np.eye(4), iter(())


class Indices(U.Sampler):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers())


class Hidden(U.Dataset):
    """It does not show its records."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return self.numbers[index]


def draws():
    return torch.randint(10**6, (N // 2,)).tolist()


def shuffled_then_split():
    return random.sample(range(N), N)[rank() :: 2]


def loaders(numbers):
    return {
        "opaque": U.DataLoader(Items(numbers), 4),
        "opaque, named": U.DataLoader(Named(numbers), 4),
        "opaque, in a worker": U.DataLoader(Items(numbers), 4, num_workers=1),
        "stream": U.DataLoader(Stream(numbers, shuffle=3), 4),
        "sampler": U.DataLoader(Dataset(range(10**6)), 4, sampler=Indices(numbers)),
        "sampler of hidden records": U.DataLoader(Hidden(range(10**6)), 4, sampler=Indices(numbers)),
    }


def handler():
    return PipelineHandler(presharded=True, seed=1, network=torch.nn.Identity())


def epochs_of(data):
    engine = echo(handler())
    seen = watch(engine)
    engine.run(data, max_epochs=2)
    return [flat(epoch) for epoch in seen]


def read_each(numbers, alike):
    found = {}
    for name, data in loaders(numbers).items():
        set_determinism(0 if alike else rank())
        found[name] = outcome(epochs_of, data)
    return found


@pytest.mark.parametrize(("numbers", "alike"), [(shuffled_then_split, True), (draws, False)])
def test_a_script_that_is_right_without_epochwise_is_right_whatever_its_names(numbers, alike):
    first, second = run_ranks(2, read_each, numbers, alike)
    for name in first:
        (ones, said), (others, _) = first[name], second[name]
        assert [len(one + other) for one, other in zip(ones, others)] == [N, N], name
        assert [len(set(one + other)) for one, other in zip(ones, others)] == [N, N], name
        assert ones[0] != ones[1]
        assert said == []
    assert [each["opaque"] for each in (first, second)] == [each["opaque, named"] for each in (first, second)]


def test_ranks_that_draw_the_same_records_are_an_error():
    for found in run_ranks(2, read_each, draws, True):
        assert ["set_determinism(seed + rank)" in error for error, _ in found.values()] == [True] * 6


def test_parts_of_different_shuffles_are_an_error():
    for found in run_ranks(2, read_each, shuffled_then_split, False):
        assert ["Seed all ranks alike" in error for error, _ in found.values()] == [True] * 6


def random_half():
    return random.sample(range(N), N // 2)


def test_ranks_that_draw_at_random_may_overlap():
    for found in run_ranks(2, read_each, random_half, False):
        assert [[len(epoch) for epoch in epochs] for epochs, _ in found.values()] == [[N // 2] * 2] * 6


def own_list():
    return list(range(rank(), N, 2))


def go_on_without_the_seeds(numbers, alike, kind):
    """A position of format 3 is one without `seeding`."""
    set_determinism(0 if alike else rank())
    engine, saved = echo(handler()), []
    seen = watch(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: saved.append(engine.state_dict()))
    engine.run(loaders(numbers)[kind], max_epochs=1)
    del saved[0]["epochwise"]["seeding"]
    saved[0]["epochwise"]["format"] = 3
    set_determinism(rank() if alike else 0)
    return flat(seen)[1], outcome(lambda: flat(resume(saved[0], loaders(numbers)[kind], handler()))[0])[0]


@pytest.mark.parametrize("kind", ["opaque", "opaque, in a worker"])
@pytest.mark.parametrize(("numbers", "alike"), [(shuffled_then_split, True), (draws, False), (own_list, False)])
def test_a_position_without_its_seeds_goes_on_if_the_data_shows_them(numbers, alike, kind):
    for expected, found in run_ranks(2, go_on_without_the_seeds, numbers, alike, kind):
        assert found == expected


def seed_python_alike_and_torch_by_rank():
    random.seed(0)
    torch.manual_seed(rank())
    return epochs_of(Items(lambda: list(zip(shuffled_then_split(), draws()))))[0]


def test_each_generator_counts_on_its_own():
    numbers = flat(run_ranks(2, seed_python_alike_and_torch_by_rank))
    assert sorted(numbers[::2]) == list(range(N))
    assert len(set(numbers[1::2])) == N


def read_own_lists():
    set_determinism(0)
    own = Hidden(range(rank(), N, 2))
    same_indices = U.DataLoader(own, 4, sampler=Indices(lambda: random.sample(range(8), 8)))
    return epochs_of(U.DataLoader(own, 4, shuffle=True))[0], outcome(epochs_of, same_indices)


def test_ranks_with_lists_of_their_own_shuffle_apart_and_may_have_equal_indices():
    (first, (ones, said)), (second, (others, _)) = run_ranks(2, read_own_lists)
    assert sorted(first + second) == sorted(ones[0] + others[0]) == list(range(N))
    assert [each // 2 for each in first] != [each // 2 for each in second]
    assert said == []


def resume_with_other_seeds():
    set_determinism(0)
    engine, saved = echo(handler()), []
    seen = watch(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: saved.append(engine.state_dict()))
    engine.run(loaders(shuffled_then_split)["opaque"], max_epochs=2)
    set_determinism(rank())
    return flat(seen)[1:], flat(resume(saved[0], loaders(shuffled_then_split)["opaque"], handler()))


def test_a_resume_keeps_the_seeds():
    for whole, resumed in run_ranks(2, resume_with_other_seeds):
        assert resumed == whole


@pytest.mark.parametrize(("alike", "is_ok"), [(True, True), (False, False)])
def test_a_dry_run_seeds_as_a_job_would(alike, is_ok):
    def make(rank):
        random.seed(0 if alike else rank)
        return U.DataLoader(Items(shuffled_then_split), 4)

    report = check(make, world_size=2, presharded=True)
    assert (report.records, report.repeated == 0) == (N, is_ok)
