"""One cache per machine: all ranks, workers and engines compute each record once between them."""

import os

import psutil
import pytest
import torch
import torch.distributed as dist
from monai import data as D
from monai import transforms as T
from monai.engines import SupervisedEvaluator
from monai.handlers import ValidationHandler
from torch.utils.data import ConcatDataset, SequentialSampler, Subset

from epochwise import CacheHandler, PipelineHandler, SharedCache, SharedCacheDataset, Stream, ThreadLoader
from support.ranks import join_group, rank, run_alone, run_ranks
from support.toys import Log, Numbers, Sample, echo, logged, records, reports, trainer_for

N = 9


def pipeline(log, *, random=True):
    return T.Compose([Log(log), Sample(), *([T.RandFlipd("image")] if random else [])])


def train_and_validate(log, workers):
    loader = D.DataLoader(Stream(lambda: records(N), pipeline(log), shuffle=N), batch_size=2, num_workers=workers)
    trainer = trainer_for(loader, PipelineHandler(cache=True))
    validation = D.DataLoader(D.Dataset(records(N + 2), pipeline(log, random=False)), num_workers=workers)
    evaluator = SupervisedEvaluator("cpu", validation, trainer.network, val_handlers=[PipelineHandler(cache=True)])
    ValidationHandler(1, evaluator).attach(trainer)
    found = reports(trainer), reports(evaluator)
    trainer.run()
    assert trainer.state.runtime_cache is evaluator.state.runtime_cache
    assert trainer.state.runtime_cache.stats()["entries"] == N + 2
    return [[(report["cache_hits"], report["cache_misses"]) for report in each] for each in found]


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_workers_trainer_and_evaluator_compute_each_record_once(log, workers):
    expected = [[(0, N), (N, 0), (N, 0)], [(N, 2), (N + 2, 0), (N + 2, 0)]]
    assert run_ranks(3, train_and_validate, log, workers) == [expected] * 3
    assert logged(log) == list(range(N + 2))


KINDS = {
    "Dataset": lambda steps: D.Dataset(records(N), steps),
    "Dataset in a Dataset": lambda steps: D.Dataset(D.Dataset(records(N), T.Identityd("id")), steps),
    "Subset and ConcatDataset": lambda steps: ConcatDataset(
        [Subset(D.Dataset(records(N), steps), part) for part in (range(4), range(4, N))]
    ),
    "Dataset over a split list": lambda steps: D.Dataset(Subset(records(N), range(N)), steps),
    "IterableDataset": lambda steps: D.IterableDataset(records(N), steps),
    "ShuffleBuffer": lambda steps: D.ShuffleBuffer(records(N), steps),
    "shards": lambda steps: Stream.from_shards([records(4), records(N)[4:]], iter, steps),
    "patches": lambda steps: D.PatchDataset(D.Dataset(records(N), steps), lambda record: [record]),
    "runtime CacheDataset": lambda steps: D.CacheDataset(records(N), steps, runtime_cache=True),
    "CacheDataset on a manager": lambda steps: D.CacheDataset(records(N), steps, runtime_cache="processes"),
    "SharedCacheDataset": lambda steps: SharedCacheDataset(records(N), steps),
}


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize("kind", KINDS)
def test_the_handler_serves(log, cache, kind):
    engine = echo(CacheHandler(cache))
    engine.run(D.DataLoader(KINDS[kind](pipeline(log)), num_workers=2), max_epochs=2)
    assert logged(log) == list(range(N))
    assert engine.state.runtime_cache is cache


class OwnOrder(SequentialSampler):
    """Under a sampler of the user's own, workers load nothing for a later epoch, so each load can be counted."""


def test_a_runtime_cache_dataset_is_taken_over_with_its_rate_and_set_data(log):
    dataset = D.CacheDataset(records(4), pipeline(log), cache_rate=0.75, cache_num=4, runtime_cache=True)
    loader = D.DataLoader(dataset, sampler=OwnOrder(dataset), num_workers=2, persistent_workers=True)
    engine = echo(PipelineHandler())
    engine.run(loader, max_epochs=2)
    assert logged(log) == [0, 1, 2, 3, 3]
    dataset.set_data(records(6)[::-1])
    engine.run(loader, max_epochs=2)
    assert logged(log) == [0, 0, 0, 1, 1, 1, 2, 3, 3, 3, 4, 5]
    assert isinstance(engine.state.runtime_cache, SharedCache)


class OwnLookUp(D.CacheDataset):
    def _transform(self, index):
        return super()._transform(index)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: OwnLookUp(records(2), Sample(), progress=False), "Put the loading into a transform"),
        (lambda: D.PersistentDataset(records(2), Sample(), None), r"SharedCache\(directory"),
        (lambda: Numbers(2), "epochwise.Stream"),
    ],
)
def test_a_dataset_that_cannot_be_served_is_told_what_to_change(make, advice):
    with pytest.warns(UserWarning, match=f"cannot serve .*{advice}") as caught:
        assert echo(CacheHandler()).run(D.DataLoader(make()), max_epochs=2).iteration == 4
    assert len(caught) == 1


def read_without_an_engine(log, context):
    dataset = SharedCacheDataset(records(N), pipeline(log))
    join_group()  # after the dataset was built
    if rank() < 2:  # and not on all ranks
        loader = (
            ThreadLoader(dataset, num_workers=3)
            if context == "threads"
            else D.DataLoader(dataset, shuffle=True, num_workers=1, multiprocessing_context=context)
        )
        assert sorted(batch["id"].item() for batch in loader) == list(range(N))
    dist.barrier()


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow), "threads"])
def test_a_shared_cache_dataset_needs_no_engine_and_no_collective(log, context):
    run_ranks(3, read_without_an_engine, log, context, group=False, seconds=110)
    assert logged(log) == list(range(N))


def outlive_rank_0(log):
    dataset = SharedCacheDataset(records(N), pipeline(log))
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank() == 1 and psutil.pid_exists(pids[0]):
        psutil.wait_procs([psutil.Process(pids[0])])
    ids = [dataset[index]["id"] for index in range(N)]
    return ids, SharedCacheDataset([-5], T.Lambda(abs), SharedCache(999))[0]  # a new one, with the store gone


def test_rank_0_may_exit_first(log):
    assert run_ranks(2, outlive_rank_0, log) == [(list(range(N)), 5)] * 2
    assert logged(log) == list(range(N))


def warm(log, workers):
    dataset = SharedCacheDataset(records(40), pipeline(log), cache_rate=0.75)
    dist.barrier()
    if rank() < 2:
        dataset.warm(workers)
        assert dataset.cache.stats()["entries"] == 30
    dist.barrier()


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_shares_the_work_between_the_ranks_that_call_it(log, workers):
    run_ranks(3, warm, log, workers)
    assert logged(log) == list(range(30))


@pytest.mark.parametrize(("workers", "filled"), [(0, 0), (1, 0), (2, 3), (None, 3)])
def test_it_takes_the_arguments_of_a_cache_dataset_and_fills_at_once_with_several_workers(workers, filled, capsys, log):
    options = {"cache_rate": 0.8, "cache_num": 3, "num_workers": workers, "progress": False, "copy_cache": False}
    dataset = SharedCacheDataset(data=records(5), transform=pipeline(log), **options)
    assert dataset.cache.stats()["entries"] == filled
    dataset.warm()
    assert logged(log) == [0, 1, 2]
    assert not capsys.readouterr().err


def build_before_the_group(log):
    dataset = SharedCacheDataset(records(6), pipeline(log), num_workers=2, progress=False)
    join_group()
    dataset.warm(0)
    dist.barrier()


def test_a_rank_without_its_group_does_not_fill_a_cache_that_it_will_leave(log):
    run_ranks(2, build_before_the_group, log, group=False)
    assert logged(log) == list(range(6))


def test_warm_shows_progress(capsys, log):
    SharedCacheDataset(records(3), pipeline(log)).warm(0)
    assert "3/3" in capsys.readouterr().err


def touched_pages():
    dataset = SharedCacheDataset([0], T.Lambda(lambda _: torch.ones(256, 256, 256), track_meta=False))
    dataset[0], dataset[0]  # The first hit is checked against a fresh load.
    before, descriptors = psutil.Process().memory_info().rss, psutil.Process().num_fds()
    kept = [dataset[0] for _ in range(20)]
    assert sum(each[5, :9, :9].sum() for each in kept) == 20 * 81
    return psutil.Process().memory_info().rss - before, psutil.Process().num_fds() - descriptors


def test_a_read_copies_nothing_and_holds_no_descriptor():
    grown, descriptors = run_alone(touched_pages)
    assert descriptors == 0
    assert grown < 64 * 2**20, "twenty reads of 64 MB"


def count_in_own_job(log):
    dataset = SharedCacheDataset(records(3), pipeline(log))
    dataset.warm(0, progress=False)
    entries = dataset.cache.stats()["entries"]
    dataset.cache.clear()
    return entries


def test_two_jobs_do_not_disturb_each_other(log, cache):
    ours = SharedCacheDataset(records(N), pipeline(log), cache)
    ours.warm(0, progress=False)
    assert run_alone(count_in_own_job, log) == 3
    assert cache.stats()["entries"] == N
