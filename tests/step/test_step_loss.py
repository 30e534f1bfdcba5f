"""One rank alone may read `state.step_loss`, at any time."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from monai.data import DataLoader, Dataset

from epochwise import PipelineHandler, ResumeHandler, prepare
from support.ranks import rank, run_ranks, world
from support.toys import chunks

RECORDS, RANKS, BATCH = 61, 3, 2  # The last step has one record, so two ranks run a filler.
EXPECTED = [pytest.approx(sum(step) / len(step)) for step in chunks(range(RECORDS), RANKS * BATCH)]
STEPS = len(EXPECTED)


def averaging_engine(*handlers, before_step=lambda number: None):
    def step(engine, batch):
        before_step(engine.state.iteration)
        return {"loss": batch.double().mean()}

    engine = Engine(step)
    for handler in (PipelineHandler(network=torch.nn.Identity()), *handlers):
        handler.attach(engine)
    return engine


def run(engine, epochs=1):
    engine.run(DataLoader(Dataset(range(RECORDS)), batch_size=BATCH), max_epochs=epochs)


def collected_by(engine):
    losses = []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(engine.state.step_loss))
    return losses


def read_after_the_job(ending, folder):
    engine = averaging_engine(*[ResumeHandler(folder, every=4, parts={})] * (ending == "checkpoints"))
    losses = collected_by(engine)
    if ending == "terminate":
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), engine.terminate)
    run(engine, epochs=2)
    dist.destroy_process_group()
    return [float(each) for each in losses]


@pytest.mark.parametrize(("ending", "steps"), [("whole", 2 * STEPS), ("checkpoints", 2 * STEPS), ("terminate", 5)])
def test_losses_can_be_read_after_the_job(tmp_path, ending, steps):
    assert run_ranks(RANKS, read_after_the_job, ending, tmp_path) == [(EXPECTED * 2)[:steps]] * RANKS


def log_and_then_meet(first, in_a_thread):
    engine, logged, reads = averaging_engine(), [], []
    losses = collected_by(engine)

    @engine.on(Events.ITERATION_COMPLETED)
    def log():
        if rank() == 1 and engine.state.iteration >= first:
            reads.append(pool.submit(float, losses[-1]))
            if not in_a_thread:
                logged.append((reads[-1].result(), float(losses[0])))
        dist.barrier()  # The other ranks wait here, as they would in a validation.

    with ThreadPoolExecutor(1) as pool:
        run(engine, epochs=2)
    return [each.result() for each in reads], [float(each) for each in losses], logged


@pytest.mark.parametrize(("first", "in_a_thread"), [(1, False), (7, False), (STEPS, False), (3, True)])
def test_one_rank_may_begin_to_read_at_any_step_while_the_others_wait_elsewhere(first, in_a_thread):
    results = run_ranks(RANKS, log_and_then_meet, first, in_a_thread)
    assert results[1][0] == (EXPECTED * 2)[first - 1 :]
    assert all(oldest == EXPECTED[0] for _, oldest in results[1][2])
    assert all(losses == EXPECTED * 2 for _, losses, _ in results)


def read_after(trouble):
    def fail(number):
        if number == 4 and trouble == "failure":
            dist.barrier()
            raise ValueError("no more")

    engine = averaging_engine(before_step=fail)
    losses = collected_by(engine)
    if trouble == "pause":
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), engine.interrupt)
    with contextlib.suppress(ValueError):
        run(engine)
    found = [float(each) for each in losses] if rank() == 0 else None
    dist.barrier()
    return found


@pytest.mark.parametrize("trouble", ["failure", "pause"])
def test_the_losses_of_a_run_that_has_not_ended_can_be_read(trouble):
    assert run_ranks(RANKS, read_after, trouble)[0] == EXPECTED[:3]


def wait_for_a_rank_that(does):
    def hold_up(number):
        if number == 3 and rank() == world() - 1:
            os._exit(0) if does == "dies" else dist.barrier()

    engine = averaging_engine(before_step=hold_up)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: float(engine.state.step_loss))
    run(engine)


@pytest.mark.parametrize(("does", "message"), [("dies", "Lost contact"), ("is stuck", "in step_loss in step 3")])
def test_a_read_that_no_rank_will_answer_is_an_error(does, message):
    reader, _ = run_ranks(2, wait_for_a_rank_that, does, may_fail=True)
    assert reader.kind == "EpochwiseError"
    assert message in reader.message


def keep_histories(folder, crash_at):
    def crash(number):
        if number == crash_at:
            raise KeyError

    in_parts = []
    engine = averaging_engine(ResumeHandler(folder, every=4, parts={"history": in_parts}), before_step=crash)
    engine.state.history = []
    engine.state_dict_user_keys.append("step_loss")
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: in_parts.append(engine.state.step_loss))
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: engine.state.history.append(engine.state.step_loss))
    with contextlib.suppress(KeyError):
        run(engine)
    return [[each.item() for each in history] for history in (in_parts, engine.state.history)]


def test_histories_of_unread_losses_go_on_after_a_resume(tmp_path):
    run_ranks(RANKS, keep_histories, tmp_path, 7, may_fail=True)
    assert run_ranks(RANKS, keep_histories, tmp_path, None) == [[EXPECTED, EXPECTED]] * RANKS


def losses_with_gaps(is_read_at_once):
    def step(engine, batch):
        has_none = engine.state.iteration in (1, 4) or engine.state.filler
        return None if has_none else np.float32(batch.double().mean())

    def numbers():
        return [each and float(each) for each in losses]

    engine = Engine(step)
    PipelineHandler(network=torch.nn.Identity()).attach(engine)
    losses = collected_by(engine)
    if is_read_at_once:
        engine.add_event_handler(Events.ITERATION_COMPLETED, numbers)
    run(engine)
    return numbers()


@pytest.mark.parametrize("is_read_at_once", [False, True])
def test_only_the_steps_that_return_no_loss_have_none(is_read_at_once):
    expected = [None if number in (1, 4) else each for number, each in enumerate(EXPECTED, 1)]
    assert run_ranks(RANKS, losses_with_gaps, is_read_at_once) == [expected] * RANKS


def log_in_a_loop_but_not_on_fillers():
    data = DataLoader(Dataset(range(RECORDS)), batch_size=BATCH)
    with prepare(data, network=torch.nn.Identity()) as loader:
        losses = [loader.step_loss(batch.double().mean()) for _ in range(2) for batch in loader if not loader.filler]
        return [float(each) for each in losses]


def test_a_loop_that_leaves_out_its_fillers_is_told_so():
    failures = run_ranks(RANKS, log_in_a_loop_but_not_on_fillers, may_fail=True)
    assert all(each.kind == "EpochwiseError" for each in failures)
    assert any("also on one that runs a filler" in each.message for each in failures)
