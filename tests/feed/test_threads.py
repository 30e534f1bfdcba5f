"""`ThreadLoader`, and MONAI's `ThreadDataLoader` under the handlers."""

import _thread
import random
import threading
import time

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai import data as D
from monai import transforms as T
from monai.data import set_track_meta

from epochwise import EpochwiseError, PipelineHandler, Stream, ThreadLoader, prepare
from epochwise.cache.checks import checking
from support.toys import Log, Numbers, batches_of, echo, flat, logged, outcome, plain, records, reports, watch
from support.volumes import assert_same, loading, write_volumes


def augmenting():
    return T.Compose(
        [
            *loading(),
            T.RandSpatialCropd("image", [9] * 3),
            T.OneOf([T.RandRotated("image", 0.3, prob=1.0), T.RandFlipd("image", 1.0)]),
        ]
    )


@pytest.mark.parametrize("make", [D.Dataset, lambda data, steps: Stream(data, steps, shuffle=3)])
def test_any_number_of_threads_gives_the_batches_of_process_workers(tmp_path, make):
    data, steps = write_volumes(tmp_path, 5), augmenting()
    dataset = make(data, steps)
    expected = batches_of(D.DataLoader(dataset, batch_size=2, num_workers=2), PipelineHandler(), epochs=2)
    for threads in (0, 1, 3):
        loader = ThreadLoader(dataset, batch_size=2, num_workers=threads)
        for found in ([*loader, *loader], batches_of(loader, PipelineHandler(), epochs=2)):
            assert_same(found, expected)
    stock = D.ThreadDataLoader(dataset, batch_size=2, num_workers=3, use_thread_workers=True)
    assert_same(batches_of(stock, PipelineHandler(), epochs=2), expected)
    record = D.decollate_batch(found[0])[0]
    restored = T.Invertd("pred", steps, orig_keys="image")(record | {"pred": record["image"].clone()})
    assert restored["pred"].shape == (1, 28, 30, 26)


def test_without_handlers_it_shuffles_as_a_data_loader_does():
    def order(kind, **options):
        torch.manual_seed(4)
        loader = kind(range(20), batch_size=3, shuffle=True, num_workers=2, **options)
        return [flat(map(plain, loader)) for _ in range(2)]

    assert order(ThreadLoader) == order(torch.utils.data.DataLoader)
    assert len(ThreadLoader(range(20), batch_size=3, drop_last=True)) == 6


def test_iterables_come_whole():
    for dataset in (
        Numbers(40),
        D.IterableDataset(range(40)),
        Stream.from_shards(range(4), lambda shard: range(shard, 40, 4)),
    ):
        assert sorted(flat(map(plain, ThreadLoader(dataset, batch_size=3, num_workers=4)))) == list(range(40))


class Stateful(T.Transform):
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, record):
        self.current = record
        time.sleep(0.002)
        return self.current


def test_a_stateful_transform_is_not_shared_between_threads(log):
    loader = ThreadLoader(D.Dataset(range(40), [Stateful(), Log(log)]), num_workers=4)
    assert flat(map(plain, loader)) == list(range(40))
    assert len(set(logged(log, 2))) == 4
    shared = Stateful()
    with pytest.warns(UserWarning, match="uses one thread"):
        assert flat(map(plain, ThreadLoader(Stream(range(9), lambda each: shared(each)), num_workers=4))) == list(
            range(9)
        )


def bad_fourth(record):
    return record["id"] // (record["id"] - 3) * 0 + record["id"]


def interrupt_at_fourth(record):
    if record["id"] == 3:
        _thread.interrupt_main()
    time.sleep(0.01)
    return record["id"]


def test_errors_reach_the_caller_and_no_thread_outlives_the_loader():
    before, seen = threading.enumerate(), []
    with pytest.raises(EpochwiseError, match="record 3") as raised:
        seen.extend(map(plain, ThreadLoader(D.Dataset(records(50), bad_fourth), num_workers=3)))
    assert seen == [[0], [1], [2]]
    assert isinstance(raised.value.__cause__.__cause__, ZeroDivisionError)
    assert threading.enumerate() == before
    for _ in ThreadLoader(range(50), num_workers=3):
        break
    assert threading.enumerate() == before
    with pytest.raises(KeyboardInterrupt):
        for _ in ThreadLoader(D.Dataset(records(50), interrupt_at_fourth), num_workers=3):
            pass
    assert threading.enumerate() == before


def test_prefetch_is_bounded(log):
    for _ in ThreadLoader(D.Dataset(range(99), Log(log)), num_workers=2, prefetch_factor=3):
        time.sleep(0.3)
        break
    assert 1 < len(logged(log)) <= 1 + 2 * 3


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2, "use_thread_workers": True}])
def test_an_error_in_monais_loader_is_not_taken_for_the_end_of_an_epoch(options):
    before = threading.enumerate()
    with pytest.raises(EpochwiseError, match="ZeroDivisionError"):
        batches_of(D.ThreadDataLoader(D.Dataset(records(9), bad_fourth), **options), PipelineHandler())
    assert [thread for thread in threading.enumerate() if "epochwise" in thread.name and thread not in before] == []


def test_repeats_run_in_a_row_and_the_epoch_still_holds_every_record():
    engine = echo(PipelineHandler())
    seen, found = watch(engine), reports(engine)
    with pytest.warns(UserWarning, match=r"3 times len\(loader\) steps") as caught:
        engine.run(D.ThreadDataLoader(range(3), batch_size=2, repeats=3), max_epochs=2)
    assert seen == [[[0, 1]] * 3 + [[2]] * 3] * 2
    assert (found[1]["records"], found[1]["steps"], len(caught)) == (3, 6, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Please be aware", "ignore:`data_array` is not")
def test_track_meta_means_the_same_in_every_kind_of_worker(tmp_path):
    dataset = D.Dataset(
        write_volumes(tmp_path, 1),
        [T.LoadImaged("image"), T.EnsureChannelFirstd("image", channel_dim="no_channel"), loading()[2]],
    )
    D.set_track_meta(False)
    expected = dataset[0]["image"][None]
    processes = [D.DataLoader(dataset, num_workers=1, multiprocessing_context=each) for each in ("fork", "spawn")]
    for loader in (D.DataLoader(dataset), *processes, ThreadLoader(dataset, num_workers=2)):
        with pytest.warns(UserWarning, match=r"Spacing need.*set_track_meta\(False\)"):
            assert_same(batches_of(loader, PipelineHandler())[0]["image"], expected)


DRAWS = {
    "python": lambda record: random.random(),
    "numpy": lambda record: np.random.rand(),
    "torch": lambda record: torch.rand(()).item(),
    "a module's generator": lambda record: GENERATOR.random(),
}
GENERATOR = np.random.default_rng()


def draws_under(loader):
    """The loader's batches, beside the draws of a step."""
    torch.manual_seed(0)
    engine, seen = echo(PipelineHandler(seed=0)), []
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: seen.append((plain(engine.state.batch), torch.rand(()).item()))
    )
    engine.run(loader, max_epochs=2)
    return seen


@pytest.mark.filterwarnings("ignore:.*one batch at a time")
@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("make", [D.Dataset, lambda data, draw: Stream.from_shards([0, 1], lambda shard: data, draw)])
def test_a_transform_that_draws_from_a_shared_generator_gives_what_it_gives_in_processes(name, make):
    dataset = make(range(6), DRAWS[name])
    assert draws_under(ThreadLoader(dataset, num_workers=2)) == draws_under(D.DataLoader(dataset, num_workers=2))


def test_a_step_that_draws_does_not_hide_a_later_draw_of_a_transform():
    dataset = D.Dataset(range(40), lambda record: time.sleep(0.01) or (torch.rand(()).item() if record == 35 else 0.0))
    found, said = outcome(draws_under, ThreadLoader(dataset, num_workers=2))
    assert found == draws_under(D.DataLoader(dataset))
    assert ["the training step draws" in text for text in said] == [True]


def test_a_draw_that_comes_only_later_is_an_error():
    dataset = D.Dataset(range(12), lambda record: np.random.rand() if record == 7 else 0.0)
    with pytest.raises(EpochwiseError, match=r"draws from a global generator.*self\.R"):
        list(ThreadLoader(dataset, num_workers=2))


def test_a_transform_that_changes_the_tracking_of_all_threads_is_an_error():
    with pytest.raises(EpochwiseError, match="set_track_meta is one flag"):
        list(ThreadLoader(D.Dataset(range(4), lambda record: D.set_track_meta(False) or record), num_workers=2))


def untracked(record):
    set_track_meta(False)
    time.sleep(0.005)
    set_track_meta(True)
    return record


def test_threads_take_turns_for_a_transform_that_changes_it_for_a_moment():
    steps = [lambda record: time.sleep(0.003) or D.get_track_meta(), untracked]
    assert outcome(lambda: flat(map(plain, ThreadLoader(D.Dataset(range(12), steps), num_workers=3)))) == (
        [True] * 12,
        [],
    )


def test_each_prediction_is_restored_while_threads_load(tmp_path, cache):
    data = write_volumes(tmp_path, 12)
    steps = T.Compose([*loading(), T.RandFlipd("image", prob=0.5), T.RandRotate90d("image", prob=0.7)])
    invert, shapes = T.Invertd("pred", steps, orig_keys="image"), []

    def restore(engine):
        (record,) = D.decollate_batch(engine.state.batch)
        shapes.append(invert(record | {"pred": record["image"].clone()})["pred"].shape)

    engine = echo(PipelineHandler(cache=cache))
    engine.add_event_handler(Events.ITERATION_COMPLETED, restore)
    engine.run(ThreadLoader(D.Dataset(data, steps), num_workers=3), max_epochs=4)
    assert shapes == [(1, 28, 30, 26)] * 48


class Disturbed(T.Transform):
    """While record 3 loads, another thread happens to draw."""

    def __call__(self, number):
        if number == 3 and not checking.is_on:
            other = threading.Thread(target=np.random.rand)
            other.start()
            other.join()
        return number


def test_the_draw_of_another_thread_does_not_end_caching():
    loader = prepare(ThreadLoader(D.Dataset(range(5), Disturbed())), cache=True)
    _, said = outcome(lambda: [list(loader) for _ in range(2)])
    assert not any("Caching ends" in text for text in said)
    assert loader.report["cache_hits"] == 5
