"""Users' loaders as they are. Ranks run on real processes, and each rank reports the batches that it got."""

import random
import warnings

import numpy as np
import pytest
import torch
from ignite.distributed import DistributedProxySampler
from ignite.engine import Engine
from monai import data as D
from monai import transforms as T
from monai.handlers import SmartCacheHandler
from torch.utils import data as U

from epochwise import EpochwiseError, PipelineHandler, Stream, prepare
from support.ranks import rank, run_alone, run_ranks, world
from support.toys import (
    Log,
    Numbers,
    Unsplit,
    batches_of,
    echo,
    flat,
    interleaved,
    logged,
    plain,
    records,
    reports,
    watch,
    write_tars,
)

N = 11


def ids(count=N):
    return D.Dataset(records(count))


def size():
    return 6 // world()


def distributed(kind, **options):
    dataset = ids()
    return D.DataLoader(dataset, batch_size=size(), sampler=kind(dataset, num_replicas=world(), rank=rank(), **options))


class Evens(U.Sampler):
    """Shuffles with a global generator, and has the wrong length."""

    def __iter__(self):
        return iter(random.sample(range(0, N, 2), 6))

    def __len__(self):
        return 2


class WrongLength(Stream):
    def __len__(self):
        return 3


class Doubled(D.Dataset):
    def _transform(self, index):
        return {"id": 2 * self.data[index]["id"]}


def csv_loader(path):
    return D.DataLoader(D.CSVIterableDataset(str(path), chunksize=3, shuffle=True), batch_size=size(), num_workers=2)


def loaders(csv):
    everything, batch = list(range(N)), {"batch_size": size()}
    weights = [0.0] * 3 + [1.0] * (N - 3)
    proxy = DistributedProxySampler(U.RandomSampler(ids()), world(), rank())
    return {  # loader, the records of an epoch, whether their order changes
        "sequential": (U.DataLoader(ids(), **batch), everything, False),
        "random": (U.DataLoader(ids(), shuffle=True, num_workers=2, **batch), everything, True),
        "own generator": (
            U.DataLoader(ids(), shuffle=True, generator=torch.Generator().manual_seed(rank()), **batch),
            everything,
            True,
        ),
        "weighted": (
            U.DataLoader(ids(), sampler=U.WeightedRandomSampler(weights, N - 3, False), **batch),
            everything[3:],
            True,
        ),
        "subset sampler": (
            U.DataLoader(ids(), sampler=U.SubsetRandomSampler(range(2, 9)), **batch),
            everything[2:9],
            True,
        ),
        "own sampler": (U.DataLoader(ids(), sampler=Evens(), **batch), everything[::2], True),
        "batch sampler": (
            U.DataLoader(ids(), batch_sampler=U.BatchSampler(U.RandomSampler(ids()), size(), False)),
            everything,
            True,
        ),
        "torch's distributed": (distributed(U.DistributedSampler), everything, True),
        "MONAI's distributed": (
            distributed(D.DistributedSampler, shuffle=False, even_divisible=False),
            everything,
            False,
        ),
        "Ignite's proxy": (U.DataLoader(ids(), sampler=proxy, **batch), everything, True),
        "concat": (
            U.DataLoader(U.ConcatDataset([ids(4), U.Subset(ids(), range(4, N))]), shuffle=True, **batch),
            everything,
            True,
        ),
        "overridden": (U.DataLoader(Doubled(records(5)), **batch), [0, 2, 4, 6, 8], False),
        "wrong length": (U.DataLoader(WrongLength(lambda: range(N)), num_workers=2, **batch), everything, False),
        "stream of a list": (U.DataLoader(Stream(records(N), shuffle=5), **batch), everything, True),
        "MONAI's iterable": (D.DataLoader(D.IterableDataset(ids()), num_workers=2, **batch), everything, False),
        "shuffle buffer": (
            D.DataLoader(
                D.ShuffleBuffer(D.IterableDataset(records(N)), buffer_size=6),
                num_workers=3,
                persistent_workers=True,
                **batch,
            ),
            everything,
            True,
        ),
        "shuffle buffer, twice": (
            D.DataLoader(D.ShuffleBuffer(records(N), epochs=2), **batch),
            sorted(everything * 2),
            True,
        ),
        "csv": (csv_loader(csv), everything, True),
        "opaque": (U.DataLoader(Numbers(N), **batch), everything, False),
    }


def epochs_of(loader, epochs=3, **options):
    engine = echo(PipelineHandler(uneven="free", seed=1, **options))
    seen = watch(engine)
    engine.run(loader, max_epochs=epochs)
    return seen


def read_all(csv):
    return {name: epochs_of(loader) for name, (loader, _, _) in loaders(csv).items()}


@pytest.fixture
def csv(tmp_path):
    (tmp_path / "ids.csv").write_text("id\n" + "".join(f"{row}\n" for row in range(N)))
    return tmp_path / "ids.csv"


def test_each_kind_of_loader_gives_each_record_once_and_the_steps_of_one_process(csv):
    alone, by_rank = read_all(csv), run_ranks(3, read_all, csv)
    for name, (_, expected, shuffles) in loaders(csv).items():
        assert [sorted(flat(epoch)) for epoch in alone[name]] == [expected] * 3, name
        assert len({str(epoch) for epoch in alone[name]}) == (3 if shuffles else 1), name
        assert [interleaved([each[name][epoch] for each in by_rank]) for epoch in range(3)] == alone[name], name
    assert alone["torch's distributed"] == alone["random"]


def read_whole_batches():
    groups = [[0], [1, 2, 3], [4, 5], [6], [7, 8]]
    weighted = distributed(D.DistributedWeightedRandomSampler, weights=[0] * 9 + [1, 1])
    sources = [U.DataLoader(ids(), batch_sampler=groups, num_workers=1), [torch.tensor(each) for each in groups]]
    counts = []
    for source in sources:
        engine = echo(PipelineHandler(uneven="free"))
        found = reports(engine)
        engine.run(source)
        counts.append(found[0]["records"])
    return [epochs_of(each, 1)[0] for each in (*sources, U.DataLoader(ids(5), batch_size=None), weighted)], counts


def test_ready_made_batches_are_dealt_whole():
    (first, counts), (second, _) = run_ranks(2, read_whole_batches)
    assert first[:3] == [[[0], [4, 5], [7, 8]]] * 2 + [[0, 2, 4]]
    assert second[:3] == [[[1, 2, 3], [6]]] * 2 + [[1, 3]]
    assert counts == [9, 9]
    draws = flat(first[3] + second[3])
    assert len(draws) == N
    assert set(draws) == {9, 10}


class Reseeding(U.Sampler):
    def __init__(self):
        self.generator, self.passes = torch.Generator(), 0

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(9, generator=self.generator.manual_seed(self.passes)).tolist())


class Window(U.Sampler):
    def __init__(self):
        self.sampler, self.start = U.SequentialSampler(range(9)), 0

    def __iter__(self):
        yield from list(self.sampler)[self.start : self.start + 3]
        self.start += 3


class WithoutTwo(list):
    def __iter__(self):
        return (each for each in super().__iter__() if each != 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: U.DataLoader(range(9), sampler=Reseeding()),
        lambda: U.DataLoader(range(9), sampler=Window()),
        lambda: U.DataLoader(D.IterableDataset(WithoutTwo(range(5)))),
    ],
)
def test_the_users_own_iteration_gives_the_epochs_of_a_stock_loader(build):
    ours, stock = ([[batch.item() for batch in loader] for _ in range(3)] for loader in (prepare(build()), build()))
    assert ours == stock


class Oversampling(U.DistributedSampler):
    def __init__(self, dataset):
        super().__init__(dataset, world(), rank())
        self.total_size = 2 * len(dataset)
        self.num_samples = self.total_size // self.num_replicas

    def __iter__(self):
        return (number % len(self.dataset) for number in range(self.rank, self.total_size, self.num_replicas))


def oversample():
    loader = U.DataLoader(range(5), sampler=Oversampling(range(5)))
    return [[batch.item() for batch in each] for each in (prepare(loader, uneven="pad"), loader)]


def test_a_distributed_sampler_with_a_size_of_its_own_keeps_it():
    assert run_ranks(2, oversample) == [[[0, 2, 4, 1, 3]] * 2, [[1, 3, 0, 2, 4]] * 2]


def test_a_pass_that_was_begun_by_index_ends_so():
    before, after = (prepare(U.DataLoader(Stream(kind(range(5))))) for kind in (list, WithoutTwo))
    for batch in before:
        if batch == 1:
            after.load_state_dict(before.state_dict())
    assert [[batch.item() for batch in after] for _ in range(2)] == [[2, 3, 4], [0, 1, 3, 4]]


class Ring:
    def __init__(self, size):
        self.buffers = torch.zeros(size, 1)

    def __iter__(self):
        return (self.buffers[number % len(self.buffers)].fill_(number) for number in range(14))


def read_a_ring(size):
    seen = []
    engine = Engine(lambda _, batch: seen.append(batch.item()))
    PipelineHandler(uneven="pad").attach(engine)
    engine.run(Ring(size))
    return seen


def test_a_ring_of_buffers_is_refused_unless_it_outlasts_the_reading_ahead():
    assert read_a_ring(2) == list(range(14))
    assert run_ranks(2, read_a_ring, 6) == [list(range(start, 14, 2)) for start in (0, 1)]
    assert all("Yield a copy" in each.traceback for each in run_ranks(2, read_a_ring, 5, may_fail=True))


def count_loads(log, csv):
    datasets = [
        Stream(lambda: iter(records(N)), Log(log)),
        D.IterableDataset(records(N), Log(log)),
        D.ShuffleBuffer(records(N), Log(log)),
        D.CSVIterableDataset(str(csv), transform=Log(log)),
        D.Dataset(records(N), Log(log)),
    ]
    for dataset in datasets:
        epochs_of(D.DataLoader(dataset, batch_size=2, num_workers=2), 1)


def test_records_are_dealt_before_the_transform_runs(log, csv):
    run_ranks(2, count_loads, log, csv)
    assert logged(log) == sorted(list(range(N)) * 5)


def read_with_spawn(csv):
    loader = D.DataLoader(
        D.CSVIterableDataset(
            str(csv), shuffle=True, transform=T.Compose([T.ToTensord("id"), T.RandGaussianNoised("id", 1.0, std=0.01)])
        ),
        batch_size=size(),
        num_workers=1,
        multiprocessing_context="spawn" if world() > 1 else "fork",
        persistent_workers=True,
    )
    return epochs_of(loader)


@pytest.mark.slow
def test_spawned_persistent_workers_give_what_forked_ones_give(csv):
    by_rank, alone = run_ranks(2, read_with_spawn, csv, seconds=110), read_with_spawn(csv)
    assert [interleaved([each[epoch] for each in by_rank]) for epoch in range(3)] == alone
    assert [sorted(map(round, flat(epoch))) for epoch in alone] == [list(range(N))] * 3


def halves(image):
    return [image[:, :2], image[:, 2:]]


def read_patches():
    images = D.Dataset([torch.arange(4.0).reshape(1, 4) + 4 * index for index in range(5)], T.Identity())
    grid = D.GridPatchDataset(images, D.PatchIter([2]), with_coordinates=False)
    datasets = [grid, D.ShuffleBuffer(grid, buffer_size=4), D.ShuffleBuffer(D.PatchDataset(images, halves, 2))]
    return [flat(epochs_of(D.DataLoader(each, batch_size=2, num_workers=2), 1)[0]) for each in datasets]


def test_each_patch_comes_once():
    for first, second in zip(*run_ranks(2, read_patches)):
        assert sorted(first + second) == [[[start, start + 1]] for start in range(0, 20, 2)]


def test_patches_keep_their_coordinates():
    def loader():
        return D.DataLoader(
            D.GridPatchDataset([torch.rand(1, 4, 4, generator=torch.manual_seed(0))], D.PatchIter([2, 2]), T.Flip(0)),
            batch_size=3,
        )

    for found, expected in zip(batches_of(loader(), PipelineHandler()), loader(), strict=True):
        assert [each.tolist() for each in found] == [each.tolist() for each in expected]


def rotate(handlers):
    dataset = D.SmartCacheDataset(records(N), T.Identityd("id"), 0.4, cache_num=5, progress=False)
    engine = echo(SmartCacheHandler(dataset), *([PipelineHandler(uneven="free")] if handlers else []))
    seen = watch(engine)
    engine.run(D.DataLoader(dataset, batch_size=size(), num_workers=1, persistent_workers=handlers), max_epochs=4)
    return seen


def test_smart_cache_keeps_rotating():
    by_rank, stock = run_ranks(2, rotate, True), rotate(False)
    assert [interleaved([each[epoch] for each in by_rank]) for epoch in range(4)] == stock
    assert stock[0] != stock[1]


class Epochal(Numbers):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (100 * self.epoch + number for number in sorted(super().__iter__(), key=lambda _: random.random()))


def read_opaque(make, workers=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = epochs_of(U.DataLoader(make(), batch_size=2, num_workers=workers, persistent_workers=workers > 0), 2)
    return seen, [str(each.message) for each in caught if "epochwise" in str(each.message)]


def epochal():
    return Epochal(N)


def split_by_rank():
    return Unsplit(4 * rank())


def test_an_opaque_dataset_is_dealt_after_it_yields_and_told_its_epoch():
    by_rank = run_ranks(3, read_opaque, epochal)
    for epoch in (1, 2):
        assert sorted(flat(flat(seen[epoch - 1] for seen, _ in by_rank))) == [100 * epoch + each for each in range(N)]
    for _, said in by_rank:
        assert len(said) == 1
        assert "repeated on every rank" in said[0]
        assert "Stream" in said[0]


def test_an_opaque_dataset_that_is_split_wrongly_is_named():
    with pytest.raises(EpochwiseError, match="All 2 workers of Unsplit yield the same records"):
        read_opaque(Unsplit)
    assert read_opaque(epochal)[1] == []
    assert all("presharded=True" in each.message for each in run_ranks(2, read_opaque, split_by_rank, 0, may_fail=True))


def narrow(worker):
    U.get_worker_info().dataset.start = 10 * worker


def test_loader_options_carry_over_and_the_loader_is_left_as_it_was():
    loader = U.DataLoader(Unsplit(), batch_size=4, num_workers=2, worker_init_fn=narrow, collate_fn=tuple)
    before = dict(vars(loader))
    engine = echo(PipelineHandler())
    seen = watch(engine)
    engine.run(loader)
    assert seen == [[(0, 1, 2, 3), (10, 11, 12, 13)]]
    assert vars(loader) == before
    assert engine.state.dataloader is loader


class OwnGenerators:
    def __init__(self):
        self.generators = np.random.default_rng(), random.Random(), torch.Generator()

    def __call__(self, record):
        first, second, third = self.generators
        return first.random() + second.random() + torch.rand(1, generator=third).item() + np.random.rand()


def test_loading_leaves_the_random_state_alone_and_seeds_a_transforms_own_generators():
    def draws():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    runs = []
    for workers in (0, 2):
        loader = U.DataLoader(D.Dataset(range(6), OwnGenerators()), shuffle=True, num_workers=workers)
        before = draws()
        runs.append(flat(map(plain, batches_of(loader, PipelineHandler(seed=0), epochs=2))))
        assert draws() == before
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 12


def test_array_dataset_keeps_image_and_label_together():
    images = [torch.arange(8.0)[None]] * 6
    crops = [T.Compose([T.RandSpatialCrop([2])]) for _ in range(2)]
    runs = [
        batches_of(
            D.DataLoader(D.ArrayDataset(images, crops[0], images, crops[1]), num_workers=workers),
            PipelineHandler(cache=True),
        )
        for workers in (0, 2)
    ]
    assert [(image.tolist(), label.tolist()) for image, label in runs[0]] == [
        (image.tolist(),) * 2 for image, _ in runs[1]
    ]
    assert len({str(image) for image, _ in runs[0]}) > 1


@pytest.mark.parametrize("where", ["record", "batch"])
def test_what_cannot_be_pickled_is_an_error_not_a_hang(where):
    stream = Stream(lambda: [lambda: 1]) if where == "record" else Stream([1], lambda record: lambda: 1)
    with pytest.raises(EpochwiseError, match=f"A {where} must be picklable"):
        batches_of(U.DataLoader(stream, num_workers=1, collate_fn=list), PipelineHandler())


def test_a_stream_without_handlers_splits_between_workers_and_reshuffles():
    loader = U.DataLoader(Stream(range(N), shuffle=N), batch_size=2, num_workers=2)
    first, second = (flat(map(plain, loader)) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(N))
    assert first != second
    sharded = U.DataLoader(Stream.from_shards([0, 3, 5], range), num_workers=2)
    assert sorted(flat(map(plain, sharded))) == sorted([*range(3), *range(5)])


def read_webdataset(paths):
    import webdataset

    dataset = webdataset.WebDataset(paths, shardshuffle=False, nodesplitter=webdataset.split_by_node, empty_check=False)
    loader = U.DataLoader(dataset.map(lambda sample: int(sample["cls"])), batch_size=2, num_workers=2)
    engine = echo(PipelineHandler(presharded=True, network=torch.nn.Identity()))
    seen = watch(engine)
    return seen, engine.run(loader, max_epochs=2).iteration


def test_webdataset(tmp_path):
    paths = write_tars(tmp_path, (range(5), range(5, 6), range(6, N)))
    (first, steps), (second, same_steps) = run_ranks(2, read_webdataset, paths)
    assert [sorted(flat(one + other)) for one, other in zip(first, second)] == [list(range(N))] * 2
    assert steps == same_steps


def read_hugging_face(files):
    import os

    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.path.dirname(files[0]))
    import datasets

    dataset = datasets.load_dataset("json", data_files=files, split="train", streaming=True).shuffle(
        seed=0, buffer_size=4
    )
    return epochs_of(U.DataLoader(dataset, batch_size=2, num_workers=2, persistent_workers=True))


def test_hugging_face_streaming(tmp_path):
    files = [str(tmp_path / f"{part}.jsonl") for part in range(3)]
    for part, file in enumerate(files):
        with open(file, "w") as lines:
            lines.writelines(f'{{"id": {number}}}\n' for number in range(part, N, 3))
    first, second = run_ranks(2, read_hugging_face, files)
    assert [sorted(flat(one + other)) for one, other in zip(first, second)] == [list(range(N))] * 3
    assert first[0] != first[1]


def read_with_few_descriptors():
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    def with_metadata(record):
        return {"image": D.MetaTensor(torch.ones(1, 200, 100), meta={str(key): np.ones(3) for key in range(100)})}

    loader = D.DataLoader(D.Dataset(records(300), T.Lambda(with_metadata)), batch_size=2, num_workers=1)
    return echo(PipelineHandler(cache=True)).run(loader, max_epochs=2).data_report


def test_batches_with_much_metadata_need_few_descriptors():
    assert run_alone(read_with_few_descriptors)["cache_hits"] == 300
