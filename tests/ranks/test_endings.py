"""However a process of a job dies, and whenever, the rest of the job ends."""

import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events
from monai import transforms as T
from monai.data import DataLoader, Dataset
from monai.handlers import CheckpointSaver, EarlyStopHandler

from epochwise import EpochwiseError, PipelineHandler, SharedCache
from epochwise.cache.shared import handle_of
from epochwise.ranks import roll_call
from support.processes import family_of, survivors
from support.ranks import rank, run_alone, run_ranks, start_ranks, wait_for
from support.toys import Sample, echo, outcome, records, trainer_for


class Payload(T.Transform):
    def __init__(self, size):
        self.size = size

    def __call__(self, record):
        # An array travels through the pipe, and a large tensor through shared memory.
        return Sample()(record) | {
            "payload": torch.ones(self.size, dtype=torch.uint8),
            "more": b"x" * (self.size % 10**6),
        }


def train_until_stopped(folder, size, phase):
    cache = SharedCache()
    loader = DataLoader(
        Dataset(records(12), Payload(size)), num_workers=2, persistent_workers=phase == "between epochs"
    )
    trainer = trainer_for(loader, PipelineHandler(cache=cache), epochs=10**6)

    def announce():
        Path(folder, f"ready{rank()}").write_text(handle_of(cache).data().folder)
        time.sleep(0.5)

    event = Events.EPOCH_COMPLETED(once=1) if phase == "between epochs" else Events.ITERATION_COMPLETED(once=2)
    trainer.add_event_handler(event, announce)
    trainer.run()


@pytest.mark.parametrize(
    ("number", "whom", "size", "phase"),
    [
        (signal.SIGKILL, "a rank", 24_000, "in a step"),
        (signal.SIGKILL, "a rank", 50_000_000, "in a step"),
        (signal.SIGKILL, "a worker", 900_000, "in a step"),
        (signal.SIGKILL, "a worker", 64, "between epochs"),
        (signal.SIGTERM, "a rank", 900_000, "between epochs"),
        (signal.SIGTERM, "a worker", 24_000, "in a step"),
        (signal.SIGTERM, "all", 900_000, "in a step"),
        (signal.SIGINT, "a rank", 900_000, "in a step"),
        (signal.SIGINT, "a worker", 900_000, "in a step"),
        (signal.SIGINT, "all", 24_000, "in a step"),
        (signal.SIGINT, "all", 50_000_000, "between epochs"),
    ],
)
def test_every_process_ends_and_the_next_cache_frees_the_memory(tmp_path, number, whom, size, phase):
    ranks = start_ranks(2, tmp_path, train_until_stopped, tmp_path, size, phase)
    try:
        wait_for(lambda: len([path for path in tmp_path.glob("ready*") if path.read_text()]) == 2)
        family = family_of(ranks)
        assert len(family) == 6
        for victim in {"a rank": family[3:4], "a worker": family[4:5], "all": family}[whom]:
            victim.send_signal(number)
        assert survivors(family, 20) == []
    finally:
        survivors(family_of(ranks), 0)

    def is_freed():
        with SharedCache(3) as following:
            following.stats()
        return not Path((tmp_path / "ready0").read_text()).exists()

    wait_for(is_freed, 5)  # another test's cache may be removing it just now


def die_around_the_roll_call(when):
    if rank() == 1 and when == "before":
        os._exit(1)
    if rank() == 1:
        roll_call._RollCall._connect = lambda *_: time.sleep(0.5) or os._exit(1)
    echo(PipelineHandler(uneven="free")).run([1, 2])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_rank_that_dies_around_the_roll_call_is_named(when):
    assert "rank 1 has exited" in run_ranks(2, die_around_the_roll_call, when, may_fail=True, seconds=20)[0].message


def outlive_the_store():
    dist.barrier()
    if rank() == 0:
        os._exit(1)
    time.sleep(1)
    echo(PipelineHandler(uneven="free")).run([1, 2])


def test_a_roll_call_after_the_stores_rank_has_died_is_an_error():
    assert "usually rank 0, has exited" in run_ranks(2, outlive_the_store, may_fail=True, seconds=20)[1].message


def be_late():
    roll_call._PATIENCE = 2
    time.sleep(4 * rank())
    return outcome(lambda: echo(PipelineHandler(uneven="free")).run([1, 2]).data_report["records"])


def test_a_late_rank_is_named_and_waited_for():
    (count, said), late = run_ranks(2, be_late)
    assert (count, ["rank 1 did not answer" in text for text in said], late) == (2, [True], (2, []))


def name_a_wrong_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "none0"
    try:
        echo(PipelineHandler(uneven="free")).run([1, 2])
    finally:
        dist.barrier()  # If rank 0 left at once, a slower rank would rightly report that the store has gone.


def test_an_interface_that_gloo_cannot_use_is_named():
    assert all("GLOO_SOCKET_IFNAME" in each.message for each in run_ranks(2, name_a_wrong_interface, may_fail=True))


def build_handlers_on_rank_0(folder, with_local_rank):
    os.environ.pop("LOCAL_RANK", None)
    os.environ.update({"LOCAL_RANK": str(rank())} if with_local_rank else {})
    trainer = trainer_for(DataLoader(Dataset(records(5), Sample())), PipelineHandler())
    if rank() == 0:
        CheckpointSaver(str(folder), {"trainer": trainer}, save_final=True, final_filename="last.pt").attach(trainer)
        EarlyStopHandler(9, lambda engine: 0.0, trainer).attach(trainer)
    trainer.run()
    dist.barrier()
    return trainer.state.iteration


@pytest.mark.parametrize("with_local_rank", [False, True])
def test_savers_and_stoppers_may_be_built_on_rank_0_alone(tmp_path, with_local_rank):
    assert run_ranks(3, build_handlers_on_rank_0, tmp_path, with_local_rank) == [6] * 3
    assert torch.load(tmp_path / "last.pt")["iteration"] == 6


def stall_with_many_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for _ in range(1100):
        os.open(os.devnull, os.O_RDONLY)
    with pytest.raises(EpochwiseError, match=r"(?s)record 0.*in <lambda>"):
        loader = DataLoader(Dataset(np.arange(2), lambda _: time.sleep(99)), num_workers=1)
        echo(PipelineHandler(abort_after=1)).run(loader)
    return psutil.Process().children()


def test_a_stall_is_reported_with_over_a_thousand_open_descriptors():
    assert run_alone(stall_with_many_descriptors) == []


def join_after_an_error_of_nccl():
    server = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 1, True, multi_tenant=True)
    server.set("exception_dump", "rank 1")
    dist.init_process_group("gloo", "epochwise://")
    return server.check(["exception_dump"])


def test_a_new_attempt_does_not_see_the_signal_by_which_nccl_aborted_the_last():
    assert run_ranks(1, join_after_an_error_of_nccl, group=False) == [False]
