"""Stall reports. The stalled record blocks until the test lets it go, so no test depends on a speed."""

import ctypes
import gc
import logging
import os
import re
import signal
import threading
import time

import psutil
import pytest
import torch.distributed as dist
from ignite.engine import Engine, Events
from monai.data import DataLoader, Dataset

from epochwise import EpochwiseError, PipelineHandler, StallHandler, Stream, ThreadLoader
from epochwise.watch.frames import frame_of
from support.ranks import rank, run_alone, run_ranks
from support.toys import Sample, echo, records, trainer_for


def hold_the_gil(record):
    while record["id"] == 3:
        ctypes.PyDLL(None).pause()
    return record["id"]


class Gate:
    """Record 3 loads only once a file exists."""

    def __init__(self, path):
        self.path = path

    def __call__(self, record):
        while record["id"] == 3 and not self.path.exists():
            time.sleep(0.01)
        return Sample()(record)


def listen(engine, then=lambda text: None):
    said = []

    def hear(entry):
        if entry.levelno == logging.WARNING and "has waited" in entry.getMessage():
            said.append(entry.getMessage())
            then(said[-1])
        return False

    engine.logger = logging.Logger("listening")
    engine.logger.addFilter(hear)
    return said


LOADERS = {
    "worker 1 (pid": lambda dataset: DataLoader(dataset, batch_size=2, num_workers=2),
    "worker 1 (a thread)": lambda dataset: ThreadLoader(dataset, batch_size=2, num_workers=2),
    "the training process itself": lambda dataset: DataLoader(dataset, batch_size=2),
}


@pytest.mark.parametrize("who", LOADERS)
def test_a_late_batch_is_reported_and_training_goes_on(tmp_path, who):
    engine = echo(StallHandler(warn_after=0.4))
    said = listen(engine, lambda text: "record 3" in text and (tmp_path / "open").touch())
    assert engine.run(LOADERS[who](Dataset(records(8), Gate(tmp_path / "open")))).iteration == 4
    report = next(each for each in said if "record 3" in each)  # On a busy machine, other waits are reported too.
    assert re.match(
        rf"epochwise: rank 0 has waited .* s for a batch: {re.escape(who)}.* is loading record 3, {{'id': 3}}", report
    )
    assert "in __call__" in report


@pytest.mark.parametrize("who", LOADERS)
def test_abort_raises_the_report_and_ends_the_workers(tmp_path, who):
    before = psutil.Process().children()
    dataset = Dataset(records(8), hold_the_gil if "pid" in who else Gate(tmp_path / "open"))
    limit = 4 if "pid" in who else 1  # On a busy machine, a process takes over a second to start.
    with pytest.raises(EpochwiseError, match=rf"abort_after={limit}\. rank 0 .* record 3") as raised:
        echo(PipelineHandler(abort_after=limit)).run(LOADERS[who](dataset))
    (tmp_path / "open").touch()
    assert set(psutil.Process().children()) <= set(before)
    assert "epochwise-watchdog" not in [thread.name for thread in threading.enumerate()]
    if "pid" in who:
        assert re.search(r"state S: sleeping, \d+ major page faults", str(raised.value))
        assert "in hold_the_gil" in str(raised.value)


def test_a_stalled_source_or_shard_is_named(tmp_path):
    def slow_source():
        yield from map(Gate(tmp_path / "never"), records(8))

    cases = {
        "source's next record": Stream(slow_source),
        "shard 'a.tar'": Stream.from_shards(["a.tar"], lambda _: slow_source()),
    }
    for message, stream in cases.items():
        with pytest.raises(EpochwiseError, match=f"(?s){message}.*slow_source"):
            echo(StallHandler(None, 1)).run(DataLoader(stream, num_workers=1))


def test_slow_steps_and_long_validations_are_no_stalls():
    engine = echo(StallHandler(0.3, 0.5))
    said = listen(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1) | Events.EPOCH_COMPLETED, lambda: time.sleep(0.8))
    assert engine.run(DataLoader(range(3))).iteration == 3
    assert said == []


def wait_for_rank_1(gate):
    data = [{"id": index} for index in (*range(10, 19), 3, 20, 21)]
    trainer = trainer_for(DataLoader(Dataset(data, Gate(gate))), PipelineHandler(warn_after=0.5), epochs=1)
    said = listen(trainer, lambda text: rank() == 0 and "waiting for data" in text and gate.touch())
    trainer.run()
    return said


def test_a_rank_that_waits_inside_ddp_names_the_late_one(tmp_path):
    first, _ = run_ranks(2, wait_for_rank_1, tmp_path / "open")
    assert re.fullmatch(r"epochwise: rank 0 has waited .* s for rank 1 \(waiting for data\)\.", first[-1])


def freeze_rank_1():
    engine = echo(PipelineHandler(uneven="free", warn_after=0.4, abort_after=1))
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank() == 1:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    try:
        engine.run(range(2))
    finally:
        os.kill(pids[1], signal.SIGKILL)


def test_a_frozen_rank_is_named_and_ends_the_wait():
    assert "rank 1 (not responding)" in run_ranks(2, freeze_rank_1, may_fail=True)[0].message


def test_the_epoch_is_logged_and_a_long_wait_is_said_once(caplog):
    engine = echo(PipelineHandler())
    with caplog.at_level(logging.INFO, engine.logger.name):
        engine.run(DataLoader(Stream(range(3), lambda record: time.sleep(0.4) or record), batch_size=2), max_epochs=2)
    assert len(re.findall(r"Epoch\[\d\] 3 records in 2 steps, 0 fillers, 0 dropped, waited", caplog.text)) == 2
    assert caplog.text.count("Things to try: more num_workers") == 1
    assert re.search(r"waiting for the data of the \w+ Engine took", caplog.text)


def keep_rank_1_waiting(validating):
    def dawdle(*_):
        time.sleep(1.5)

    engine = echo(PipelineHandler(uneven="free", warn_after=0.6, abort_after=1))
    said = listen(engine)
    if rank() == 0:
        engine.add_event_handler(Events.EPOCH_COMPLETED, (lambda: Engine(dawdle).run([0])) if validating else dawdle)
    engine.run(range(2))
    return said


def test_a_rank_that_is_late_is_named_unless_it_is_validating():
    assert "for rank 0 (busy, but not with loading)" in run_ranks(2, keep_rank_1_waiting, False)[1][0]
    assert run_ranks(2, keep_rank_1_waiting, True) == [[], []]


def look_at_a_thread_among_garbage():
    def look():  # Each call has a new frame, and making its object may start a collection.
        return frame_of(threading.get_ident()).f_code.co_name

    names = []
    for number in range(2000):
        cycle = [threading.local()]  # Freeing this takes the lock that `sys._current_frames` holds.
        cycle.append(cycle)
        del cycle
        gc.set_threshold(number % 7 + 1)
        names.append(look())
    return names, gc.isenabled()


def garbage_after_a_look():
    gc.collect()
    frame_of(threading.get_ident())
    return gc.collect()


def test_looking_at_a_thread_leaves_no_garbage_that_holds_its_frames():
    assert run_alone(garbage_after_a_look) == 0


def test_looking_at_a_thread_does_not_deadlock_with_the_garbage_collector():
    assert run_alone(look_at_a_thread_among_garbage, seconds=30) == (["frame_of"] * 2000, True)
