"""The cut at the first transform for an accelerator, tested by where each transform really ran."""

import threading
from os import getpid as here

import pytest
import torch
from monai import data as D
from monai import transforms as T

from epochwise import PipelineHandler, SharedCacheDataset, Stream, ThreadLoader
from support.ranks import rank, run_ranks
from support.toys import Log, Sample, batches_of, jitter, logged, records, trainer_for, weights
from support.volumes import loading, write_volumes


class PretendToDevice(T.ToDevice):
    """Targets CUDA as far as anyone can see, but keeps the values where a test can read them."""

    def __init__(self):
        super().__init__("cuda")

    def __call__(self, record):
        return record


def pipeline(folder, move):
    noise = {"keys": "image", "prob": 1.0}
    tail = T.Compose([move, Log(folder / "tail"), T.RandGaussianNoised(**noise), T.Lambdad("image", jitter)])
    crops = T.RandSpatialCropSamplesd("image", [3], 2)
    return T.Compose(
        [Sample(), Log(folder / "head"), T.RandGaussianNoised(**noise), T.Lambdad("image", jitter), crops, tail]
    )


DATASETS = {
    "Dataset": lambda steps: D.Dataset(records(5), steps),
    "Stream": lambda steps: Stream(lambda: records(5), steps),
    "shards": lambda steps: Stream.from_shards([5], records, steps),
    "SharedCacheDataset": lambda steps: SharedCacheDataset(records(5), steps),
    "eager CacheDataset": lambda steps: D.CacheDataset(records(5), steps, progress=False),
    "Subset": lambda steps: torch.utils.data.Subset(D.Dataset(records(9), steps), range(5)),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_workers_run_the_head_and_this_process_the_tail_with_the_same_seeds(tmp_path, kind):
    def images(folder, workers):
        folder.mkdir()
        loader = D.DataLoader(DATASETS[kind](pipeline(folder, PretendToDevice())), batch_size=2, num_workers=workers)
        return [batch["image"].tolist() for batch in batches_of(loader, PipelineHandler(seed=1))]

    assert images(tmp_path / "cut", 2) == images(tmp_path / "whole", 0)
    assert logged(tmp_path / "cut/tail", 1) == [here()] * 10
    in_this_process = [pid == here() for pid in logged(tmp_path / "cut/head", 1)]
    assert in_this_process == [kind == "eager CacheDataset"] * 5


@pytest.mark.parametrize(
    "move",
    [
        T.ToDeviced("image", "meta"),
        T.EnsureTyped("image", device="meta"),
        T.ToTensord("image", device=torch.device("meta")),
        T.OneOf([T.Lambdad("image", T.ToDevice("meta"))]),
    ],
)
@pytest.mark.parametrize("loader", [D.DataLoader, ThreadLoader])
def test_each_way_to_name_a_device(tmp_path, move, loader):
    dataset = D.Dataset(records(4), [Sample(), Log(tmp_path / "head"), move, Log(tmp_path / "tail")])
    batches = batches_of(loader(dataset, batch_size=2, num_workers=2), PipelineHandler(cache=True), epochs=2)
    assert [batch["image"].device.type for batch in batches] == ["meta"] * 4
    head, tail = (
        [line.split()[1:] for line in (tmp_path / name).read_text().splitlines()] for name in ("head", "tail")
    )
    assert tail == [[str(here()), str(threading.get_ident())]] * 8
    assert [place == tail[0] for place in head] == [False] * 4
    assert logged(tmp_path / "head") == [0, 1, 2, 3], "the shared cache holds the CPU part"


def test_a_transform_for_the_cpu_is_no_reason_to_cut(log):
    batches_of(
        D.DataLoader(D.Dataset(records(2), [Sample(), T.ToDeviced("image", "cpu"), Log(log)]), num_workers=1),
        PipelineHandler(),
    )
    assert [pid == here() for pid in logged(log, 1)] == [False, False]


class Where(T.Transform):
    def __call__(self, image):
        return torch.cat([image, torch.full((1, 1), float(here()))], 1)


def test_array_dataset():
    def pairs(workers):
        steps = [
            T.Compose([Where(), T.RandFlip(0.5), PretendToDevice(), T.RandFlip(0.5, 0), Where()]) for _ in range(2)
        ]
        images = [torch.tensor([[-1.0, -2.0]])] * 8
        loader = D.DataLoader(D.ArrayDataset(images, steps[0], images, steps[1]), num_workers=workers)
        return [[part.flatten().tolist() for part in pair] for pair in batches_of(loader, PipelineHandler(seed=0))]

    cut, whole = pairs(2), pairs(0)
    assert all(image == label and image.count(here()) == 1 and image[-1] == here() for image, label in cut)
    assert [image.index(-1) for image, _ in cut] == [image.index(-1) for image, _ in whole]


def test_a_device_transform_out_of_reach_is_loaded_without_workers(log):
    class Own(D.Dataset):
        def _transform(self, index):
            return self.transform(self.data[index])

    with pytest.warns(UserWarning, match="Own runs a transform for an accelerator .* without workers"):
        batches_of(D.DataLoader(Own(records(2), [PretendToDevice(), Log(log)]), num_workers=2), PipelineHandler())
    assert logged(log, 1) == [here()] * 2


def spoil(record):
    record["image"].add_(1)
    return record


def train_with_a_device_cache(folder, device_bytes, workers, move):
    steps = [Sample(), Log(folder / "cpu"), move, Log(folder / f"device{rank()}"), spoil]
    loader = D.DataLoader(D.Dataset(records(8), steps), batch_size=2, num_workers=workers)
    trainer = trainer_for(loader, PipelineHandler(cache=True, device_bytes=device_bytes))
    trainer.run()
    return weights(trainer.network).tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bounded_copy_on_the_device_works_with_the_shared_cache_and_ddp(tmp_path, workers):
    (tmp_path / "none").mkdir()
    three_records = 3 * 7 * 8
    found = run_ranks(2, train_with_a_device_cache, tmp_path, three_records, workers, PretendToDevice())
    assert found == run_ranks(2, train_with_a_device_cache, tmp_path / "none", 0, workers, PretendToDevice())
    assert logged(tmp_path / "cpu") == list(range(8))
    assert [logged(tmp_path / f"device{each}") for each in range(2)] == [[0, 2, 4, 6, 6, 6], [1, 3, 5, 7, 7, 7]]


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize("runtime_cache", [False, "threads"])
def test_monais_gpu_recipe_keeps_its_thread_and_its_cache_on_the_device(tmp_path, runtime_cache):
    moves, reads = tmp_path / "moves", tmp_path / "reads"
    steps = [Sample(), PretendToDevice(), Log(moves), T.RandFlipd("image"), Log(reads)]
    dataset = D.CacheDataset(records(4), steps, runtime_cache=runtime_cache, progress=False)
    batches_of(D.ThreadDataLoader(dataset, num_workers=0), PipelineHandler(), epochs=3)
    assert logged(moves) == [0, 1, 2, 3]
    assert [thread == threading.get_ident() for thread in logged(reads, 2)] == [False] * 12


@pytest.mark.filterwarnings("error:epochwise")
def test_track_meta_may_be_turned_off_once_a_cache_is_filled(tmp_path):
    dataset = D.CacheDataset(write_volumes(tmp_path, 1), [*loading(), T.RandFlipd("image")], progress=False)
    D.set_track_meta(False)
    assert batches_of(D.DataLoader(dataset), PipelineHandler())[0]["image"].shape == (1, 1, 37, 30, 18)


def borrow_a_filler():
    loader = D.DataLoader(D.Dataset(records(1), [Sample(), T.ToDeviced("image", "meta")]))
    (batch,) = batches_of(loader, PipelineHandler(network=torch.nn.Identity()))
    return batch["image"].device.type, batch["label"].device.type


def test_a_borrowed_filler_is_on_the_device_of_the_other_batches():
    assert run_ranks(2, borrow_a_filler) == [("meta", "cpu")] * 2
