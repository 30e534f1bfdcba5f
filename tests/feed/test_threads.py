"""`ThreadLoader`, and MONAI's `ThreadDataLoader` under the handlers."""

import _thread
import threading
import time

import pytest
import torch
from monai import data as D
from monai import transforms as T

from epochwise import EpochwiseError, PipelineHandler, Stream, ThreadLoader
from support.toys import Log, Numbers, batches_of, echo, flat, logged, plain, records, reports, watch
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
