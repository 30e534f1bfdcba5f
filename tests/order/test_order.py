"""The pure functions: dealing, shuffling, seeds and shard assignment."""

import random

from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from epochwise.order.deal import Layout, deal
from epochwise.order.seeds import derive
from epochwise.order.shards import Origin, ShardProgress, assign
from epochwise.order.shuffle import buffered, permutation
from support.toys import chunks

counts, batch_sizes = st.integers(0, 1500), st.integers(1, 5)
rank_counts = st.one_of(st.integers(1, 9), st.sampled_from([64, 1000, 1024]))


def hands(count, ranks, batch_size, **options):
    return [list(deal(range(count), Layout(rank, ranks, batch_size, **options))) for rank in range(ranks)]


@given(counts, rank_counts, batch_sizes)
@example(2500, 1024, 2)
@example(3, 1024, 1)
def test_steps_are_those_of_one_process_and_spread_evenly(count, ranks, batch_size):
    steps = list(zip(*hands(count, ranks, batch_size), strict=True))
    dealt = [sorted(record for hand in step for _, record in hand.own) for step in steps]
    assert dealt == chunks(range(count), ranks * batch_size)
    for step in steps[:-1]:
        assert [len(hand.own) for hand in step] == [batch_size] * ranks
    for step in steps[-1:]:
        assert max(len(hand.own) for hand in step) - min(len(hand.own) for hand in step) <= 1
    assert Layout(0, ranks, batch_size).steps(count) == len(steps)


@given(counts, st.integers(1, 9), batch_sizes)
def test_drop_last_drops_only_the_short_global_step(count, ranks, batch_size):
    kept = [
        r for own in hands(count, ranks, batch_size, drop_last=True) for h in own if not h.dropped for _, r in h.own
    ]
    assert sorted(kept) == list(range(count - count % (ranks * batch_size)))


@given(st.integers(1, 200), st.integers(1, 9), batch_sizes)
def test_padding_is_that_of_distributed_sampler(count, ranks, batch_size):
    for rank, own in enumerate(hands(count, ranks, batch_size, uneven="pad")):
        expected = list(DistributedSampler(range(count), ranks, rank, shuffle=False))
        assert [record for hand in own for _, record in hand.own + hand.padding] == expected


@given(counts, st.integers(0, 50), st.integers(0, 2**63 - 1))
def test_a_buffer_shuffle_loses_nothing_and_holds_no_more_than_its_size(count, size, seed):
    order = list(buffered(range(count), size, seed))
    assert sorted(order) == list(range(count))
    assert all(record <= position + size for position, record in enumerate(order))


def test_a_full_shuffle_puts_each_record_anywhere():
    firsts = [next(permutation(5, seed)) for seed in range(2000)]
    assert all(330 < firsts.count(record) < 470 for record in range(5))


def test_seeds_and_orders_never_change_as_checkpoints_rest_on_them():
    assert derive(0, 1, 2) == 1694380951127471153
    assert list(permutation(8, 1)) == [0, 5, 6, 1, 3, 2, 4, 7]
    assert derive(0, 1, 2) != derive(0, 2, 1)


@given(st.lists(st.integers(0, 1000), max_size=40), st.integers(1, 9), st.booleans())
def test_each_shard_has_one_reader(sizes, readers, known):
    shares = assign(range(len(sizes)), dict(enumerate(sizes)) if known else {}, readers)
    assert sorted(shard for share in shares for shard in share) == list(range(len(sizes)))
    assert known or max(map(len, shares)) - min(map(len, shares)) <= 1


@given(st.integers(1, 60), st.integers(0, 99))
def test_shard_progress_knows_just_what_was_consumed(size, seed):
    offsets = random.Random(seed).sample(range(size), size)
    progress = ShardProgress()
    for done, offset in enumerate(offsets):
        assert not progress.finished(7)
        progress.consume([Origin(7, offset, offset == size - 1)])
        progress = ShardProgress.from_plain(progress.to_plain())
        assert [each for each in range(size) if progress.holds(7, each)] == sorted(offsets[: done + 1])
    assert progress.finished(7)
    assert progress.beyond == {}
