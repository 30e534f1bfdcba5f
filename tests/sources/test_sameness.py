"""Data that is split or shuffled differently on each rank is an error, and data that only looks so is not."""

import os
import random

import numpy as np
import pandas
import pytest
import torch
import torch.distributed as dist
from monai import data as D
from torch.utils import data as U

from epochwise import PipelineHandler, Stream
from support.ranks import rank, run_ranks
from support.toys import Log, batches_of, echo, flat, logged, outcome, plain, watch, write_tars

N = 16


def image(number):
    return torch.rand(1, 16, 16, generator=torch.Generator().manual_seed(int(number)))


def noise():
    return float(np.random.default_rng().random())


def mine():
    return list(range(N))[rank() :: 2]


class Files(U.Dataset):
    def __init__(self, numbers, make=lambda number: (image(number), number % 2), folder="/scans"):
        self.files, self.make = [f"{folder}/{number}.nii" for number in numbers], make

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.make(int(os.path.basename(self.files[index])[:-4]))


class Table(U.Dataset):
    def __init__(self, numbers):
        self.table = pandas.DataFrame({"case": numbers})

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return image(self.table["case"][index])


class Strided(U.Dataset):
    def __len__(self):
        return N // 2

    def __getitem__(self, index):
        return image(2 * index + dist.get_rank())


class Remembering(U.Dataset):
    def __init__(self):
        self.data = [{"id": number} for number in range(N)]

    def __len__(self):
        return N

    def __getitem__(self, index):
        self.data[index].setdefault("image", image(index))
        return self.data[index]


class Items(U.IterableDataset):
    def __init__(self, numbers, make):
        self.numbers, self.make = numbers, make

    def __iter__(self):
        worker = U.get_worker_info()
        numbers = list(self.numbers())
        return map(self.make, numbers[worker.id :: worker.num_workers] if worker else numbers)


class Moving:
    """Moves each batch to a device, as Ray's wrapper does."""

    def __init__(self, loader, move):
        self.loader, self.move = loader, move

    def __iter__(self):
        return map(self.move, self.loader)


def loader(dataset, **options):
    return U.DataLoader(dataset, batch_size=2, **options)


def everything():
    return range(N)


def unseeded():
    return random.SystemRandom().sample(range(N), N)


def split_loader(dataset):
    return loader(dataset, sampler=U.DistributedSampler(dataset))


def cases():
    def augmented(number):
        return image(number) + noise(), number % 3

    return {
        "error": {
            "a list of files": loader(Files(mine())),
            "in halves": loader(Files(range(8 * rank(), 8 * rank() + 8)), num_workers=1),
            "augmented": loader(Files(mine(), lambda number: image(number) + noise())),
            "listed in another order": loader(Files(range(N)[:: 1 - 2 * rank()])),
            "a table": loader(Table(mine())),
            "by the rank in its code": loader(Strided()),
            "in a Subset": loader(U.Subset(Files(mine()), range(6))),
            "concatenated": loader(U.ConcatDataset([Files(range(4)), Files(mine())])),
            "stacked": loader(U.StackDataset(a=list(range(8)), b=Files(mine()))),
            "zipped": loader(D.ZipDataset([list(range(8)), Files(mine())])),
            "under MONAI's Dataset": loader(D.Dataset(Files(mine()), lambda each: each)),
            "under a Stream": loader(Stream(Files(mine()))),
            "a wrapper": Moving(split_loader(Files(range(N))), list),
            "a wrapper with names": Moving(split_loader(Files(range(N), str)), list),
            "a queue": loader(Files(range(N), lambda number, left=iter(range(99)): next(left))),  # noqa: B008
            "opaque numbers": loader(Items(mine, int), num_workers=2),
            "opaque images": loader(Items(mine, image)),
            "opaque and shuffled": loader(Items(unseeded, lambda number: {"id": number, "x": noise()})),
            "opaque names": loader(Items(mine, lambda number: (f"case{number}", noise()))),
        },
        "quiet": {
            "the same files": loader(Files(range(N), lambda number: image(number) + torch.rand(1))),
            "in other folders": loader(Files(range(N), folder=f"/machine{rank()}"), num_workers=1),
            "it writes into its records": loader(Remembering(), shuffle=True),
            "sparse": loader(D.Dataset([{"x": torch.eye(3).to_sparse() * n} for n in range(N)]), collate_fn=len),
            "other last digits": loader(Files(range(N), lambda number: image(number) * (1 + 1e-7 * rank()))),
            "opaque with seeded noise": loader(Items(everything, lambda number: random.random()), num_workers=2),
        },
        "key": {  # Noise without a seed is an error, unless `key` leaves it out.
            "opaque": loader(Items(everything, lambda number: (noise(), number)), num_workers=2),
            "a wrapper": Moving(loader(Files(range(N), augmented), shuffle=True), list),
            "files": loader(Files(range(N), augmented)),
        },
    }


def judge(data, uneven, key=None):
    result, said = outcome(batches_of, data, PipelineHandler(uneven=uneven, network=torch.nn.Identity(), key=key))
    assert [text for text in said if "loads as it yields" not in text] == []
    assert not isinstance(result, str) or ("presharded=True" in result and "key=" in result), result
    return "error" if isinstance(result, str) else "quiet"


def judge_each(uneven):
    found = {}
    for expected, group in cases().items():
        for name, data in group.items():
            verdict = judge(data, uneven)
            if (expected, verdict) == ("key", "error"):
                verdict = "key" if judge(data, uneven, lambda item: item[1]) == "quiet" else verdict
            found[expected, name] = verdict, expected
    return found


@pytest.mark.parametrize("uneven", ["exact", "free"])
def test_split_data_is_an_error_whatever_holds_it_and_a_right_job_is_quiet(uneven):
    for found in run_ranks(2, judge_each, uneven, seconds=150):
        assert {name: got for name, (got, expected) in found.items() if got != expected} == {}


def load_two_epochs(log):
    batches_of(loader(Files(range(N), Log(log))), PipelineHandler(uneven="free"), epochs=2)
    return hash("a set's order")


def test_four_records_are_compared_once_in_a_job_and_test_ranks_hash_differently(log):
    first, second = run_ranks(2, load_two_epochs, log)
    assert logged(log) == sorted([*range(N)] * 2 + [0, 5, 10, 15] * 4)
    assert first != second


def ids_of(data, **options):
    engine = echo(PipelineHandler(network=torch.nn.Identity(), **options))
    seen = watch(engine)
    engine.run(data, max_epochs=2)
    return [flat(epoch) for epoch in seen]


def from_other_libraries(tars):
    import datasets
    import torchio
    import webdataset
    from datasets.distributed import split_dataset_by_node
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    def web(splitter=None):
        dataset = webdataset.WebDataset(tars, shardshuffle=False, nodesplitter=splitter, empty_check=False)
        return loader(dataset.shuffle(8).map(lambda sample: {"id": int(sample["cls"]), "key": sample["__key__"]}))

    def queue(own):
        subjects = torchio.SubjectsDataset(
            [torchio.Subject(id=n, scan=torchio.ScalarImage(tensor=torch.ones(1, 4, 4, 4))) for n in range(N)]
        )
        sampler = U.DistributedSampler(subjects) if own else None
        patches = torchio.Queue(subjects, 4, 1, torchio.UniformSampler(2), sampler, shuffle_subjects=not own)
        return torchio.SubjectsLoader(patches, batch_size=2)

    def node_loader(sampler):
        return nodes.Loader(nodes.Mapper(nodes.Batcher(nodes.SamplerWrapper(sampler), 2), torch.tensor))

    table = datasets.Dataset.from_dict({"id": list(range(N))})
    stream = table.to_iterable_dataset(4)
    split = {
        "table": lambda: loader(split_dataset_by_node(table, rank(), 2)),
        "stream": lambda: loader(split_dataset_by_node(stream, rank(), 2)),
        "webdataset": lambda: web(webdataset.split_by_node),
        "queue": lambda: queue(True),
        "nodes": lambda: node_loader(U.DistributedSampler(range(N))),
        "stateful": lambda: StatefulDataLoader(range(N), 2, sampler=U.DistributedSampler(range(N))),
    }
    whole = {
        "whole table": loader(table.with_format("torch"), shuffle=True),
        "whole stream": loader(stream),
        "whole nodes": node_loader(U.RandomSampler(range(N))),
        "whole stateful": StatefulDataLoader(range(N), 2),
    }
    wrong = {name: make() for name, make in split.items()} | {"shuffled": web(), "whole queue": queue(False)}
    return (
        {name: outcome(ids_of, data)[0] for name, data in wrong.items()},
        {name: ids_of(make(), presharded=True) for name, make in split.items()}
        | {name: outcome(ids_of, data)[0] for name, data in whole.items()},
    )


def test_the_right_and_the_wrong_call_for_other_libraries(tmp_path):
    (wrong, first), (_, second) = run_ranks(
        2, from_other_libraries, write_tars(tmp_path, [range(n, N, 4) for n in range(4)]), seconds=150
    )
    assert {name: found for name, found in wrong.items() if "presharded=True" not in found} == {}
    for name in first:
        assert [sorted(one + other) for one, other in zip(first[name], second[name])] == [list(range(N))] * 2, name


def differ_in_sizes():
    stream = Stream.from_shards(range(3), range, sizes=[0, 1, 2] if rank() == 0 else None)
    return outcome(ids_of, loader(stream))[0], outcome(ids_of, loader(range(9), drop_last=rank() == 0))[0]


def test_all_that_decides_the_order_is_compared():
    for sizes, drop_last in run_ranks(2, differ_in_sizes):
        assert "the list of sizes is given" in sizes
        assert "the drop_last is True" in drop_last


def read_without_dealing():
    stream = loader(Stream(range(4)))
    said = outcome(lambda: [flat(map(plain, stream)) for _ in range(2)])[1]
    dist.destroy_process_group()
    return said, outcome(ids_of, stream)[1]


def test_a_job_that_is_not_dealt_gets_one_warning():
    for bare, no_group in run_ranks(2, read_without_dealing):
        assert ["without a handler or prepare" in text for text in bare] == [True]
        assert ["WORLD_SIZE is 2, but there is no process group" in text for text in no_group] == [True]
