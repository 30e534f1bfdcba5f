"""Shards with one order on any layout, and shards that fail for a while."""

import pytest
from ignite.engine import Events
from monai.data import DataLoader

from epochwise import EpochwiseError, PipelineHandler, Stream, check
from support.ranks import run_ranks, world
from support.toys import Log, augmented, batches_of, flat, gap, logged, through_a_file, trainer_for, watch, weights

SIZES = [0, 3, 17, 1, 0, 9, 7, 2, 5]
IDS = [100 * shard + offset for shard, size in enumerate(SIZES) for offset in range(size)]


class Read:
    def __init__(self, log):
        self.log = log

    def __call__(self, shard):
        Log(self.log)(shard)
        return ({"id": 100 * shard + offset} for offset in range(SIZES[shard]))


def train(log, workers=0, checkpoint=None, batch=6, lanes=12):
    stream = Stream.from_shards(range(len(SIZES)), Read(log), augmented(), shuffle=4, lanes=lanes)
    loader = DataLoader(stream, batch_size=batch // world(), num_workers=workers, persistent_workers=workers == 2)
    trainer, saved = trainer_for(loader, PipelineHandler(seed=2), epochs=2), []
    parts, seen = [trainer, getattr(trainer.network, "module", trainer.network), trainer.optimizer], watch(trainer)
    for part, state in zip(parts, checkpoint or ()):
        part.load_state_dict(through_a_file(state))
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED,
        lambda: saved.append((through_a_file([x.state_dict() for x in parts]), flat(flat(seen)))),
    )
    trainer.run()
    return weights(trainer.network), seen, saved


def train_with_each(folder, lanes, worker_counts):
    return [train(folder / f"{workers}", workers, lanes=lanes)[:2] for workers in worker_counts]


# Ranks, lanes, and the numbers of workers for them. With 4 lanes on 2 ranks, a third worker has no lane.
QUICK_LAYOUTS = [(1, 12, [2]), (2, 12, [1]), (3, 12, [0]), (2, 4, [3])]
OTHER_LAYOUTS = [(1, 12, [0, 1, 3]), (2, 12, [0, 2, 3]), (3, 12, [1, 2, 3]), (2, 4, [0, 1, 2])]


@pytest.mark.parametrize(
    ("count", "lanes", "worker_counts"),
    [*QUICK_LAYOUTS, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in OTHER_LAYOUTS)],
)
def test_any_layout_gives_the_same_weights_and_reads_each_shard_once(tmp_path, count, lanes, worker_counts):
    expected, epochs, _ = train(tmp_path / "alone", lanes=lanes)
    assert epochs[0] != epochs[1]
    results = run_ranks(count, train_with_each, tmp_path, lanes, worker_counts)
    for workers, by_rank in zip(worker_counts, zip(*results), strict=True):
        assert all(gap(found, expected) < 1e-9 for found, _ in by_rank)
        assert [sorted(flat(flat(seen[epoch] for _, seen in by_rank))) for epoch in range(2)] == [IDS] * 2
        assert logged(tmp_path / str(workers)) == sorted([*range(len(SIZES))] * 2)


def resume_each(log, checkpoints, batch):
    return [train(log, 2 * index, each, batch)[:2] for index, each in enumerate(checkpoints)]


def test_a_resume_with_a_resize(log):
    expected, _, saved = train(log)
    checkpoints, befores = zip(*saved[1 :: len(saved) // 2 + 5])
    assert all(
        gap(found, expected) < 1e-9 for found, _ in flat(run_ranks(3, resume_each, log, checkpoints, 6, seconds=150))
    )
    for before, by_rank in zip(befores, zip(*run_ranks(2, resume_each, log, checkpoints, 8, seconds=150)), strict=True):
        assert sorted(before + flat(flat(flat(seen for _, seen in by_rank)))) == sorted(IDS * 2)


def test_ranks_that_do_not_divide_the_lanes_are_told_which_do(log):
    assert all("These fit: 1, 2, 4." in each.message for each in run_ranks(3, train, log, lanes=4, may_fail=True))
    assert check(lambda: DataLoader(Stream.from_shards(range(9), Read(log), lanes=4), batch_size=3), 2).ok


def flaky(failures, error=ConnectionResetError):
    """Each opening gives a number of records, and then fails."""
    left = list(failures)

    def read(shard):
        count = left.pop(0) if left else None
        yield from range(9)[:count]
        if count is not None:
            raise error("dropped")

    return read


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_shard_goes_on_behind_its_last_record(lanes):
    stream = Stream.from_shards(["a.tar"], flaky([0, 3, 1, 7, 9]), retries=2, lanes=lanes)
    assert batches_of(stream, PipelineHandler()) == list(range(9))
    for read, message in (
        (flaky([3, 3, 2]), "failed 3 times in a row"),
        (flaky([3, 3, 3], KeyError), "failed 3 times.*KeyError"),
    ):
        with pytest.raises(EpochwiseError, match=f"shard 'a.tar' {message}"):
            batches_of(Stream.from_shards(["a.tar"], read, retries=2, lanes=lanes), PipelineHandler())
