"""Child processes have their own signal handlers, and SIGTERM ends a job also when no save can be reached."""

import ctypes
import multiprocessing
import os
import signal
import time

import pytest
from ignite.engine import Events
from monai.data import DataLoader, Dataset

from epochwise import PipelineHandler, ResumeHandler, prepare
from epochwise.saving import deadline
from support.processes import family_of, survivors
from support.ranks import run_alone, start_ranks, wait_for
from support.toys import Sample, records, trainer_for


def handlers_here(_=None):
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), signal.set_wakeup_fd(-1)


def open_pools(folder):
    trainer = trainer_for(DataLoader(Dataset(records(4), Sample())), PipelineHandler(), ResumeHandler(folder))
    before, found, context = handlers_here(), [], multiprocessing.get_context("fork")

    @trainer.on(Events.EPOCH_COMPLETED)
    def use_children():
        with context.Pool(2) as pool:
            found.extend(pool.map(handlers_here, [0]))
        child = context.Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(20)
        found.append(child.exitcode)

    trainer.run()
    return found == [before, -signal.SIGTERM] * 3, handlers_here() == before


def test_a_child_has_the_handlers_that_it_would_have_had(tmp_path):
    assert run_alone(open_pools, tmp_path) == (True, True)


def load_and_signal(number):
    if number == 3:
        time.sleep(0.3)  # The loop is now waiting for this record.
        os.killpg(0, signal.SIGTERM)
        time.sleep(1)
    return number


def stop_with_forkserver_workers(folder):
    """The signal ends the fork server too, which is the worker's parent."""
    os.setpgrp()
    data = DataLoader(Dataset(range(12), load_and_signal), num_workers=1, multiprocessing_context="forkserver")
    with prepare(data) as loader:
        loader.resume(folder, parts={"seen": (seen := [])})
        for batch in loader:
            seen.append(batch.item())


@pytest.mark.slow
def test_sigterm_to_a_whole_group_with_forkserver_workers_saves(tmp_path):
    run_alone(stop_with_forkserver_workers, tmp_path, may_fail=True)
    with prepare(DataLoader(Dataset(range(12)))) as loader:
        loader.resume(tmp_path, parts={"seen": (seen := [])})
        assert 0 < len(seen) < 12
        seen.extend(batch.item() for batch in loader)
    assert seen == list(range(12))


def hang_in_c():
    """Python runs no signal handler during this wait, as it does not during a collective."""
    library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


def get_stuck(folder, where):
    deadline.SECONDS_FOR_DATA, deadline.SECONDS_FOR_A_STEP = 0.5, 1.0 if where == "in a step" else 60.0

    def load(record):
        if where == "in loading" and record["id"] == 3:
            (folder / "ready").touch()
            time.sleep(60)
        return Sample()(record)

    handlers = PipelineHandler(), ResumeHandler(folder, every=1)
    trainer = trainer_for(DataLoader(Dataset(records(6), load)), *handlers)

    @trainer.on(Events.ITERATION_STARTED(once=4))
    def linger():
        (folder / "ready").touch()
        hang_in_c() if where == "in a step" else time.sleep(2)

    trainer.run()


@pytest.mark.parametrize(("where", "saved"), [("in loading", 1), ("in a step", 3), ("a long step", 4)])
def test_sigterm_ends_a_job_that_is_stuck_and_waits_for_a_long_step(tmp_path, where, saved):
    (process,) = ranks = start_ranks(1, tmp_path, get_stuck, tmp_path, where)
    try:
        wait_for((tmp_path / "ready").exists)
        os.kill(process.pid, signal.SIGTERM)
        process.join(30)
        assert process.exitcode == -signal.SIGTERM
    finally:
        survivors(family_of(ranks), 0)
    trainer = trainer_for(DataLoader(Dataset(records(6), Sample())), PipelineHandler(), ResumeHandler(tmp_path))
    began = []
    trainer.add_event_handler(Events.STARTED, lambda: began.append(trainer.state.iteration))
    trainer.run()
    assert began == [saved]
