"""`cached` gives a dataset of the user's own the shared cache, and changes nothing else."""

import warnings

import pytest
import torch
from ignite.engine import Events
from monai import data as D
from monai import transforms as T

from epochwise import PipelineHandler, ThreadLoader, cached
from support.ranks import run_ranks
from support.toys import Log, Sample, echo, logged, records, reports
from support.volumes import assert_same, loading, write_volumes

N = 6


class Own(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.cases = records(N)
        self.transform = transform

    def __len__(self):
        return N

    def __getitem__(self, index):
        return self.transform(self.cases[index])


class OwnIterable(torch.utils.data.IterableDataset):
    def __init__(self, transform):
        self.transform = transform

    def __iter__(self):
        return map(self.transform, records(N))


def pipeline(log):
    return T.Compose([Log(log), Sample(), T.RandGaussianNoised("image", prob=1), T.RandFlipd("image", 0.5)])


def two_epochs(loader, **options):
    """The images, and the hits and misses of each epoch."""
    torch.manual_seed(0)
    engine, images = echo(PipelineHandler(**options)), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: images.extend(engine.state.batch["image"].tolist()))
    found = reports(engine)
    engine.run(loader, max_epochs=2)
    return images, [(report["cache_hits"], report["cache_misses"]) for report in found]


LOADERS = {
    "no workers": lambda transform: D.DataLoader(Own(transform), batch_size=2),
    "forked": lambda transform: D.DataLoader(Own(transform), batch_size=2, num_workers=2),
    "threads": lambda transform: ThreadLoader(Own(transform), batch_size=2, num_workers=2),
    "iterable": lambda transform: D.DataLoader(OwnIterable(transform), batch_size=2),
    "MONAI's": lambda transform: D.DataLoader(D.Dataset(records(N), transform), batch_size=2),
    "spawned": lambda transform: D.DataLoader(
        Own(transform), batch_size=2, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    ),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=[pytest.mark.slow] * (each == "spawned")) for each in LOADERS]
)
def test_it_draws_as_the_bare_pipeline_and_counts_in_the_report(kind, log, tmp_path):
    bare = LOADERS["no workers" if kind == "spawned" else kind](pipeline(tmp_path / "other.log"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cache")
        images, counts = two_epochs(LOADERS[kind](cached(pipeline(log))), cache=True)
    assert images == two_epochs(bare)[0]
    assert images[:N] != images[N:]
    assert counts == [(0, N), (N, 0)]
    assert logged(log) == list(range(N))


def ramp(_):
    return torch.arange(400.0).view(1, 20, 20)


CROPS = {"a pipeline": lambda: T.Compose([T.Lambda(ramp), T.RandSpatialCrop(4)]), "one": lambda: T.RandSpatialCrop(4)}


@pytest.mark.parametrize("kind", CROPS)
def test_an_array_dataset_crops_image_and_label_alike_if_only_one_is_cached(kind):
    volumes = [ramp(None)] * N
    pairs = list(D.ArrayDataset(volumes, cached(CROPS[kind]()), volumes, CROPS[kind]()))
    assert all(torch.equal(image, label) for image, label in pairs)
    assert len({image.min().item() for image, _ in pairs}) > 1


@pytest.mark.parametrize("kind", [D.Dataset, D.CacheDataset])
def test_monais_datasets_draw_the_same_with_it_without_a_handler(kind):
    def corners(wrap):
        dataset = kind(list(range(N)), wrap(CROPS["a pipeline"]().set_random_state(1)))
        return [each.min().item() for each in dataset]

    assert corners(cached) == corners(lambda transform: transform)


def twice(_):
    return dict.fromkeys(("image", "label"), D.MetaTensor(torch.ones(1, 32, 32, 32)))


def add_one(record):
    record["image"] += 1
    return record


def test_a_volume_under_two_keys_stays_one_volume():
    transform = cached([T.Lambda(twice), T.RandSpatialCropd(("image", "label"), 8), add_one])
    assert [transform(0)["label"].max().item() for _ in range(2)] == [2, 2]


def counts_on_a_rank(log):
    return two_epochs(D.DataLoader(Own(cached(pipeline(log))), shuffle=True, num_workers=1), uneven="free")[1]


def test_ranks_share_it(log):
    # The ranks have loaded 4 records before the first epoch, to compare them.
    assert run_ranks(2, counts_on_a_rank, log) == [[(4, N - 4), (N, 0)]] * 2
    assert logged(log) == list(range(N))


@pytest.mark.parametrize("make", [Own, lambda transform: D.Dataset(records(N), transform)])
def test_monais_loader_alone_seeds_it_in_each_worker(make, log, cache):
    loader = D.DataLoader(make(cached(pipeline(log), cache)), sampler=[0, 0], num_workers=2)
    images = [str(batch["image"].tolist()) for _ in range(2) for batch in loader]
    assert len(set(images)) == 4
    assert logged(log) == [0]


def test_a_list_of_transforms_is_cached_and_can_be_inverted(tmp_path, cache):
    record, stock = write_volumes(tmp_path, 1)[0], T.Compose(loading())
    transform = cached(loading(), cache)
    for _ in range(2):
        assert_same(transform.inverse(transform(record)), stock.inverse(stock(record)))
    assert cache.stats()["hits"] == 1


def test_the_warning_for_a_dataset_that_cannot_be_served_names_it(log):
    with pytest.warns(UserWarning, match=r"cannot serve Own: .*epochwise\.cached\(transform\)"):
        two_epochs(D.DataLoader(Own(pipeline(log))), cache=True)


@pytest.mark.parametrize("arguments", [(None,), ([Sample(), "flip"],), (Sample(), True)])
def test_bad_arguments(arguments):
    with pytest.raises(TypeError, match=r"must be a .* got "):
        cached(*arguments)
