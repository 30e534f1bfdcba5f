"""`prepare`: a loop with no engine ends as a trainer with the handler does."""

import contextlib
import gc
import logging
import math
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events
from monai.data import CacheDataset, DataLoader, Dataset
from monai.metrics import DiceMetric

from epochwise import EpochwiseError, PipelineHandler, Stream, prepare, steps_per_epoch
from support.ranks import rank, run_ranks, world
from support.toys import (
    Log,
    Numbers,
    Sample,
    adam,
    augmented,
    chunks,
    echo,
    flat,
    gap,
    logged,
    model,
    plain,
    plain_loop,
    records,
    samples_for,
    through_a_file,
    trainer_for,
    weights,
    wrapped,
)

LENGTHS = [13, 2, 7]


def loader_of(kind, workers=0):
    if kind == "stream":
        dataset = Stream(lambda epoch: iter(records(LENGTHS[epoch - 1])), augmented(), shuffle=8)
        return DataLoader(dataset, batch_size=6 // world(), num_workers=workers)
    return DataLoader(Dataset(records(13), augmented()), batch_size=6 // world(), num_workers=workers, shuffle=True)


def loss_of(network, batch):
    return torch.nn.functional.mse_loss(network(batch["image"]), batch["label"])


def take_step(network, optimizer, batch):
    optimizer.zero_grad()
    loss_of(network, batch).backward()
    optimizer.step()


def train(kind, workers=0, checkpoint=None, **options):
    """The weights, and a checkpoint from each step and from each epoch's end."""
    network = wrapped(model())
    optimizer, saved = adam(network), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with prepare(loader_of(kind, workers), network=network, seed=None if checkpoint else 3, **options) as loader:
        parts = [loader, getattr(network, "module", network), optimizer, scheduler]
        for part, state in zip(parts, checkpoint or ()):
            part.load_state_dict(through_a_file(state))
        for _ in loader.epochs(3):
            for batch in loader:
                take_step(network, optimizer, batch)
                saved += [through_a_file([part.state_dict() for part in parts])] if rank() == 0 else []
            scheduler.step()
            saved += [through_a_file([part.state_dict() for part in parts])]
    return weights(network), saved


def train_with_an_engine(kind, **options):
    trainer = trainer_for(loader_of(kind), PipelineHandler(seed=3, **options))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    trainer.run()
    return weights(trainer.network)


CASES = [("stream", 0, {}), ("stream", 2, {"cache": True}), ("map", 1, {}), ("map", 0, {"epoch_length": 2})]


def train_each_case():
    return [train(kind, workers, **options)[0] for kind, workers, options in CASES]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_loop_ends_with_the_weights_of_a_trainer(count):
    expected = [train_with_an_engine(kind, **options) for kind, _, options in CASES]
    for found in run_ranks(count, train_each_case):
        assert max(map(gap, found, expected)) < 1e-9


def resume_each(kind, checkpoints):
    return [train(kind, 0, checkpoint)[0] for checkpoint in checkpoints]


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("kind", ["stream", "map"])
def test_resume_from_every_step_on_another_layout(kind):
    (expected, saved), _ = run_ranks(2, train, kind, 1)
    assert len(saved) == 3 + (6 if kind == "stream" else 9)
    for found in (*resume_each(kind, saved), *flat(run_ranks(3, resume_each, kind, saved))):
        assert gap(found, expected) < 1e-9


def test_epochs_are_those_that_are_left():
    loader = prepare(range(2))
    assert list(loader.epochs(3)) == [1, 2, 3]
    saved = [loader.state_dict() for _ in loader] + [loader.state_dict()]
    found = []
    for state in saved:
        loader.load_state_dict(state)
        found.append([(epoch, list(loader)) for epoch in loader.epochs(2)])
    assert found == [[(1, [1]), (2, [0, 1])], [(1, []), (2, [0, 1])], [(2, [0, 1])]]


def lengths():
    found = []
    own = range([9, 0, 4][rank()])
    for data, options in (
        (DataLoader(range(13), batch_size=2, shuffle=True), {}),
        (DataLoader(range(13), batch_size=2, drop_last=True), {}),
        (DataLoader(range(13), batch_size=2), {"uneven": "drop"}),
        (DataLoader(range(13), batch_size=2), {"uneven": "free"}),
        (DataLoader(range(13), batch_size=2), {"epoch_length": 5}),
        (DataLoader(own, batch_size=2), {"presharded": True}),
    ):
        loader = prepare(data, network=model(), **options)
        found.append((len(loader), steps_per_epoch(data, **options), sum(1 for _ in loader)))
    return found


def test_len_and_steps_per_epoch_are_the_steps_that_run():
    for index, found in enumerate(run_ranks(3, lengths)):
        assert found == [(steps,) * 3 for steps in (3, 2, 2, 3 - (index > 0), 5, 5)]
    assert steps_per_epoch(DataLoader(Numbers(3))) is None
    with pytest.raises(TypeError, match="epoch_length="):
        len(prepare(DataLoader(Numbers(3))))


def break_out(who, at):
    network = wrapped(model())
    optimizer, seen, counted = adam(network), [], []
    loader = prepare(DataLoader(Dataset(records(7), Sample()), num_workers=1), network=network)
    for epoch in loader.epochs(2):
        for step, batch in enumerate(loader, 1):
            take_step(network, optimizer, batch)
            seen += [] if loader.filler else plain(batch)
            if epoch == 1 and step == at and rank() in who:
                break
        dist.barrier()
        counted.append(loader.report["records"])
    return weights(network), seen, counted


def break_in_each_way():
    return [break_out(who, at) for who in ([0], [1], [0, 1]) for at in (2, 4)]


def test_break_on_one_rank_or_on_all_ends_the_epoch_at_that_step():
    for (first, second), at in zip(zip(*run_ranks(2, break_in_each_way)), (2, 4) * 3):
        steps = chunks(range(7), 2)
        assert gap(first[0], plain_loop(samples_for([steps[:at], steps]))) < 1e-9
        assert sorted(first[1] + second[1]) == sorted([*flat(steps[:at]), *range(7)])
        assert first[2] == second[2] == [len(flat(steps[:at])), 7]


def break_before_the_forward_pass(who):
    network = wrapped(model())
    with prepare(DataLoader(Dataset(records(9), Sample())), network=network) as loader:
        for _ in range(2):
            for step, batch in enumerate(loader):
                if step == 2 and rank() in who:
                    break
                loss_of(network, batch).backward()
    return loader.report["records"]


def test_a_break_before_the_forward_pass_is_an_error_unless_all_ranks_do_it():
    assert run_ranks(2, break_before_the_forward_pass, [0, 1]) == [6, 6]
    for failure in run_ranks(2, break_before_the_forward_pass, [1], may_fail=True, seconds=30):
        assert "rank 0: stuck in DDP" in failure.message
        assert "Break on all ranks" in failure.message


def fail_in_the_body(when, guarded):
    network = wrapped(model())
    loader = prepare(DataLoader(Dataset(records(9), Sample()), num_workers=1), network=network)
    with loader if guarded else contextlib.nullcontext():
        for step, batch in enumerate(loader):
            loss = loss_of(network, batch)
            1 / (not (rank() == 1 and step == 1 and when == "before"))
            loss.backward()
            1 / (not (rank() == 1 and step == 1 and when == "after"))


@pytest.mark.parametrize("when", ["before", "after"])
def test_under_with_an_error_in_the_body_reaches_the_other_ranks(when):
    other, failed = run_ranks(2, fail_in_the_body, when, True, may_fail=True, seconds=30)
    assert failed.kind == "ZeroDivisionError"
    assert other.message == "Stopped because rank 1 failed. ZeroDivisionError: division by zero"


def test_without_with_an_error_is_no_hang():
    assert run_ranks(2, fail_in_the_body, "before", False, may_fail=True, seconds=30)[1].kind == "ZeroDivisionError"


def masks(record):
    generator = torch.Generator().manual_seed(record["id"])
    return record | {name: (torch.rand(2, 8, 8, generator=generator) > 0.5).float() for name in ("pred", "label")}


def evaluate(counts):
    network, results = wrapped(model(norm=True)), []
    training = prepare(DataLoader(Dataset(records(6), Sample()), batch_size=2), network=network)
    for batch in training:
        loss_of(network, batch).backward()
    for count in counts:
        loader = prepare(DataLoader(Dataset(records(count), [Sample(), masks]), batch_size=2), uneven="free")
        dice, ids = DiceMetric(reduction="none"), []
        for batch in loader:
            with torch.no_grad():
                network.eval()(batch["image"])
            dice(batch["pred"], batch["label"])
            ids += plain(batch)
        results.append((loader.gather(ids), loader.gather(dice).aggregate()))
    with pytest.raises(EpochwiseError, match=r"has had . records and gives 9 values"):
        loader.gather([0] * 9)
    return results


def test_gather_gives_every_rank_the_values_and_the_metric_of_one_process():
    for results in run_ranks(3, evaluate, [11, 2]):
        for (ids, scores), count in zip(results, (11, 2), strict=True):
            dice = DiceMetric(reduction="none")
            for case in map(masks, records(count)):
                dice(case["pred"][None], case["label"][None])
            assert ids == list(range(count))
            assert torch.equal(scores, dice.aggregate())


def accumulate_with_a_scaler(log):
    network = wrapped(model())
    optimizer, scaler = adam(network), torch.amp.GradScaler("cpu")
    dataset = CacheDataset(records(13), [Log(log), Sample()], runtime_cache=True)
    loader = prepare(DataLoader(dataset, batch_size=2, num_workers=1), network=network)
    for _ in range(2):
        for step, batch in enumerate(loader, 1):
            steps_now = step % 2 == 0 or step == len(loader)
            with contextlib.nullcontext() if steps_now else network.no_sync():
                scaler.scale(loss_of(network, batch) / 2).backward()
            if steps_now:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return weights(network), loader.report["cache_hits"], loader.batch_size


def test_a_scaler_no_sync_and_a_runtime_cache(log):
    expected = plain_loop(samples_for([chunks(range(13), 4)] * 2), window=2)
    for found, hits, batch_size in run_ranks(2, accumulate_with_a_scaler, log):
        assert (gap(found, expected) < 1e-9, hits, batch_size) == (True, 13, 2)
    assert logged(log) == list(range(13))


def test_a_cell_that_prepares_its_loader_can_run_again(tmp_path):
    loader, seen = DataLoader(range(4)), []
    for stop_at in (2, None):
        loader = prepare(loader, seed=0)
        loader.resume(tmp_path, every=1, parts={"seen": seen})
        with contextlib.suppress(KeyboardInterrupt):
            for _ in loader.epochs(1):
                for batch in loader:
                    if batch.item() == stop_at:
                        raise KeyboardInterrupt
                    seen.append(batch.item())
    loader.close()
    assert seen == [0, 1, 2, 3]


def leave_the_epochs_on_rank_0():
    loader = prepare(DataLoader(range(6)), network=model())
    for _ in range(1 + rank()):
        list(loader)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_rank_that_leaves_the_epochs_alone_is_named(ranks):
    _, *others = run_ranks(ranks, leave_the_epochs_on_rank_0, may_fail=True)
    assert all("Lost contact with rank 0" in each.message for each in others)


def count_objects_while_logging():
    loader, counts = prepare(DataLoader(range(5)), network=model()), []
    for _ in range(60):
        for batch in loader:
            float(loader.step_loss(batch.double().mean()))
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts[-1] - counts[19]


def test_a_long_job_that_logs_its_loss_does_not_grow():
    assert all(growth < 20 for growth in run_ranks(2, count_objects_while_logging))


def hear_of_fillers(logs):
    heard = []
    logging.getLogger("epochwise").addFilter(lambda entry: heard.append(entry.getMessage()))
    loader = prepare(DataLoader(range(5)), network=model())
    for _ in range(2):
        for _ in loader:
            if logs:
                loader.step_loss(1.0)
    return ["use loader.step_loss" in text for text in heard]


def test_a_loop_with_a_filler_is_told_once_how_to_log_its_loss():
    assert run_ranks(2, hear_of_fillers, False) == [[True], []]
    assert run_ranks(2, hear_of_fillers, True) == [[], []]


def test_on_several_ranks_it_needs_a_network_or_a_policy():
    for failure in run_ranks(2, prepare, [1], may_fail=True):
        assert "network=" in failure.message
        assert "uneven=" in failure.message


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: prepare(3), "must be a DataLoader or another iterable"),
        (lambda: prepare([1], shuffle=True), "those of PipelineHandler, got shuffle"),
        (lambda: prepare([1]).load_state_dict({"epoch": 1}), r"what state_dict\(\) returned"),
        (lambda: prepare([1]).epochs(math.inf), "whole number"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def run_a_loop(loader):
    prepared = prepare(loader)
    list(prepared)
    return prepared


def run_a_plain_engine(loader):
    engine = echo(PipelineHandler())
    engine.run(loader)
    return engine


def run_a_trainer(loader):
    trainer = trainer_for(loader, PipelineHandler())
    trainer.run()
    return trainer


@pytest.mark.parametrize("run", [run_a_loop, run_a_plain_engine, run_a_trainer])
def test_del_ends_the_workers_without_a_collection(no_collector, run):
    run(DataLoader(Dataset(records(1), Sample())))  # torch's first optimizer imports modules, which keeps frames
    before = set(psutil.Process().children())
    owner = run(DataLoader(Dataset(records(4), Sample()), num_workers=2, persistent_workers=True))
    assert len(set(psutil.Process().children()) - before) == 2
    freed = weakref.ref(owner)
    del owner
    assert freed() is None
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    "make", [lambda load: Dataset(range(9), load), lambda load: Stream.from_shards([9], range, load)]
)
def test_a_closed_pass_holds_no_batch(no_collector, make):
    alive = weakref.WeakSet()

    def collate(items):
        alive.add(batch := torch.stack(items))
        return batch

    loader = DataLoader(make(torch.tensor), collate_fn=collate)
    engine, counts = echo(PipelineHandler()), []
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: engine.terminate_epoch())
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: counts.append(len(alive)))
    engine.run(loader, max_epochs=3)
    assert counts == [1] * 3, "the engine's own state.batch"
    engine.state.batch = engine.state.output = None
    prepared = prepare(loader)
    for _ in prepared:
        break
    del _
    assert len(alive) == 0
