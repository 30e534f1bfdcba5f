"""`device=`: the plan runs on the GPU, gives MONAI's results, and does not make the host wait."""

import pytest
import torch
from ignite.engine import Events
from monai import data as D
from monai import transforms as T
from monai.engines import SupervisedEvaluator

from epochwise import EpochwiseError, PipelineHandler, ThreadLoader, prepare
from epochwise.loading.delivery import deliver
from epochwise.loading.stacking import collate_into
from epochwise.plan.events import PlansExecuted
from epochwise.plan.tail import Delivery
from epochwise.sources.load import Load
from epochwise.utils.events import on
from epochwise.utils.tensors import plain, with_meta
from epochwise.utils.walk import map_leaves
from support import gpus
from support.gpus import host_waits, own_gpu, run_on_gpus
from support.pipelines import EXACT, KEYS, LARGE_SHAPES, SHAPES, Case, drawn, usual
from support.volumes import assert_same


def on_cpu(batch):
    def fetched(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        assert leaf.device == own_gpu()
        return with_meta(plain(leaf).cpu(), leaf)

    return map_leaves(batch, fetched)


def compare(seeds, shapes):
    torch.backends.cuda.matmul.allow_tf32 = True
    compared = 0
    for seed in seeds:
        (ours, names), (stock, _) = drawn(seed, shapes), drawn(seed, shapes)
        try:
            expected = D.list_data_collate([stock(each) for each in range(3)])
        except RuntimeError:  # Its samples have different shapes.
            continue
        load = Load(range(3), ours, delivery=Delivery.PLANS)
        with torch.autocast("cuda"):
            batch, arrive = deliver(
                collate_into(None, D.list_data_collate, [load[each] for each in range(3)], own_gpu())[0], own_gpu()
            )
        arrive()
        assert_same(on_cpu(batch), expected, f"{seed} {names}", 0 if set(names) <= set(EXACT) else 1e-5)
        compared += 1
    return compared


@pytest.mark.parametrize(("seeds", "shapes"), [(range(40), SHAPES), (range(6), LARGE_SHAPES)])
def test_batches_are_monais(seeds, shapes):
    assert run_on_gpus(1, compare, seeds, shapes)[0] >= len(seeds) // 2


def batches(pipeline, device, size=2, kind=D.DataLoader, **more):
    loader = kind(D.Dataset(range(7), pipeline), batch_size=size, collate_fn=D.list_data_collate, **more)
    with prepare(loader, seed=1, device=device, cache=True, uneven="free") as prepared:
        return list(prepared)


def without_noise(shape, *more):
    steps = [each for each in usual(shape).transforms if type(each) is not T.RandGaussianNoised]
    return T.Compose([*steps[:3], *more, *steps[3:]])


def compare_with_cpu(kind, workers):
    found = batches(without_noise((14, 15, 16)), "cuda", kind=kind, num_workers=workers)
    assert_same(on_cpu(found), batches(without_noise((14, 15, 16)), None), tolerance=1e-5)


@pytest.mark.parametrize(("kind", "workers"), [(D.DataLoader, 0), (D.DataLoader, 2), (ThreadLoader, 2)])
def test_each_rank_gets_its_batches_on_its_own_gpu(kind, workers):
    run_on_gpus(2, compare_with_cpu, kind, workers)


def compare_batch_sizes(shape):
    whole, apart = (batches(usual(shape), "cuda", size) for size in (7, 1))
    return all(torch.equal(plain(whole[0][key]), torch.cat([plain(each[key]) for each in apart])) for key in KEYS)


@pytest.mark.parametrize("shape", [(20, 21), (30, 31, 32)])
def test_a_sample_does_not_depend_on_its_batch(shape):
    assert run_on_gpus(1, compare_batch_sizes, shape) == [True]


def count_waits():
    pipeline = T.Compose([each for each in usual((20, 21)).transforms if type(each) is not T.NormalizeIntensityd])
    loader = prepare(D.DataLoader(D.Dataset(range(16), pipeline), batch_size=2, num_workers=2), device="cuda")
    with loader, host_waits() as waits:
        return [waits.total() for _ in loader]


def test_the_host_does_not_wait():
    assert run_on_gpus(1, count_waits) == [[0] * 8]


def use_to_deviced(workers):
    expected, devices = batches(without_noise((20, 21)), None), []
    on(PlansExecuted)(lambda event: devices.append(event.device))
    found = batches(without_noise((20, 21), T.ToDeviced(KEYS, own_gpu())), None, num_workers=workers)
    assert set(devices) == {str(own_gpu())}
    for batch, other in zip(found, expected, strict=True):
        assert_same(on_cpu([batch[key] for key in KEYS]), [other[key] for key in KEYS], tolerance=1e-5)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pipeline_with_to_deviced_is_planned_too(workers):
    run_on_gpus(1, use_to_deviced, workers)


def evaluate():
    loader, seen = D.DataLoader(D.Dataset(range(3), [Case((9, 8)), T.RandFlipd(KEYS)]), batch_size=2), []
    engine = SupervisedEvaluator(own_gpu(), loader, torch.nn.Identity(), decollate=False)
    engine.add_event_handler(
        Events.ITERATION_STARTED, lambda: seen.append(engine.state.batch["image"].device == own_gpu())
    )
    PipelineHandler(device=True).attach(engine)
    engine.run()
    return seen


def test_true_is_the_engines_device():
    assert run_on_gpus(1, evaluate) == [[True, True]]


def run_out_of_memory():
    torch.cuda.set_per_process_memory_fraction(2**26 / torch.cuda.get_device_properties(own_gpu()).total_memory)
    with pytest.raises(EpochwiseError, match="device='cuda:0'"):
        batches(T.Compose([Case((9, 9, 9)), T.RandFlipd(KEYS), T.Resized(KEYS, (300, 300, 300))]), "cuda")


@pytest.mark.skipif(not gpus.IS_REAL, reason="The stand-in has no limit on memory.")
def test_a_full_device_names_the_option():
    run_on_gpus(1, run_out_of_memory)
