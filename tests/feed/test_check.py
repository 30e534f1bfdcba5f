import itertools
import random

import pytest
import torch.distributed as dist
from monai import data as D
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from epochwise import Stream, check
from support.toys import Log, Numbers, Unsplit, logged, records


def padded():
    return D.DataLoader(range(7), sampler=DistributedSampler(range(7)))


def by_hand(rank, world_size):
    return D.DataLoader(D.Dataset(records(7)[rank::world_size]))


CASES = {  # the loader, then what is wrong with it on 2 ranks: without the handlers, and with them
    "not split by rank": (lambda: D.DataLoader(D.IterableDataset(records(7))), {"repeated": 7}, {}),
    "padded": (padded, {"repeated": 1, "same_shuffle": True}, {}),
    "split by hand": (by_hand, {"uneven_ranks": True}, {"lost": 4, "ranks_disagree": True}),
    "drop_last": (
        lambda: D.DataLoader(range(7), batch_size=2, drop_last=True),
        {"lost": 1, "repeated": 6},
        {"lost": 3},
    ),
    "shuffle buffer with workers": (
        lambda: D.DataLoader(D.ShuffleBuffer(records(20)), num_workers=2),
        {"repeated": 20, "same_shuffle": True},
        {},
    ),
    "shuffle buffer": (lambda: D.DataLoader(D.ShuffleBuffer(records(20))), {"repeated": 20}, {}),
    "workers not split": (lambda: D.DataLoader(Unsplit(), num_workers=2), {"repeated": 12}, {"repeated": 4}),
    "opaque": (lambda: D.DataLoader(Numbers(9), num_workers=2), {"repeated": 9}, {}),
    "generator": (lambda: iter(range(6)), {"repeated": 6, "cannot_restart": True}, {"cannot_restart": True}),
    "shards": (
        lambda: D.DataLoader(Stream.from_shards(range(5), lambda shard: range(shard, 30, 5))),
        {"repeated": 30},
        {},
    ),
    "weighted": (lambda: D.DataLoader(range(5), sampler=WeightedRandomSampler([1] * 5, 20)), {}, {}),
}


def findings(report):
    return {name: value for name, value in vars(report).items() if value and name not in ("records", "steps", "notes")}


@pytest.mark.parametrize("name", CASES)
def test_findings_without_and_with_the_handlers(name):
    make, *expected = CASES[name]
    found = [check(make, world_size=2, handlers=handlers) for handlers in (False, True)]
    assert [findings(report) for report in found] == expected
    assert [report.ok for report in found] == [not each for each in expected]
    assert not dist.is_initialized()


def test_presharded_and_an_unseeded_shuffle():
    assert check(by_hand, 2, presharded=True).ok
    report = check(lambda: D.DataLoader(Stream(lambda: random.sample(range(30), 30))), 2)
    assert report.not_repeatable
    assert report.ranks_disagree


def test_it_loads_nothing_prints_a_table_and_stops_an_endless_stream(log, capsys):
    for handlers in (True, False):
        check(lambda: D.DataLoader(Stream(records(9), Log(log)), batch_size=2), 4, handlers=handlers)
    assert logged(log) == []
    table = capsys.readouterr().out.splitlines()
    assert table[0] == "9 records on 4 ranks, 1 to 2 steps of their own"
    assert table[10].split()[:3] == ["repeated", "records", "27"]
    assert "not counted" in check(lambda: Stream(itertools.count), 2, max_steps=50).notes[0]
