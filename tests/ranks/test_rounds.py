"""Ranks exchange rows over local sockets, or else over gloo's ring or through a tree."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

from epochwise import prepare
from epochwise.ranks import sockets
from epochwise.ranks.in_step import StepChannel
from epochwise.ranks.roll_call import roll_call
from epochwise.utils.shortcuts import VARIABLE
from support.ranks import rank, run_ranks, world

every_way = pytest.mark.parametrize(
    ("ranks", "without_sockets"),
    [pytest.param(3, (), id="sockets"), pytest.param(3, (1,), id="ring"), pytest.param(5, range(5), id="tree")],
)


def meet(without_sockets):
    if rank() in without_sockets:
        os.environ[VARIABLE] = "local_sockets"
    control = roll_call(range(world()), None, None)
    assert (control._mesh is None) == bool(without_sockets)
    return control


def post_ahead(without_sockets):
    control = meet(without_sockets)
    if rank() == 1:
        time.sleep(0.3)  # Meanwhile the others post more rows than a socket holds.
    rounds = [control.post([rank(), number, 0]) for number in range(1000)]
    channel = StepChannel(control.in_step)
    tensors = [channel.gather("it", torch.full((size, 3), rank()).bfloat16()).tolist() for size in (0, 1, 20_000)]
    return [control.collect(each).tolist() for each in rounds], control.exchange("x" * rank()), tensors


@every_way
def test_rounds_that_are_on_their_way_together_keep_their_rows(ranks, without_sockets):
    rows = [[[each, number, 0] for each in range(ranks)] for number in range(1000)]
    tensors = [[[[each] * 3] * size for each in range(ranks)] for size in (0, 1, 20_000)]
    expected = rows, ["x" * each for each in range(ranks)], tensors
    assert run_ranks(ranks, post_ahead, without_sockets) == [expected] * ranks


def meet_with_a_rank_elsewhere(away):
    """No other rank's address leads to rank `away`, nor its own to them, as between two machines."""
    if rank() == away:
        listen, call = sockets._listen, sockets._call
        sockets._listen = lambda address, closing: listen(f"{address}-elsewhere", closing)
        sockets._call = lambda address, word: call(f"{address}-elsewhere", word)
    control = roll_call(range(world()), None, None)
    return control._mesh, control.in_step._mesh, control.numbers(rank())


@pytest.mark.parametrize("away", [0, 2])
def test_if_one_rank_cannot_be_reached_by_a_socket_all_use_gloo(away):
    assert run_ranks(3, meet_with_a_rank_elsewhere, away) == [(None, None, [0, 1, 2])] * 3


def lose_the_last_rank(without_sockets):
    control = meet(without_sockets)
    control.numbers(1)
    torch.distributed.barrier()
    if rank() == world() - 1:
        os._exit(0)
    return control.numbers(1)


@every_way
def test_no_rank_takes_the_rows_of_a_round_that_a_dead_rank_has_missed(ranks, without_sockets):
    *others, dead = run_ranks(ranks, lose_the_last_rank, without_sockets, may_fail=True)
    assert dead is None
    assert all("Lost contact with" in each.message for each in others)


def post_and_exit():
    control = meet(())
    first = control.post([rank()]) if rank() == 0 else None
    torch.distributed.barrier()
    if rank() == 1:
        control.numbers(1)
        control.post([7])
        torch.distributed.barrier()
        time.sleep(0.3)
        os._exit(0)
    torch.distributed.barrier()
    for link in control._mesh._links.values():
        link.socket.send(b"unread")
    time.sleep(1)
    return control.collect(first).tolist(), control.numbers(6)


def test_a_row_counts_although_its_rank_has_exited_without_reading_ours():
    assert run_ranks(2, post_and_exit, may_fail=True)[0] == ([[0], [1]], [6, 7])


def die_before_a_worker():
    control = meet(())
    if rank() == 1:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(8,)).start()
        os._exit(0)
    began = time.monotonic()
    with pytest.raises(Exception, match="Lost contact with"):
        control.numbers(1)
    return time.monotonic() - began < 8


def test_a_worker_that_outlives_its_rank_does_not_hide_its_death():
    assert run_ranks(2, die_before_a_worker, may_fail=True)[0] is True


def deal_without_a_hash_store():
    del dist.HashStore  # Windows has none.
    return [each.item() for each in prepare(torch.utils.data.DataLoader(range(4)), uneven="free")]


def test_four_ranks_need_no_hash_store():
    assert run_ranks(4, deal_without_a_hash_store) == [[0], [1], [2], [3]]
