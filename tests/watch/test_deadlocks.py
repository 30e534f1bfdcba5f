"""Ranks that wait for each other in a circle end with an error that says where. Ranks that are only slow never do."""

import logging
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ignite.engine import Engine
from monai.data import DataLoader, Dataset
from monai.metrics import CumulativeAverage
from torch import nn

from epochwise import GlobalLoss, PipelineHandler, prepare
from epochwise.ranks import control, roll_call
from epochwise.watch import deadlocks
from epochwise.watch.waits import ROUND, Collective, Wait, deadlocked, recording
from support.ranks import rank, run_ranks
from support.toys import Sample, model, records, wrapped

TICK = 0.05
needs_recorder = pytest.mark.skipif(torch.__version__ < "2.13", reason="It needs torch's flight recorder for gloo.")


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
    engine = Engine(lambda engine, batch: dist.all_reduce(torch.ones(1)))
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


def listened_to(job, tick=TICK):
    """What the job raises, and what it logs."""
    deadlocks._TICK_SECONDS, control._GRACE_SECONDS, roll_call._SECONDS_TO_JOIN_IN = tick, 6 * tick, tick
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
    skip_a_loss: ["rank 0: stuck in DDP", "(loss.backward())", "rank 1: waiting", "agree on it"],
    skip_a_loss_under_an_engine: ["rank 0: stuck in DDP", ".sum().backward())", "rank 1: waiting"],
    aggregate_in_each_step: [
        "stuck in torch.distributed.all_reduce",
        "(average.aggregate())",
        "after the loop",
    ],
    reduce_in_an_evaluator: ["rank 0: stuck in torch.distributed.all_reduce", "rank 1: waiting"],
    broadcast_in_a_group: ["rank 0: stuck in torch.distributed.broadcast", "rank 1: waiting"],
    validate_on_one_rank: ["roll call", "(list(validation))", "rank 1: stuck in torch.distributed.barrier"],
    run_a_layer_on_one_rank: ["rank 0: waiting for the other ranks in BatchNorm1d '2'", "rank 1: waiting"],
    break_and_go_to_a_barrier: [
        "rank 1: stuck in torch.distributed.barrier",
        "rank 0: stuck in DDP",
        "Break on all ranks",
    ],
}
# A bare loop has no frame of ours around the user's collective, so there gloo's own error follows our log.
UNWRAPPED = {validate_on_one_rank: [1], break_and_go_to_a_barrier: [0, 1]}


@needs_recorder
@pytest.mark.parametrize("job", CIRCLES)
def test_a_circle_ends_with_the_ranks_the_line_and_the_remedy(job):
    for index, (error, logged) in enumerate(run_ranks(2, listened_to, job, seconds=30)):
        assert [part for part in CIRCLES[job] if part not in logged[0]] == []
        assert error is not None
        if index not in UNWRAPPED.get(job, ()):
            assert error.startswith("EpochwiseError")
            assert CIRCLES[job][0] in error


@needs_recorder
def test_with_no_option_set_a_third_rank_is_ended_too():
    for error, _ in run_ranks(3, listened_to, skip_a_loss, deadlocks._TICK_SECONDS, seconds=40):
        assert "rank 0, rank 2: stuck in DDP" in error


def seem_stuck_until_reported():
    """Rank 0 waits for an event, beside a collective that rank 1 begins only after the loop."""
    reported, total, work = threading.Event(), torch.ones(1), None
    logging.getLogger("epochwise").addFilter(lambda entry: reported.set())
    for _ in prepare(data(2), uneven="free"):
        if rank() == 0:
            work = dist.all_reduce(total, async_op=True)
            assert reported.wait(20)
    (work or dist.all_reduce(total, async_op=True)).wait()


def listen_to_a_suspicion():
    logger, logged = logging.getLogger("epochwise"), []
    logger.addFilter(lambda entry: logged.append((entry.levelname, entry.getMessage())) or True)
    deadlocks._TICK_SECONDS = TICK
    seem_stuck_until_reported()
    return logged


@needs_recorder
def test_what_is_not_proved_is_reported_and_the_job_goes_on():
    ((level, text),) = run_ranks(2, listen_to_a_suspicion)[0]
    assert level == "WARNING"
    assert "rank 0: standing still with an unfinished collective" in text
    assert "rank 1: waiting for the other ranks to end the epoch" in text


def skip_a_loss_and_sum_it():
    network = wrapped(nn.Linear(2, 1))
    with prepare(DataLoader(torch.ones(8, 2)), network=network) as loader:
        for step, batch in enumerate(loader):
            loss = network(batch).sum()
            if (step, rank()) != (2, 1):
                loss.backward()
            dist.all_reduce(loss.detach())


@needs_recorder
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


class SlowDisk(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        dawdle()
        dawdle()
        return super().write_data(plan, planner)


def save_slowly_after_a_monitored_barrier(folder):
    dist.monitored_barrier()  # Gloo counts four operations for this on rank 0, and two on the others.
    for step, _ in enumerate(prepare(data(9), network=model())):
        if (step, rank()) == (1, 0):
            dcp.save({"weights": torch.ones(1)}, storage_writer=SlowDisk(folder), no_dist=True)
            with torch.no_grad():  # This is a long wait in compiled code that is called `wait`.
                future = torch.futures.Future()
                threading.Timer(20 * TICK, future.set_result, [None]).start()
                future.wait()


def listen_to_a_slow_save(folder):
    return listened_to(lambda: save_slowly_after_a_monitored_barrier(folder))[0]


def test_a_slow_save_after_a_monitored_barrier_goes_on(tmp_path):
    assert run_ranks(3, listen_to_a_slow_save, tmp_path) == [None] * 3


def record_after_sends():
    dist.barrier()
    before = recording().begun["0"]
    dist.recv(torch.ones(1), 1) if rank() == 0 else dist.send(torch.ones(1), 0) if rank() == 1 else None
    work = dist.all_reduce(torch.ones(5), async_op=True) if rank() == 0 else None
    found = recording()
    list(prepare(data(3), uneven="free"))
    (work or dist.all_reduce(torch.ones(5), async_op=True)).wait()
    return found.begun["0"] - before, [each.call for each in found.unfinished if each.number > before]


@needs_recorder
def test_the_flight_recorder_counts_collectives_and_no_sends():
    assert run_ranks(3, record_after_sends) == [(1, ["all_reduce of 5"]), (0, []), (0, [])]


def in_call(name, number, members=(0, 1), *, begun=None, needs_every_rank=True):
    call = Collective("users", list(members), number, name, needs_every_rank)
    return Wait(name, "", call, {"users": number, "ours": 7} | (begun or {}), [call])


def in_our_round(**begun):
    return Wait("", "", Collective("ours", [0, 1, 2], 8, ROUND), {"ours": 8, **begun})


@pytest.mark.parametrize(
    ("first", "second", "is_circle"),
    [
        (in_call("all_reduce of 9", 5), in_call("barrier", 5), True),
        (in_call("all_reduce of 9", 5), in_call("all_reduce of 1", 5), True),
        (in_call("all_reduce of 9", 5), in_call("all_reduce of 9", 5), False),  # The network is slow.
        (in_call("all_reduce of 9", 4), in_call("barrier", 5), False),
        (in_call("barrier", 5, (0, 1, 2)), in_our_round(users=4), True),
        (in_call("barrier", 5, (0, 1, 2)), in_our_round(users=5), False),  # Rank 2 is the slow one.
        (in_call("barrier", 5), in_our_round(), False),  # The recorder has forgotten how far rank 1 is.
        (in_call("barrier", 5, (0, 2)), in_our_round(users=4), False),
        (in_call("barrier", 5, begun={"ours": 8}), in_our_round(users=4), False),
        (in_call("broadcast", 5, (0, 1, 2), needs_every_rank=False), in_our_round(users=4), False),
        (in_call("broadcast", 5, needs_every_rank=False), in_our_round(users=4), True),
        (Wait("in a save", "", begun={"users": 5, "ours": 7}), in_our_round(users=4), False),
    ],
)
def test_what_counts_as_a_proof(first, second, is_circle):
    assert list(deadlocked({0: first, 1: second})) == ([0, 1] if is_circle else [])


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
