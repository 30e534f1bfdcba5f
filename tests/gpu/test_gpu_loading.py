"""Pinned batches, transforms on the GPU, and caches there."""

import gc
import math
import os
import threading
import time
from collections import UserDict, UserList

import pytest
import torch
from monai import data as D
from monai import transforms as T

from epochwise import PipelineHandler, Stream, ThreadLoader, prepare
from epochwise.feed import report
from support.gpus import own_gpu, run_on_gpus
from support.ranks import rank, wait_for
from support.toys import Log, Sample, batches_of, logged, records


def volume(record):
    """Large enough to travel in a worker's buffers, with smaller tensors that travel through its pipe."""
    number = float(record["id"])
    small = {f"small {index}": torch.full((3000,), number) for index in range(4)}
    return {"id": record["id"], "image": D.MetaTensor(torch.full((1, 48, 48, 48), number)), **small}


def quarter(shard):
    return records(24)[shard::4]


LOADERS = {
    "no workers": lambda **more: D.DataLoader(D.Dataset(records(24), volume), **more),
    "processes": lambda **more: D.DataLoader(D.Dataset(records(24), volume), num_workers=2, **more),
    "persistent": lambda **more: LOADERS["processes"](persistent_workers=True, **more),
    "threads": lambda **more: ThreadLoader(D.Dataset(records(24), volume), num_workers=2, **more),
    "shards": lambda **more: D.DataLoader(Stream.from_shards(range(4), quarter, volume), num_workers=2, **more),
    "lanes": lambda **more: D.DataLoader(Stream.from_shards(range(4), quarter, volume, lanes=4), num_workers=2, **more),
}


def copy_pinned_batches(kind):
    loader, epochs = prepare(LOADERS[kind](batch_size=2, pin_memory=True), uneven="free"), []
    for length in (None, 2, None):
        copies = []
        for batch in loader:
            assert [each.is_pinned() for each in batch.values()] == [True] * 6
            assert batch["image"].affine.shape == (len(batch["id"]), 4, 4)
            copies.append({key: each.to(own_gpu(), non_blocking=True) for key, each in batch.items()})
            if len(copies) == length:
                break
        for copy in copies:
            ids = copy.pop("id").tolist()
            assert all([row.unique().item() for row in each.as_subclass(torch.Tensor)] == ids for each in copy.values())
        epochs.append([int(row[0]) for copy in copies for row in copy["small 0"]])
    return epochs


@pytest.mark.parametrize("kind", LOADERS)
def test_pinned_batches_hold_what_their_ids_say(kind):
    first, second = run_on_gpus(2, copy_pinned_batches, kind)
    assert [sorted(first[epoch] + second[epoch]) for epoch in (0, 2)] == [list(range(24))] * 2


class Noting:
    """A batch that notes where it is pinned."""

    threads = []  # noqa: RUF012

    def __init__(self, items):
        self.ids = torch.tensor([each["id"] for each in items])

    def __len__(self):
        return len(self.ids)

    def pin_memory(self):
        self.threads.append((threading.get_ident(), torch.cuda.current_device()))
        return self


def pin_ahead(kind):
    loader = prepare(LOADERS[kind](batch_size=2, pin_memory=True, collate_fn=Noting), uneven="free")
    for number, _ in enumerate(loader):
        # This thread has taken one batch more than it has run. The batch after that must be pinned without it.
        least = min(number + 3, 6)
        wait_for(lambda least=least: len(Noting.threads) >= least, seconds=20)
    return [(thread == threading.get_ident(), gpu == own_gpu().index) for thread, gpu in Noting.threads]


@pytest.mark.parametrize("kind", ["processes", "threads", "shards"])
def test_batches_are_pinned_once_in_the_background_and_ahead_of_their_step(kind):
    assert run_on_gpus(2, pin_ahead, kind) == [[(False, True)] * 6] * 2


def leave_early(kind):
    for attempt in range(15):
        with prepare(LOADERS[kind](batch_size=4, pin_memory=True)) as loader:
            for number, _ in enumerate(loader):
                time.sleep(attempt % 3 / 1000)
                if number == attempt % 4:
                    break
    gc.collect()
    wait_for(lambda: not any("pin_memory" in each.name for each in threading.enumerate()), seconds=20)
    return torch.multiprocessing.active_children()


@pytest.mark.parametrize("kind", ["processes", "persistent"])
def test_leaving_an_epoch_early_ends_the_pinning_thread_and_the_workers(kind):
    assert run_on_gpus(1, leave_early, kind) == [[]]


def note_worker(record):
    return record | {"pid": os.getpid(), "touched CUDA": torch.cuda.is_initialized()}


def square(record):
    return record | {"image": record["image"].float().view(1, 2, 3)}


MOVES = {
    "ToDeviced": lambda device: [T.ToDeviced("image", device), T.RandFlipd("image", 0.5)],
    "RandAffined": lambda device: [T.RandAffined("image", prob=1, rotate_range=1, device=device)],
}


def transform_on_the_gpu(start_method, move, errors):
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    report._NOTABLE_WAIT_SECONDS = math.inf  # The advice on slow loading depends on how busy this machine is.
    torch.zeros(1, device=own_gpu())

    def batches(device):
        dataset = D.Dataset(records(6), [Sample(), square, T.RandFlipd("image"), note_worker, *MOVES[move](device)])
        options = {"multiprocessing_context": start_method, "persistent_workers": True} if device != "cpu" else {}
        loader = D.DataLoader(dataset, batch_size=2, num_workers=1, pin_memory=device != "cpu", **options)
        return batches_of(loader, PipelineHandler(seed=0, cache=True), epochs=2)

    for found, expected in zip(batches(own_gpu()), batches("cpu"), strict=True):
        assert found["image"].is_cuda or move == "RandAffined"  # That one moves its result back.
        assert torch.allclose(found["image"].cpu(), expected["image"], atol=1e-4)
        assert os.getpid() not in found["pid"]
        assert not found["touched CUDA"].any()


@pytest.mark.parametrize(
    ("start_method", "move"),
    [("fork", "ToDeviced"), ("fork", "RandAffined"), ("forkserver", "ToDeviced"), ("spawn", "ToDeviced")],
)
def test_transforms_on_the_gpu_keep_their_workers_and_print_nothing(tmp_path, start_method, move):
    run_on_gpus(1, transform_on_the_gpu, start_method, move, tmp_path / "stderr")
    assert (tmp_path / "stderr").read_text() == ""


def read_through_a_cache(kind, folder):
    steps = [Sample(), Log(folder / "cpu"), T.ToDeviced("image", own_gpu()), Log(folder / f"gpu {rank()}")]
    steps += [T.RandFlipd("image", prob=0), T.Lambdad("image", torch.neg)]
    if kind == "device_bytes":
        dataset, device_bytes = D.Dataset(records(6), steps), 2**20
    else:
        dataset, device_bytes = D.CacheDataset(records(6), steps, runtime_cache=kind), 0
    handler = PipelineHandler(uneven="free", cache=True, device_bytes=device_bytes)
    loader = D.DataLoader(dataset, num_workers=0 if kind == "threads" else 1)
    found = []
    for batch in batches_of(loader, handler, epochs=3):
        assert batch["image"].device == own_gpu()
        assert torch.equal(-batch["image"][0].cpu(), Sample()({"id": batch["id"].item()})["image"])
        found.append(batch["id"].item())
    return found


@pytest.mark.parametrize(("kind", "moves"), [("device_bytes", 1), ("threads", 1), ("processes", 3)])
def test_caches_with_a_move_to_the_gpu_on_two_ranks(tmp_path, kind, moves):
    assert run_on_gpus(2, read_through_a_cache, kind, tmp_path) == [[0, 2, 4] * 3, [1, 3, 5] * 3]
    assert logged(tmp_path / "cpu") == list(range(6))
    assert logged(tmp_path / "gpu 1") == sorted([1, 3, 5] * moves)


def pin_a_user_dict(kind):
    def collate(items):
        return UserDict(ids=torch.tensor([each["id"] for each in items]), more=UserList([torch.ones(len(items))]))

    batch = next(iter(prepare(LOADERS[kind](batch_size=2, pin_memory=True, collate_fn=collate))))
    return type(batch), batch["ids"].is_pinned(), batch["more"][0].is_pinned()


@pytest.mark.parametrize("kind", ["no workers", "processes"])
def test_a_batch_that_is_a_user_dict_is_pinned(kind):
    assert run_on_gpus(1, pin_a_user_dict, kind) == [(UserDict, True, True)]


def add_noise(record):
    return record | {"image": torch.rand(1, device=record["image"].device)}


def draw_on_the_gpu(kind, workers):
    torch.zeros(1, device=own_gpu())
    torch.manual_seed(rank() + workers)
    before = torch.cuda.default_generators[own_gpu().index].get_state()
    dataset = D.Dataset(records(6), [Sample(), T.ToDeviced("image", own_gpu()), add_noise])
    batches = batches_of(kind(dataset, num_workers=workers), PipelineHandler(seed=0, uneven="free"))
    assert torch.equal(torch.cuda.default_generators[own_gpu().index].get_state(), before)
    return [(batch["id"].item(), batch["image"].item()) for batch in batches]


def test_a_draw_from_the_gpus_generator_is_seeded_for_its_record():
    (expected,) = run_on_gpus(1, draw_on_the_gpu, D.DataLoader, 0)
    assert len({noise for _, noise in expected}) == 6
    for kind in (D.DataLoader, ThreadLoader):
        first, second = run_on_gpus(2, draw_on_the_gpu, kind, 2)
        assert sorted(first + second) == expected
