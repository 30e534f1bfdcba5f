"""Datasets that pair pipelines, want to know the epoch, or fetch whole batches."""

import random

import nibabel
import numpy as np
import pytest
import torch
from monai import data as D
from monai import transforms as T
from torch.utils import data as U

from epochwise import EpochwiseError, PipelineHandler, Stream, ThreadLoader, prepare
from support.toys import Numbers, batches_of, flat, plain

VOLUME = torch.arange(4096.0).reshape(1, 16, 16, 16)


def twins():
    """The image's pipeline is longer, and holds a transform with inner ones that the label's lacks."""
    return [T.Compose([T.RandSpatialCrop([4] * 3), T.RandFlip(0.5), *more]) for more in ([T.RandAffine(0.0)], [])]


def image_dataset(folder):
    nibabel.save(nibabel.Nifti1Image(VOLUME[0].numpy(), np.eye(4)), folder / "scan.nii")
    image, label = (T.Compose([T.EnsureChannelFirst(), *each.transforms]) for each in twins())
    return D.ImageDataset([folder / "scan.nii"] * 8, [folder / "scan.nii"] * 8, transform=image, seg_transform=label)


def parts(kind=D.Dataset):
    return [kind([VOLUME] * 8, each) for each in twins()]


PAIRS = {
    "ZipDataset": lambda _: D.ZipDataset(parts()),
    "of CacheDatasets": lambda _: D.ZipDataset(parts(D.CacheDataset)),
    "of ArrayDatasets": lambda _: D.ZipDataset(parts(D.ArrayDataset)),
    "in a Subset of a ConcatDataset": lambda _: U.Subset(U.ConcatDataset([D.ZipDataset(parts())] * 2), range(4, 12)),
    "under a Dataset": lambda _: D.Dataset(D.ZipDataset(parts()), T.Identity()),
    "under a Stream": lambda _: Stream(D.ZipDataset(parts())),
    "StackDataset": lambda _: U.StackDataset(*parts()),
    "ArrayDataset": lambda _: D.ArrayDataset([VOLUME] * 8, twins()[0], [VOLUME] * 8, twins()[1]),
    "ImageDataset": image_dataset,
}


@pytest.mark.filterwarnings("ignore:epochwise. (The shared cache cannot|Nothing is cached)")
@pytest.mark.parametrize("name", PAIRS)
def test_image_and_label_get_the_same_crop(tmp_path, name):
    for kind, workers, cache in ((D.DataLoader, 0, False), (D.DataLoader, 2, True), (ThreadLoader, 2, False)):
        loader = kind(PAIRS[name](tmp_path), batch_size=None, num_workers=workers, collate_fn=list)
        pairs = [
            [each.tolist() for each in pair] for pair in batches_of(loader, PipelineHandler(cache=cache), epochs=2)
        ]
        assert [image == label for image, label in pairs] == [True] * 16
        assert len({str(image) for image, _ in pairs}) > 12


class Pairs(U.Dataset):
    def __init__(self, image, label):
        self.image, self.label = image, label

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.image(VOLUME), self.label(VOLUME)


class PairsInTurn(U.IterableDataset):
    __init__ = Pairs.__init__

    def __iter__(self):
        return (Pairs.__getitem__(self, index) for index in range(8))


class Shift:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, volume):
        return volume + self.generator.random()


def seeded(*seeds):
    return [each.set_random_state(seed) for each, seed in zip(twins(), seeds)]


def epochs_of_pairs(loader):
    return [[each.tolist() for each in pair] for _ in range(2) for pair in loader]


BY_HAND = {
    "pipelines": lambda: Pairs(*seeded(1, 1)),
    "generators": lambda: Pairs(Shift(np.random.RandomState(1)), Shift(np.random.RandomState(1))),
    "in a function": lambda: D.Dataset(range(8), Pairs(*seeded(1, 1)).__getitem__),
    "in an iterable": lambda: PairsInTurn(*seeded(1, 1)),
}


@pytest.mark.filterwarnings("ignore:epochwise")
@pytest.mark.parametrize("name", BY_HAND)
def test_what_the_script_has_seeded_alike_draws_alike_as_under_a_stock_loader(name):
    assert all(image == label for image, label in epochs_of_pairs(U.DataLoader(BY_HAND[name]())))
    found = [
        epochs_of_pairs(prepare(kind(BY_HAND[name](), num_workers=workers, collate_fn=U.default_collate), seed=0))
        for kind, workers in ((U.DataLoader, 0), (U.DataLoader, 1), (ThreadLoader, 2))
    ]
    assert [image == label for image, label in found[0]] == [True] * 16
    assert len({str(image) for image, _ in found[0]}) > 12
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "use_thread_workers": True}])
def test_but_not_if_monais_loader_would_seed_it_apart(options):
    loader = D.ThreadDataLoader(Pairs(*seeded(1, 1)), **options)
    assert not any(image == label for image, label in epochs_of_pairs(prepare(loader, seed=0)))


class Either(Pairs):
    def __getitem__(self, index):
        return [(self.image, self.label)[index % 2](VOLUME)]


def test_equal_seeds_change_nothing_for_pipelines_that_serve_different_records():
    alike, apart = (epochs_of_pairs(prepare(U.DataLoader(Either(*seeded(1, seed))), seed=0)) for seed in (1, 2))
    assert alike == apart


@pytest.mark.parametrize(("name", "value"), [("data", [-1, -2]), ("transform", lambda number: -number)])
def test_a_worker_init_fn_may_replace_the_data_or_the_transform(name, value):
    def start(_):
        setattr(U.get_worker_info().dataset, name, value)

    loader = U.DataLoader(D.Dataset([1, 2], int), 2, num_workers=1, worker_init_fn=start)
    assert [*map(plain, prepare(loader))] == [*map(plain, loader)] == [[-1, -2]]


@pytest.mark.parametrize("source", [D.IterableDataset(range(12)), Numbers(12)])
def test_a_bare_stream_over_a_source_that_splits_itself(source):
    assert sorted(flat(map(plain, U.DataLoader(Stream(source), num_workers=2)))) == list(range(12))


def test_getitems_is_seeded_and_named_per_record_and_may_still_pad():
    import datasets

    def values(transform, batch_size):
        table = datasets.Dataset.from_dict({"id": [1, 2, 4, 0, 3, 5]}).with_transform(transform)
        return flat(map(plain, batches_of(U.DataLoader(table, batch_size=batch_size), PipelineHandler(seed=0))))

    def drawing(rows):
        return {"id": [random.random() for _ in rows["id"]]}

    def padding(rows):
        return {"id": [torch.rand(max(rows["id"])) for _ in rows["id"]]}

    assert values(drawing, 6) == values(drawing, 2) == values(drawing, 1)
    assert [len(each) for each in values(padding, 3)] == [4] * 3 + [5] * 3
    with pytest.raises(EpochwiseError, match=r"record 3 failed. ZeroDivisionError"):
        values(lambda rows: {"id": [1 / each for each in rows["id"]]}, 6)


def test_a_batch_that_cannot_be_collated_names_its_records():
    dataset = D.Dataset([{"path": f"scan{size}.nii", "size": size} for size in (4, 3)], lambda x: torch.ones(x["size"]))
    with pytest.raises(EpochwiseError, match=r"scan4.nii.*scan3.nii.*collate_fn") as raised:
        batches_of(U.DataLoader(dataset, batch_size=2, num_workers=1), PipelineHandler())
    assert "tensor([" not in str(raised.value)


class OwnIterator(U.DataLoader):
    def _get_iterator(self):
        return (batch + 100 for batch in super()._get_iterator())


def test_a_loader_subclass_keeps_its_own_iterator():
    assert flat(map(plain, batches_of(OwnIterator(range(3)), PipelineHandler()))) == [100, 101, 102]
