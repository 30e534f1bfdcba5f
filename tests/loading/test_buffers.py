"""Batches lie in memory that is used again, but never while anything can still see it."""

import gc
import multiprocessing
import operator
import os
import time

import numpy as np
import psutil
import pytest
import torch
from ignite.engine import Events
from monai import data as D

from epochwise import PipelineHandler, Stream, ThreadLoader, prepare
from support.toys import Log, Numbers, batches_of, chunks, echo, flat, logged
from support.volumes import assert_same


def volume(index):
    return {"image": D.MetaTensor(torch.full((1, 48, 48, 48 + index // 40), float(index)))}


LOADERS = {
    "no workers": lambda dataset: D.DataLoader(dataset, batch_size=2),
    "threads": lambda dataset: ThreadLoader(dataset, batch_size=2, num_workers=2),
    "workers": lambda dataset: D.DataLoader(dataset, batch_size=2, num_workers=2),
    "persistent": lambda dataset: D.DataLoader(dataset, batch_size=2, num_workers=1, persistent_workers=True),
}
KEEPERS = {
    "the batch": lambda image: image,
    "a view": lambda image: image.as_tensor()[:, 0, 5:7],
    "an array": lambda image: image.numpy()[..., 3],
    "its storage": lambda image: torch.empty(0).set_(image.untyped_storage())[: image[0].numel()][None],
    "a graph": lambda image: image.as_tensor() * torch.ones(1, requires_grad=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_what_the_user_keeps_never_changes(kind):
    kept, keepers = [], list(KEEPERS.values())
    with prepare(LOADERS[kind](D.Dataset(range(240), volume))) as loader:
        for epoch in range(3):
            for step, batch in enumerate(loader):
                assert batch["image"].as_tensor()[:, 0, 0, 0, 0].tolist() == [2 * step, 2 * step + 1]
                kept += [(2 * step, keepers[step % 5](batch["image"]))] if step % 2 or epoch == 2 else []
                if epoch == 0 and step == 9:
                    break
    for index, each in kept:
        each = each.grad_fn._saved_self if getattr(each, "grad_fn", None) else each
        assert (torch.as_tensor(each).as_subclass(torch.Tensor)[0] == index).all()


@pytest.mark.parametrize("kind", ["no workers", "persistent"])
def test_memory_is_used_again_also_after_passes_that_are_cut_short(kind):
    engine, places = echo(PipelineHandler()), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: places.append(engine.state.batch["image"].data_ptr()))
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=3), lambda: engine.terminate_epoch())
    engine.run(LOADERS[kind](D.Dataset(range(40), volume)), max_epochs=40)
    assert (len(places), len(set(places)) <= 8) == (120, True)


def mapped_buffers():
    """The bytes of each buffer that this process maps."""
    return [each.size for each in psutil.Process().memory_maps(grouped=False) if "memfd:epochwise" in each.path]


def test_a_kept_batch_holds_only_its_own_memory():
    gc.collect()
    before = sum(mapped_buffers())
    for batch in prepare(LOADERS["workers"](D.Dataset(range(40), volume))):
        last = batch["image"]
    assert last.nbytes <= sum(mapped_buffers()) - before < 2 * last.nbytes


def look_later(image, go_on, answers):
    go_on.wait(30)
    answers.put(image.as_tensor()[:, 0, 0, 0, 0].tolist())


@pytest.mark.parametrize("kind", LOADERS)
def test_a_forked_child_keeps_the_batch_that_it_was_given(kind):
    go_on, answers, children = multiprocessing.Event(), multiprocessing.Queue(), []
    with prepare(LOADERS[kind](D.Dataset(range(40), volume))) as loader:
        for step, batch in enumerate(loader):
            if step in (1, 8):
                children.append(multiprocessing.Process(target=look_later, args=(batch["image"], go_on, answers)))
                children[-1].start()
    go_on.set()
    assert sorted(answers.get(timeout=30) for _ in children) == [[2, 3], [16, 17]]
    for child in children:
        child.join(30)


@pytest.mark.parametrize("kind", LOADERS)
def test_an_array_stays_when_its_tensor_moves_to_shared_memory(kind):
    arrays = []
    with prepare(LOADERS[kind](D.Dataset(range(40), volume))) as loader:
        for batch in loader:
            arrays.append(batch["image"].numpy())
            batch["image"].share_memory_()
    del batch, loader
    gc.collect()
    assert [np.unique(each).tolist() for each in arrays] == chunks(range(40), 2)


def image_and_label(index):
    time.sleep(index % 3 / 2000)  # Workers must run ahead of the steps by varying amounts.
    return {
        "id": index,
        "image": torch.full((32, 32, 32), float(index)),
        "label": torch.full((32, 32, 32), -1.0 - index),
    }


class Volumes(Numbers):
    def __iter__(self):
        return map(image_and_label, super().__iter__())


@pytest.mark.parametrize(
    "dataset",
    [Volumes(600), Stream.from_shards(chunks(range(600), 50), iter, image_and_label)],
    ids=["opaque", "shards"],
)
def test_each_batch_has_the_voxels_of_its_ids_while_workers_hold_old_batches(dataset):
    seen = []
    for batch in prepare(D.DataLoader(dataset, batch_size=2, num_workers=3)):
        time.sleep(len(seen) % 7 / 4000)
        ids = batch["id"].view(-1, 1, 1, 1)
        assert (batch["image"] == ids).all()
        assert (batch["label"] == -1 - ids).all()
        seen += batch["id"].tolist()
    assert sorted(seen) == list(range(600))


def test_shapes_that_keep_changing_cost_no_descriptors_and_little_memory():
    sizes = np.random.RandomState(0).randint(2**16, 2**20, 150).tolist()
    before, descriptors, buffers = psutil.Process().num_fds(), [], []
    for size, batch in zip(sizes, prepare(D.DataLoader(D.Dataset(sizes, torch.ones), num_workers=2))):
        assert batch.sum() == size
        descriptors.append(psutil.Process().num_fds() - before)
        buffers.append(len(mapped_buffers()) if len(descriptors) % 30 == 0 else 0)
    assert max(descriptors) < 30
    assert max(buffers) < 40


@pytest.mark.parametrize("collate", [D.list_data_collate, torch.utils.data.default_collate])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: (x, 1, "a"),
        lambda x: [{"a": x, "b": {"c": x.long(), "d": 0.5}}] * 2,
        lambda x: [
            D.MetaTensor(x[:, ::2], meta={"dim": x[0, :3].numpy()}),
            D.MetaTensor(x[:, 1::2], meta={"dim": x[0, :3].numpy()}),
        ],
        lambda x: {"a": x.double() if x.sum() > 0 else x, "b": x.clone().requires_grad_()},
    ],
)
def test_a_batch_is_what_the_collate_function_makes(collate, make):
    D.list_data_collate([0])  # which tells torch's function of MetaTensor
    items = [make(torch.randn(300, 400)) for _ in range(4)]
    (batch,) = batches_of(D.DataLoader(items, batch_size=4, collate_fn=collate), PipelineHandler())
    assert_same(batch, collate(items))


def rarely_drawing(index):
    return torch.empty(()).uniform_().item() if index % 700 == 699 else 0.0


def test_trivial_records_that_draw_after_all_get_their_own_seeds():
    def values(batch_size, transform):
        loader = D.DataLoader(D.Dataset(range(2100), transform), batch_size=batch_size)
        return flat(each.tolist() for each in batches_of(loader, PipelineHandler(seed=0)))

    def slowly_seeded(index):
        return rarely_drawing(index) + 0 * torch.initial_seed()

    assert values(64, rarely_drawing) == values(7, rarely_drawing) == values(64, slowly_seeded)
    assert len(set(values(64, rarely_drawing))) == 4


def test_each_trivial_record_sees_a_seed_of_its_own():
    read_seed = operator.methodcaller("initial_seed")  # No name in any code shows that it reads the seed.
    loader = D.DataLoader(D.Dataset([torch.default_generator] * 2048, read_seed), batch_size=64, collate_fn=list)
    seeds = flat(batches_of(loader, PipelineHandler(seed=0, key=lambda record: 0)))
    assert sorted(seeds) == sorted(set(seeds))
    assert len(seeds) == 2048


def test_a_patch_datasets_images_are_loaded_by_workers(log):
    def patches(workers):
        images = D.Dataset(range(6), [Log(log), lambda index: torch.rand(1, 4, 4) + index])
        loader = D.DataLoader(D.GridPatchDataset(images, D.PatchIter([2, 2])), batch_size=3, num_workers=workers)
        return [[part.tolist() for part in batch] for batch in batches_of(loader, PipelineHandler(seed=0))]

    before, found = psutil.Process().children(), patches(2)
    assert [pid == os.getpid() for pid in logged(log, 1)] == [False] * 6
    assert found == patches(0)
    assert set(psutil.Process().children()) <= set(before)
