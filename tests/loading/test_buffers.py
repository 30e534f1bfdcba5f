"""Batches lie in memory that is used again, but never while anything can still see it."""

import os

import psutil
import pytest
import torch
from ignite.engine import Events
from monai import data as D

from epochwise import PipelineHandler, ThreadLoader, prepare
from support.toys import Log, batches_of, echo, flat, logged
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


def test_a_kept_batch_holds_only_its_own_memory():
    def held():
        links = {
            path: os.readlink(path)
            for each in os.listdir("/proc/self/fd")
            if os.path.islink(path := f"/proc/self/fd/{each}")
        }
        files = {os.stat(path).st_ino: os.stat(path).st_blocks for path, to in links.items() if "memfd:epochwise" in to}
        return sum(files.values()) * 512

    before = held()
    for batch in prepare(LOADERS["workers"](D.Dataset(range(40), volume))):
        last = batch["image"]
    assert last.nbytes <= held() - before < 3 * last.nbytes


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


def test_a_patch_datasets_images_are_loaded_by_workers(log):
    def patches(workers):
        images = D.Dataset(range(6), [Log(log), lambda index: torch.rand(1, 4, 4) + index])
        loader = D.DataLoader(D.GridPatchDataset(images, D.PatchIter([2, 2])), batch_size=3, num_workers=workers)
        return [[part.tolist() for part in batch] for batch in batches_of(loader, PipelineHandler(seed=0))]

    before, found = psutil.Process().children(), patches(2)
    assert [pid == os.getpid() for pid in logged(log, 1)] == [False] * 6
    assert found == patches(0)
    assert set(psutil.Process().children()) <= set(before)
