"""Ranks that disagree, stop or fail: always one clear outcome on all of them, and never a hang."""

import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events
from monai.data import CacheDataset, DataLoader, Dataset, partition_dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import EarlyStopHandler, MeanAbsoluteError, ValidationHandler, from_engine
from torch.utils.data import Subset

from epochwise import EpochHandler, EpochwiseError, PipelineHandler, Stream
from epochwise.ranks import roll_call
from support.ranks import join_group, rank, run_ranks
from support.toys import Sample, echo, flat, model, outcome, records, reports, trainer_for, watch, weights


def own_part(count):
    return partition_dataset(records(count), num_partitions=2)[rank()]


DISAGREEING = {
    "unseeded shuffle": lambda: Stream(lambda: random.Random(rank()).sample(records(9), 9), Sample()),
    "another directory order": lambda: Dataset(records(8)[:: 1 - 2 * rank()], Sample()),
    "partition_dataset, even": lambda: Dataset(own_part(8), Sample()),
    "partition_dataset, uneven": lambda: Dataset(own_part(9), Sample()),
    "partitioned CacheDataset": lambda: CacheDataset(own_part(8), Sample(), progress=False),
    "Subset by rank": lambda: Subset(Dataset(records(8), Sample()), range(rank(), 8, 2)),
    "one more record at the end": lambda: Stream(lambda: iter(records(8 + rank())), Sample()),
    "other shards": lambda: Stream.from_shards([3, 4 + rank()], records, Sample()),
}


def disagree():
    messages = {}
    for name, make in DISAGREEING.items():
        for uneven in ("exact", "free"):
            with pytest.raises(EpochwiseError) as raised:
                echo(PipelineHandler(uneven=uneven, network=model())).run(DataLoader(make(), batch_size=2))
            messages[name, uneven] = str(raised.value)
    return messages


def test_sources_that_disagree_give_all_ranks_one_error():
    first, second = run_ranks(2, disagree)
    assert first == second
    for case, message in first.items():
        assert "order differs" in message, case
        assert message.index("drop that split") < message.index("presharded=True")


def agree():
    paths = [{"id": index, "path": f"/machine{rank()}/{index}"} for index in range(5)]
    mixed = [
        {"id": index, "tags": set("abcdef"), "blob": torch.ones(999) * index, "f": lambda: 0} for index in range(5)
    ]

    def in_place(record):
        record["image"] = torch.rand(1)
        return record

    results = []
    for data, key in ((paths, lambda record: record["id"]), (mixed, None)):
        engine = echo(PipelineHandler(network=model(), key=key))
        seen = watch(engine)
        engine.run(DataLoader(Dataset(data, [in_place, lambda record: record["id"]]), shuffle=True), max_epochs=2)
        results.append(flat(seen[1]))
    return results


def test_correct_input_raises_no_false_alarm():
    for first, second in zip(*run_ranks(2, agree)):
        assert sorted(first + second) == [0, 1, 2, 3, 4]


def differ_in(option):
    handler = PipelineHandler(uneven="free", seed=rank() if option == "seed" else 0)
    if option == "dealing" and rank():
        handler = EpochHandler(uneven="free")
    echo(handler).run(DataLoader(range(9), batch_size=2 + (option == "batch size") * rank()))


@pytest.mark.parametrize("option", ["seed", "batch size", "dealing"])
def test_options_that_differ_are_named(option):
    assert all(f"the {option}" in each.message for each in run_ranks(2, differ_in, option, may_fail=True))


def lack_handler():
    handlers = [] if rank() == 1 else [PipelineHandler(roll_call_timeout=1)]
    trainer_for(DataLoader(Dataset(records(8), Sample())), *handlers).run()


def test_the_roll_call_names_a_rank_without_the_handler():
    first, _, third = run_ranks(3, lack_handler, may_fail=True)
    assert "rank 1 did not answer the roll call" in first.message
    assert "local=True" in first.message
    assert third.kind == "EpochwiseError" or "Connection" in third.message or "recv" in third.message


def stop_in_each_way():
    results = {}
    cases = {
        "one rank": (Events.ITERATION_COMPLETED(once=2), "terminate", [1]),
        "all ranks": (Events.ITERATION_COMPLETED(once=2), "terminate", [0, 1]),
        "last step": (Events.ITERATION_COMPLETED(once=5), "terminate", [0]),
        "before the last step": (Events.ITERATION_COMPLETED(once=4), "terminate", [0]),
        "end of epoch": (Events.EPOCH_COMPLETED(once=2), "terminate", [0]),
        "start of epoch": (Events.EPOCH_STARTED(once=2), "terminate", [1]),
        "epoch, one rank": (Events.ITERATION_COMPLETED(once=2), "terminate_epoch", [1]),
        "epoch, all ranks": (Events.ITERATION_COMPLETED(once=2), "terminate_epoch", [0, 1]),
    }
    for name, (event, method, who) in cases.items():
        trainer = trainer_for(DataLoader(Dataset(records(9), Sample())), PipelineHandler())
        if rank() in who:
            trainer.add_event_handler(event, lambda engine, method=method: getattr(engine, method)())
        ended = reports(trainer)
        trainer.run()
        results[name] = trainer.state.iteration, len(ended), weights(trainer.network).tolist()
    return results


def test_terminate_on_one_rank_stops_all_at_the_same_step():
    first, second = run_ranks(2, stop_in_each_way)
    assert first == second
    assert {name: found[:2] for name, found in first.items()} == {
        "one rank": (3, 0),
        "all ranks": (2, 0),
        "last step": (5, 0),
        "before the last step": (5, 0),
        "end of epoch": (10, 2),
        "start of epoch": (5, 1),
        "epoch, one rank": (13, 3),
        "epoch, all ranks": (12, 3),
    }


def stop_early():
    loader = DataLoader(Dataset(records(5), Sample()))
    trainer = trainer_for(loader, PipelineHandler(), epochs=9)
    metric = {"mae": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
    stopper = [EarlyStopHandler(2, lambda engine: 0.0, trainer)] if rank() == 0 else []
    evaluator = SupervisedEvaluator(
        "cpu", loader, trainer.network, key_val_metric=metric, val_handlers=[PipelineHandler(), *stopper]
    )
    ValidationHandler(1, evaluator).attach(trainer)
    trainer.run()
    if rank() == 1:
        evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: evaluator.terminate())
    ended = reports(evaluator)
    evaluator.run()
    return trainer.state.epoch, ended


def test_early_stopping_on_rank_0_and_terminating_an_evaluator():
    assert run_ranks(2, stop_early) == [(3, [])] * 2


def unreadable(record):
    if record["id"] == 5:
        raise FileNotFoundError("no such scan")
    return Sample()(record)


def fail_to_load(workers, uneven):
    loader = DataLoader(Dataset(records(400), unreadable), num_workers=workers)
    if uneven == "exact":
        trainer_for(loader, PipelineHandler()).run()
    engine = echo(PipelineHandler(uneven="free"))
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(0.2))
    engine.run(loader)


@pytest.mark.parametrize(("workers", "uneven"), [(0, "exact"), (2, "exact"), (0, "free")])
def test_a_failing_record_is_named_on_all_ranks_and_keeps_its_cause(workers, uneven):
    other, failed = run_ranks(2, fail_to_load, workers, uneven, may_fail=True, seconds=20)
    assert "record 5, {'id': 5}, failed. FileNotFoundError: no such scan" in failed.message
    assert failed.causes[-1] == "FileNotFoundError('no such scan')"
    assert "in unreadable" in failed.traceback
    assert other.message == f"Stopped because rank 1 failed. {failed.message}"


def fail_in_step(folder, how):
    def fail():
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else 1 / 0

    loader = DataLoader(Dataset(records(40), Sample()), num_workers=1, persistent_workers=True)
    trainer = trainer_for(loader, PipelineHandler())
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), fail)
    if how == "swallow" and rank() == 1:
        trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)
    try:
        trainer.run()
    finally:
        (folder / str(rank())).touch()
        while not (folder / "0").exists():  # the failed rank lives on, so its exit is not what frees the other
            time.sleep(0.05)


def swallow_on_all_ranks(terminates):
    trainer = trainer_for(DataLoader(Dataset(records(8), Sample())), PipelineHandler())
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: 1 / 0)
    trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: terminates and engine.terminate())
    return outcome(trainer.run)[1]


@pytest.mark.parametrize("terminates", [False, True])
def test_a_run_that_ends_at_a_swallowed_error_says_so_unless_the_handler_has_ended_it(terminates):
    for warnings in run_ranks(2, swallow_on_all_ranks, terminates):
        assert ["the run ends here" in each for each in warnings] == [True] * (not terminates)


@pytest.mark.parametrize("how", ["raise", "swallow", "kill"])
def test_a_failing_step_frees_a_rank_that_waits_inside_ddp(tmp_path, how):
    other, failed = run_ranks(2, fail_in_step, tmp_path, how, may_fail=True, seconds=30)
    if how == "raise":
        assert failed.kind == "ZeroDivisionError"
        assert other.message == "Stopped because rank 1 failed. ZeroDivisionError: division by zero"
    else:
        assert failed is None
        assert other.kind in ("EpochwiseError", "RuntimeError")


def empty_everywhere():
    trainer_for(DataLoader(Stream(list, Sample())), PipelineHandler()).run()


def test_a_pass_that_is_empty_on_all_ranks_is_an_error():
    assert all("empty on all ranks" in each.message for each in run_ranks(2, empty_everywhere, may_fail=True))


def build_before_the_group():
    engine = echo(PipelineHandler(uneven="free"))
    loader, seen = DataLoader(Stream(range(5)), num_workers=1), watch(engine)
    index = int(os.environ["RANK"])
    for _ in range(2):  # and again in a group that takes the place of the first
        join_group()
        engine.run(loader)
        dist.barrier()
        dist.destroy_process_group()
        os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
    return index, [flat(epoch) for epoch in seen]


def test_loader_and_engine_may_be_built_before_the_group():
    assert run_ranks(2, build_before_the_group, group=False) == [(0, [[0, 2, 4]] * 2), (1, [[1, 3]] * 2)]


def meet_in_a_used_store():
    with pytest.raises(EpochwiseError, match="empty"):
        echo(PipelineHandler(network=model())).run([])
    dist.barrier()
    roll_call._roll_calls.clear()  # as in the fresh processes of a restarted job
    time.sleep(0.3 * rank())
    return echo(PipelineHandler(uneven="free")).run(range(5)).data_report["records"]


def test_what_a_dead_attempt_left_in_the_store_does_no_harm():
    assert run_ranks(2, meet_in_a_used_store) == [5, 5]
