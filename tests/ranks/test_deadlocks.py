"""Ranks that wait for each other in a circle end with an error that says where. Ranks that are only slow never do."""

import logging
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ignite.engine import Engine
from monai.data import DataLoader, Dataset
from monai.metrics import CumulativeAverage
from torch import nn

from epochwise import GlobalLoss, PipelineHandler, prepare
from epochwise.ranks import control, deadlock, roll_call
from epochwise.ranks.waits import Kind, Wait
from epochwise.utils.distributed import Progress
from support.ranks import rank, run_ranks
from support.toys import Sample, model, records, wrapped

TICK = 0.05


def data(count=8):
    return DataLoader(Dataset(records(count), Sample()))


def skip_a_loss():
    network = wrapped(model())
    with prepare(data(), network=network) as loader:
        for step, batch in enumerate(loader):
            loss = network(batch["image"]).sum()
            if step == 1 and rank() == 1:
                continue
            loss.backward()


def skip_a_loss_under_an_engine():
    network = wrapped(model())

    def step(engine, batch):
        if (engine.state.iteration, rank()) != (2, 1):
            network(batch["image"]).sum().backward()

    engine = Engine(step)
    PipelineHandler(network=network).attach(engine)
    engine.run(data())


def aggregate_in_each_step():
    average = CumulativeAverage()
    with prepare(data(5), uneven="free") as loader:
        for batch in loader:
            average.append(batch["label"].sum())
            average.aggregate()


def reduce_in_an_evaluator():
    engine = Engine(lambda engine, batch: dist.all_reduce(torch.ones(1), async_op=True).wait())
    PipelineHandler(uneven="free").attach(engine)
    engine.run(data(5))


def broadcast_in_a_group():
    group = dist.new_group([0, 1])
    with prepare(data(), network=model()) as loader:
        for _ in loader:
            if rank() == 0:
                dist.broadcast(torch.ones(1), 1, group)


def validate_on_one_rank():
    validation = prepare(data(), uneven="free")
    if rank() == 0:
        list(validation)
    dist.barrier()


def run_a_layer_on_one_rank():
    network = model(norm=True)
    with prepare(DataLoader(Dataset(records(8), Sample()), batch_size=2), network=network, invariant=True) as loader:
        for batch in loader:
            if rank() == 0:
                network(batch["image"])


def break_and_go_to_a_barrier():
    network = wrapped(model())
    for batch in prepare(data(), network=network):
        if rank() == 1:
            break
        network(batch["image"]).sum().backward()
    dist.barrier()


def skip_a_loss_and_log_it():
    network = wrapped(model())
    with prepare(data(), network=network) as loader:
        for step, batch in enumerate(loader):
            loss = network(batch["image"]).sum()
            if (step, rank()) != (1, 1):
                loss.backward()
            dist.barrier()


def gather_on_one_rank_and_wrap_the_error():
    with prepare(data(), uneven="free") as loader:
        list(loader)
        try:
            dist.all_gather_object([None, None], 1) if rank() == 0 else dist.barrier()
        except RuntimeError as error:
            raise ValueError("no scores") from error


def reduce_functionally_on_one_rank():
    with prepare(data(), network=model()) as loader:
        for _ in loader:
            if rank() == 0:
                functional.wait_tensor(functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD))


def listened_to(job, tick=TICK):
    """What the job raises, and what it logs."""
    deadlock._TICK_SECONDS, control._GRACE_SECONDS, roll_call._SECONDS_TO_JOIN_IN = tick, 6 * tick, tick
    logged = []
    logging.getLogger("epochwise").addFilter(lambda entry: logged.append(entry.getMessage()))
    try:
        job()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}", logged
    return None, logged


CIRCLES = {
    skip_a_loss_and_log_it: ["rank 0: stuck in DDP", "rank 1: stuck in torch.distributed.barrier"],
    gather_on_one_rank_and_wrap_the_error: ["rank 0: stuck in torch.distributed.all_gather", "rank 1: stuck in"],
    reduce_functionally_on_one_rank: ["rank 0: stuck in torch.distributed.wait_tensor", "rank 1: waiting"],
    skip_a_loss: ["rank 0: stuck in DDP", "(loss.backward())", "rank 1: waiting", "agree on it"],
    skip_a_loss_under_an_engine: ["rank 0: stuck in DDP", ".sum().backward())", "rank 1: waiting"],
    aggregate_in_each_step: [
        "stuck in torch.distributed.all_reduce",
        "(average.aggregate())",
        "after the loop",
    ],
    reduce_in_an_evaluator: ["rank 0: stuck in a wait for a collective", "async_op=True"],
    broadcast_in_a_group: ["rank 0: stuck in torch.distributed.broadcast", "rank 1: waiting"],
    validate_on_one_rank: ["roll call", "(list(validation))", "rank 1: stuck in torch.distributed.barrier"],
    run_a_layer_on_one_rank: ["rank 0: waiting for the other ranks in BatchNorm1d '2'", "rank 1: waiting"],
    break_and_go_to_a_barrier: ["rank 1: gone from the loop", "rank 0: stuck in DDP", "Break on all ranks"],
}
# A bare loop has no frame of ours around the user's collective, so there gloo's own error follows our log.
UNWRAPPED = {validate_on_one_rank: [1], break_and_go_to_a_barrier: [0, 1]}


@pytest.mark.parametrize("job", CIRCLES)
def test_a_circle_ends_with_the_ranks_the_line_and_the_remedy(job):
    for index, (error, logged) in enumerate(run_ranks(2, listened_to, job, seconds=30)):
        assert [part for part in CIRCLES[job] if part not in logged[0]] == []
        assert error is not None
        if index not in UNWRAPPED.get(job, ()):
            assert error.startswith("EpochwiseError")
            assert CIRCLES[job][0] in error


def test_with_no_option_set_a_third_rank_is_ended_too():
    for error, _ in run_ranks(3, listened_to, skip_a_loss, deadlock._TICK_SECONDS, seconds=40):
        assert "rank 0, rank 2: stuck in DDP" in error


def make_a_group_on_one_rank():
    with prepare(data(), uneven="free") as loader:
        list(loader)
        dist.new_group([0, 1]) if rank() == 1 else dist.barrier()


def test_a_rank_that_makes_a_group_alone_is_ended():
    (error, _), ended = run_ranks(2, listened_to, make_a_group_on_one_rank, may_fail=True, seconds=30)
    assert "rank 1: stuck in torch.distributed.new_group" in error
    assert ended is None or "Deadlock" in ended[0]


def skip_a_loss_and_sum_it():
    network = wrapped(nn.Linear(2, 1))
    with prepare(DataLoader(torch.ones(8, 2)), network=network) as loader:
        for step, batch in enumerate(loader):
            loss = network(batch).sum()
            if (step, rank()) != (2, 1):
                loss.backward()
            dist.all_reduce(loss.detach())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="It needs torch's flight recorder for gloo.")
def test_a_sum_that_meets_ddps_and_ends_on_one_rank_only():
    for error, _ in run_ranks(2, listened_to, skip_a_loss_and_sum_it, seconds=30):
        assert "rank 0: stuck in DDP" in error


def dawdle():
    time.sleep(20 * TICK)


def be_slow_in_each_way():
    network = wrapped(model())
    for step, batch in enumerate(prepare(data(6), network=network)):
        if (step, rank()) == (0, 2):
            dawdle()  # The others wait in DDP.
        network(batch["image"]).sum().backward()
        if (step, rank()) == (0, 0):
            dawdle()  # The others wait for us.
    total, work = torch.ones(1), None
    for _ in prepare(data(3), uneven="free"):
        if rank() == 0:  # It is ahead in the user's group, but is not blocked by that.
            work = dist.all_reduce(total, async_op=True)
            threading.Event().wait(20 * TICK)
    (work or dist.all_reduce(total, async_op=True)).wait()
    pair = dist.new_group([0, 1])
    for _ in prepare(data(3), uneven="free"):
        if rank() == 1:
            dawdle()  # Rank 0 waits for it in their group, and rank 2 waits for both in ours.
        if rank() < 2:
            dist.all_reduce(total, group=pair)


def test_a_slow_rank_is_never_stopped():
    assert run_ranks(3, listened_to, be_slow_in_each_way) == [(None, [])] * 3


def be_slow_after_sends():
    network = wrapped(model(norm=True))
    for sender in (1, 2):  # Gloo counts these, so rank 0 seems to be ahead from now on.
        if rank() == 0:
            dist.recv(torch.ones(1), sender)
        elif rank() == sender:
            dist.send(torch.ones(1), 0)
    loader = DataLoader(Dataset(records(24), Sample()), batch_size=2)
    for step, batch in enumerate(prepare(loader, network=network, invariant=True)):
        if step == rank() + 1:
            dawdle()
        network(batch["image"]).sum().backward()


def test_a_slow_rank_is_not_stopped_where_sends_have_skewed_the_counts():
    assert run_ranks(3, listened_to, be_slow_after_sends) == [(None, [])] * 3


def call(kind, what, number, members=(0, 1)):
    awaited = {"users": Progress(members, number)}
    return Wait(kind, what, "", awaited, {"users": number}, is_own_call=kind != Kind.SOME_RANKS)


@pytest.mark.parametrize(
    ("first", "second", "is_circle"),
    [
        (call(Kind.DDP, "DDP", 5), call(Kind.COLLECTIVE, "barrier", 5), True),
        (call(Kind.DDP, "DDP", 8), call(Kind.COLLECTIVE, "barrier", 5), True),  # DDP has several buckets.
        (call(Kind.DDP, "DDP", 4), call(Kind.COLLECTIVE, "barrier", 5), False),  # The backward pass is slow.
        (call(Kind.COLLECTIVE, "all_reduce", 5), call(Kind.COLLECTIVE, "all_reduce", 5), False),
        (call(Kind.SOME_RANKS, "send", 5), call(Kind.SOME_RANKS, "recv", 5), False),
        (call(Kind.DDP, "DDP", 5, (0, 1, 2)), call(Kind.COLLECTIVE, "barrier", 5, (0, 1, 2)), False),
    ],
)
def test_what_counts_as_a_proof_when_no_rank_waits_for_us(first, second, is_circle):
    assert bool(deadlock.deadlocked([(0, first), (1, second)])) == is_circle


def wait(kind, group, members, **begun):
    return Wait(kind, "", "", {group: Progress(members, begun[group])}, begun)


@pytest.mark.parametrize(
    ("kind", "theirs", "members", "is_circle"),
    [
        (Kind.COLLECTIVE, 4, (0, 1, 2), True),
        (Kind.COLLECTIVE, 5, (0, 1, 2), False),  # Rank 1 has begun it, so rank 2 is the slow one.
        (Kind.COLLECTIVE, 4, (0, 2), False),
        (Kind.SOME_RANKS, 4, (0, 1, 2), False),  # Rank 2 alone may end a broadcast.
        (Kind.SOME_RANKS, 4, (0, 1), True),
        (Kind.DDP_FORWARD, 4, (0, 1, 2), False),
        (Kind.DDP_FORWARD, 4, (0, 1), True),
    ],
)
def test_what_counts_as_a_proof(kind, theirs, members, is_circle):
    waits = [
        (0, wait(kind, "users", members, users=5, ours=7)),
        (1, wait(Kind.EXCHANGE, "ours", (0, 1, 2), users=theirs, ours=8)),
    ]
    assert deadlock.deadlocked(waits) == (waits if is_circle else [])


def mix_up(what):
    stems = nn.ModuleDict({"ct": nn.BatchNorm1d(1), "mr": nn.BatchNorm1d(1), "wide": nn.BatchNorm1d(600)})
    with prepare(DataLoader(torch.arange(4800.0).view(8, 600), batch_size=2), network=stems, invariant=True) as loader:
        for step, batch in enumerate(loader):
            if step == 0 or rank() == 0:
                stems["ct"](batch[:, :1])
            elif what == "loss":
                GlobalLoss(nn.L1Loss())(batch, batch)
            else:
                stems[what](batch[:, : stems[what].num_features])


def mix_up_each():
    return [listened_to(lambda what=what: mix_up(what))[0] for what in ("mr", "wide", "loss")]


def test_ranks_in_different_layers_are_told_which():
    for errors in run_ranks(2, mix_up_each):
        for error, other in zip(errors, ["BatchNorm1d 'mr'", "BatchNorm1d 'wide'", "a sum for GlobalLoss(L1Loss)"]):
            assert "rank 0 is at BatchNorm1d 'ct'" in error
            assert f"rank 1 is at {other}" in error


def run_a_stem_on_an_empty_tensor():
    stem = wrapped(nn.BatchNorm1d(1).double())
    values = torch.tensor([[0.0], [9.0], [4.0], [9.0]], dtype=torch.float64)
    for batch in prepare(DataLoader(values, batch_size=2), network=stem, invariant=True):
        stem(batch[batch[:, 0] < 9].requires_grad_()).sum().backward()
    return stem.module.running_mean.item()


def test_the_remedy_for_a_layer_that_only_some_ranks_need():
    assert run_ranks(2, run_a_stem_on_an_empty_tensor) == [pytest.approx(0.2)] * 2
