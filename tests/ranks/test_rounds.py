"""Groups of more than three ranks exchange their rows through a tree."""

import os

import torch

from epochwise.ranks.in_step import StepChannel
from epochwise.ranks.roll_call import roll_call
from support.ranks import rank, run_ranks, world


def post_ahead():
    control = roll_call(range(world()), None, None)
    rounds = [control.post([rank(), number, 0]) for number in range(50)]
    channel = StepChannel(control.in_step)
    tensors = [channel.gather("it", torch.full((size, 3), rank()).bfloat16()).tolist() for size in (0, 1, 20_000)]
    return [control.collect(each).tolist() for each in rounds], control.exchange("x" * rank()), tensors


def test_rounds_that_are_on_their_way_together_keep_their_rows():
    rows = [[[each, number, 0] for each in range(5)] for number in range(50)]
    tensors = [[[[each] * 3] * size for each in range(5)] for size in (0, 1, 20_000)]
    assert run_ranks(5, post_ahead) == [(rows, ["x" * each for each in range(5)], tensors)] * 5


def lose_the_last_rank():
    control = roll_call(range(world()), None, None)
    control.numbers(1)
    torch.distributed.barrier()
    if rank() == world() - 1:
        os._exit(0)
    return control.numbers(1)


def test_no_rank_takes_the_rows_of_a_round_that_a_dead_rank_has_missed():
    *others, dead = run_ranks(5, lose_the_last_rank, may_fail=True)
    assert dead is None
    assert all("Lost contact with another rank" in each.message for each in others)
