"""The jobs behind the fixtures `sources-3*.pt` and `cache-2-own.tar.gz`, which epochwise 0.3.0 has written.

With that version installed, `python -m support.released_data FOLDER` writes them. The tests run the same jobs, so a
change to a job needs a new fixture. `sources-4.pt` holds the result of `run_seeded_alike` on two ranks, in format 4.
"""

import random
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from monai import transforms as T
from monai.data import Dataset
from monai.utils import set_determinism
from torch.utils import data as U

from epochwise import SharedCache, SharedCacheDataset, Stream, prepare
from support.ranks import rank, run_ranks, world

COUNT, STOP = 24, 2
SCALE = 3


class Draw(T.RandomizableTransform):
    """Appends a draw from its own generator, and one from each global generator."""

    def __call__(self, record):
        draws = [self.R.randint(999), random.randrange(999), np.random.randint(999), torch.randint(999, ()).item()]
        return [*record, *draws] if isinstance(record, list) else [record, *draws]


class Holder:
    """Holds transforms and a generator in the ways that a search has to follow."""

    def __init__(self):
        inner = Draw()
        self.by_name = {"first": {"deep": Draw()}}
        self.closure = lambda record: inner(record)
        self.long = [None] * 70 + [Draw()]
        self.last = Draw()
        self.generator = np.random.default_rng()

    def __call__(self, record):
        for transform in (self.by_name["first"]["deep"], self.closure, self.long[-1], self.last):
            record = transform(record)
        return [*record, int(self.generator.integers(999))]


def nested():
    inner = T.Compose([Draw(), T.OneOf([Draw(), Holder()], map_items=False)], map_items=False)
    return T.Compose([inner, Holder(), Draw()], map_items=False)


class Opaque(U.IterableDataset):
    def __init__(self, numbers):
        self.numbers, self.transform = numbers, Draw()

    def __iter__(self):
        return map(self.transform, self.numbers())


class OwnSampler(U.Sampler):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers())


def shuffled():
    return random.sample(range(COUNT), COUNT)


def own_part():
    return list(range(rank(), COUNT, world()))


def shuffled_then_split():
    return shuffled()[rank() :: world()]


def drawn():
    return [random.randrange(COUNT) for _ in range(COUNT // 2)]


def shards(firsts, **options):
    return Stream.from_shards(firsts, lambda first: range(first, first + 6), Draw(), shuffle=3, **options)


def loader(dataset, **options):
    return U.DataLoader(dataset, batch_size=2, collate_fn=list, **options)


def with_distributed_sampler():
    dataset = Dataset(range(COUNT), Draw())
    return loader(dataset, sampler=U.DistributedSampler(dataset, world(), rank()))


DEALT = {
    "map-style": lambda: loader(Dataset(range(COUNT), Draw()), shuffle=True),
    "nested": lambda: loader(Dataset(range(8), nested()), shuffle=True),
    "set_epoch": with_distributed_sampler,
    "stream": lambda: loader(Stream(lambda: range(COUNT), Draw(), shuffle=5)),
    "shards": lambda: loader(shards(range(0, COUNT, 6))),
    "lanes": lambda: loader(shards(range(0, COUNT, 6), lanes=2)),
    "opaque": lambda: loader(Opaque(shuffled)),
}
PRESHARDED = {
    "own list": lambda: loader(Dataset(own_part(), Draw()), shuffle=True),
    "own shards": lambda: loader(shards(range(6 * rank(), COUNT, 12))),
    "a seed for each rank": lambda: loader(Dataset(range(COUNT), Draw()), sampler=OwnSampler(drawn)),
    "one seed": lambda: loader(Dataset(range(COUNT), Draw()), sampler=OwnSampler(shuffled_then_split)),
    "set_epoch": with_distributed_sampler,
    "opaque": lambda: loader(Opaque(shuffled_then_split)),
}


class OwnList(U.IterableDataset):
    """It shuffles records that are its rank's alone, and may also know the ranks."""

    def __init__(self, **attributes):
        vars(self).update(attributes, records=own_part())

    def __iter__(self):
        return (self.records[index] for index in torch.randperm(len(self.records)))


class SplitAsItGoes(U.IterableDataset):
    def __iter__(self):
        return iter(random.sample(own_part(), COUNT // world()))


SPLIT_ALREADY = {
    "own list": lambda: loader(OwnList()),
    "own list and rank": lambda: loader(OwnList(part=rank())),
    "own list, rank and world size": lambda: loader(OwnList(rank=rank(), world_size=world())),
    "split as it goes": lambda: loader(SplitAsItGoes()),
}


def run(make, state=None, **options):
    """The position after `STOP` steps, and the batches of two epochs. With `state`, the job goes on from there."""
    prepared = prepare(make(), seed=5, network=torch.nn.Identity(), **options)
    if state is not None:
        prepared.load_state_dict(state)
    batches = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*loads as it yields")
        for epoch in prepared.epochs(2, start=0):
            if isinstance(prepared.sampler, U.DistributedSampler):
                prepared.sampler.set_epoch(epoch)
            for batch in prepared:
                batches.append(batch)
                if state is None and len(batches) == STOP:
                    state = prepared.state_dict()
    return state, batches


def stop_and_go_on(jobs, **options):
    found = {}
    for name, make in jobs.items():
        state, batches = run(make, **options)
        found[name] = {"state": state, "whole": batches, "rest": run(make, state, **options)[1]}
    return found


def run_presharded():
    return stop_and_go_on(PRESHARDED, presharded=True)


def run_split_already():
    return stop_and_go_on(SPLIT_ALREADY, presharded=True)


def run_seeded_alike():
    set_determinism(0)
    return stop_and_go_on({name: PRESHARDED[name] for name in ("opaque", "set_epoch")}, presharded=True)


def scaled(image):
    return image * SCALE


class Shift(T.MapTransform):
    """A transform of the user's own, which holds an array and a long list, and calls a function that reads a global."""

    def __init__(self):
        super().__init__("image")
        self.offsets, self.table = np.arange(4.0), list(range(5000))

    def __call__(self, record):
        return {**record, "image": scaled(record["image"]) + self.offsets[1] + self.table[2]}


def cached_job():
    records = [{"image": torch.full((1, 4, 4), float(number))} for number in range(3)]
    return records, T.Compose([Shift(), T.Lambdad("image", scaled), T.Flipd("image", 0)])


def write(folder):
    saved = {"dealt": stop_and_go_on(DEALT), "presharded": run_ranks(2, run_presharded)}
    torch.save(saved, folder / "sources-3.pt")
    torch.save(run_ranks(2, run_split_already), folder / "sources-3-split.pt")
    with tempfile.TemporaryDirectory() as directory:
        with SharedCache(directory=directory) as cache:
            list(SharedCacheDataset(*cached_job(), cache))
        shutil.make_archive(str(folder / "cache-2-own"), "gztar", directory)


if __name__ == "__main__":
    from support import released_data  # A key holds the name of the module, which must be the one that the tests see.

    released_data.write(Path(sys.argv[1]))
