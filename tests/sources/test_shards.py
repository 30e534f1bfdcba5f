"""`Stream.from_shards`: each record once, balanced ranks, and a resume on any layout."""

import math
import random

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader

from epochwise import EpochwiseError, PipelineHandler, Stream, prepare
from epochwise.order.shards import ShardProgress
from epochwise.sources.sharded import Sharded, shares
from support.ranks import run_ranks
from support.toys import (
    Log,
    Sample,
    batches_of,
    echo,
    flat,
    gap,
    logged,
    plain_loop,
    reports,
    samples_for,
    trainer_for,
    watch,
    weights,
)


class Read:
    def __init__(self, sizes, log=None):
        self.sizes, self.log = sizes, log

    def __call__(self, shard):
        if self.log:
            Log(self.log)(shard)
        return ({"id": 10_000 * shard + offset} for offset in range(self.sizes[shard]))


def all_ids(sizes):
    return [10_000 * shard + offset for shard, size in enumerate(sizes) for offset in range(size)]


def read_epochs(sizes, workers, log=None, checkpoint=None, *, batch=16, epochs=2, uneven="exact", given=None):
    stream = Stream.from_shards(range(len(sizes)), Read(sizes, log), shuffle=5, sizes=given)
    engine = echo(PipelineHandler(network=torch.nn.Identity(), seed=3, uneven=uneven))
    seen, found, saved = watch(engine), reports(engine), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: saved.append((engine.state_dict(), flat(flat(seen)))))
    if checkpoint is not None:
        engine.load_state_dict(checkpoint)
    engine.run(DataLoader(stream, batch_size=batch, num_workers=workers), max_epochs=epochs)
    return seen, found, saved


@pytest.mark.parametrize("uneven", ["exact", "free"])
@pytest.mark.parametrize(("sizes", "workers"), [([0, 3, 1000, 3, 0, 40, 7], 2), ([5], 2), ([9, 4], 0)])
def test_each_record_comes_once_and_each_shard_is_opened_once(log, sizes, workers, uneven):
    by_rank = run_ranks(3, read_epochs, sizes, workers, log, uneven=uneven)
    for epoch in range(2):
        assert sorted(flat(flat(seen[epoch] for seen, _, _ in by_rank))) == all_ids(sizes)
        assert by_rank[0][1][epoch]["records"] == sum(sizes)
    assert logged(log) == sorted(list(range(len(sizes))) * 2)


def test_the_order_of_shards_changes_each_epoch():
    seen = batches_of(Stream.from_shards(range(8), lambda shard: [shard]), PipelineHandler(), epochs=2)
    assert sorted(seen[:8]) == sorted(seen[8:]) == list(range(8))
    assert seen[:8] != seen[8:]


@pytest.mark.parametrize("workers", [1, 4])
def test_known_sizes_keep_fillers_under_five_percent_on_eight_ranks(workers):
    for seed in range(20):
        sizes = dict(enumerate(random.Random(seed).choices(range(1, 1001), k=200)))
        plan = shares(Sharded(load=None, shards=range(200)), sizes, ShardProgress(), seed, 8, workers)
        steps = [sum(math.ceil(sum(map(sizes.get, share)) / 4) for share in rank) for rank in plan]
        assert 1 - sum(steps) / (8 * max(steps)) < 0.05


def test_sizes_are_learned_in_the_first_pass_and_wrong_ones_lose_nothing():
    sizes = [62, 1, 1, 1, 20, 20, 15, 1, 1, 1, 1, 0]
    for given, balanced_from in ((None, 1), (sizes, 0), ([5] * 12, 1)):
        (_, found, _), _ = run_ranks(2, read_epochs, sizes, 0, batch=1, epochs=3, given=given)
        assert [report["records"] for report in found] == [124] * 3
        assert [report["fillers"] for report in found[balanced_from:]] == [0] * (3 - balanced_from)
        assert (found[0]["fillers"] > 0) == bool(balanced_from)


def resume_each(sizes, workers, folder, checkpoints):
    return [
        flat(flat(read_epochs(sizes, workers, folder / str(index), checkpoint, batch=3, epochs=1)[0]))
        for index, checkpoint in enumerate(checkpoints)
    ]


def test_resume_across_a_resize_reads_no_finished_shard_again(tmp_path):
    sizes = [4, 13, 1, 9, 2, 6, 3]
    first = run_ranks(2, read_epochs, sizes, 2, batch=2, epochs=1)
    checkpoints = [checkpoint for checkpoint, _ in first[0][2]]
    assert checkpoints == [checkpoint for checkpoint, _ in first[1][2]]
    later = run_ranks(3, resume_each, sizes, 0, tmp_path, checkpoints)
    for index in range(len(checkpoints)):
        before, after = flat(saved[index][1] for _, _, saved in first), flat(each[index] for each in later)
        assert sorted(before + after) == all_ids(sizes)
        assert logged(tmp_path / str(index)) == sorted({each // 10_000 for each in after})
    with pytest.raises(EpochwiseError, match=r"list of shards has changed .* was 7 shards .* is 8 shards"):
        read_epochs([*sizes, 1], 0, checkpoint=checkpoints[1], epochs=1)


def train_on_shards():
    stream = Stream.from_shards(range(3), Read([7, 2, 4]), Sample(), shuffle=3)
    trainer = trainer_for(DataLoader(stream, batch_size=2, num_workers=2), PipelineHandler(), epochs=2)
    seen = watch(trainer)
    trainer.run()
    return weights(trainer.network), seen


def test_training_is_exact_for_the_steps_that_the_ranks_formed():
    (found, first), (_, second) = run_ranks(2, train_on_shards)
    steps = [
        [one + other for one, other in zip(*(each + [[]] * 9 for each in pair)) if one + other]
        for pair in zip(first, second)
    ]
    assert gap(found, plain_loop(samples_for(steps))) < 1e-9


def test_a_failing_shard_or_record_is_named():
    def broken(shard):
        yield 1
        raise OSError("cut short")

    with pytest.raises(EpochwiseError, match=r"shard 'b.tar' failed. OSError: cut short"):
        batches_of(DataLoader(Stream.from_shards(["b.tar"], broken), num_workers=1), PipelineHandler())
    with pytest.raises(EpochwiseError, match=r"record 1 of shard 'b.tar', 0, failed. ZeroDivisionError"):
        batches_of(Stream.from_shards(["b.tar"], lambda shard: [1, 0], lambda each: 1 / each), PipelineHandler())


def uneven_shard(shard):
    return range(100 * shard, 100 * shard + 3 + 4 * (shard % 3))


def resume_at_each_step(workers):
    def loader():
        stream = Stream.from_shards(range(7), uneven_shard, shuffle=4)
        return torch.utils.data.DataLoader(stream, batch_size=3, num_workers=workers)

    def run(state=None):
        prepared, steps = prepare(loader(), seed=3, network=torch.nn.Identity()), []
        if state is not None:
            prepared.load_state_dict(state)
        for _ in prepared.epochs(2):
            steps += [(None if prepared.filler else batch.tolist(), prepared.state_dict()) for batch in prepared]
        return steps

    whole = run()
    batches = [batch for batch, _ in whole]
    return [[batch for batch, _ in run(whole[stop][1])] == batches[stop + 1 :] for stop in range(0, len(whole) - 1, 3)]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 3), (2, 2)])
def test_without_lanes_the_same_ranks_and_workers_go_on_in_the_same_order(ranks, workers):
    for found in run_ranks(ranks, resume_at_each_step, workers):
        assert set(found) == {True}
