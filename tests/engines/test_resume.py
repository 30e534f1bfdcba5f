"""A run that is stopped and resumed ends as one that was not."""

import warnings

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, LinearCyclicalScheduler
from monai.data import DataLoader, Dataset, ThreadDataLoader
from monai.handlers import CheckpointLoader, CheckpointSaver, LrScheduleHandler, MeanAbsoluteError

from epochwise import EpochHandler, EpochwiseError, PipelineHandler, Stream
from support.ranks import rank, run_ranks, world
from support.toys import (
    Log,
    Numbers,
    Sample,
    augmented,
    echo,
    flat,
    gap,
    logged,
    needs_accumulation,
    records,
    reports,
    resume,
    through_a_file,
    trainer_for,
    watch,
    weights,
)

LENGTHS = [7, 3, 9, 5, 6, 8]


def varying(epoch):
    return iter(records(LENGTHS[epoch - 1]))


class Samples(Numbers):
    def __iter__(self):
        return ({"id": number} | Sample()({"id": number}) for number in super().__iter__())


SOURCES = {
    "stream": lambda batch: DataLoader(Stream(varying, augmented(), shuffle=4), batch_size=batch),
    "persistent": lambda batch: DataLoader(
        Stream(varying, augmented(), shuffle=4), batch_size=batch, num_workers=2, persistent_workers=True
    ),
    "map": lambda batch: DataLoader(Dataset(records(7), augmented()), batch_size=batch, shuffle=True),
    "indexed": lambda batch: DataLoader(Stream(range(7), [lambda index: {"id": index}, augmented()]), batch_size=batch),
    "opaque": lambda batch: DataLoader(Samples(7), batch_size=batch),
    "opaque with workers": lambda batch: DataLoader(Samples(7), batch_size=batch, num_workers=2),
    "repeats": lambda batch: ThreadDataLoader(Dataset(records(3), Sample()), repeats=2, batch_size=batch),
}


def train(source, checkpoint=None, batch=2, epochs=3, seed=0, **options):
    """Train to the end. Returns the weights, the records, and each checkpoint with the records before it."""
    torch.manual_seed(seed)
    metric = {"mae": MeanAbsoluteError(output_transform=lambda output: (output["pred"], output["label"]))}
    trainer = trainer_for(SOURCES[source](batch), PipelineHandler(), epochs=epochs, key_train_metric=metric, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
    LrScheduleHandler(scheduler, print_lr=False).attach(trainer)
    parts = {"trainer": trainer, "network": trainer.network, "optimizer": trainer.optimizer, "scheduler": scheduler}
    seen, saved = watch(trainer), []

    def save(state, *_):
        saved.append((through_a_file(state), flat(flat(seen))))

    moments = Events.EPOCH_STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
    if rank() == 0:
        trainer.add_event_handler(moments, Checkpoint(parts, save, n_saved=None))
    if checkpoint is not None:
        trainer.add_event_handler(Events.STARTED, lambda: Checkpoint.load_objects(parts, through_a_file(checkpoint)))
    found = reports(trainer)
    trainer.run()
    return (
        weights(trainer.network),
        flat(flat(seen)),
        saved,
        [report["records"] for report in found],
        trainer.state.iteration,
    )


@pytest.mark.filterwarnings("ignore:epochwise. With ThreadDataLoader", "ignore:Detected call")
@pytest.mark.parametrize(
    ("source", "options"),
    [*((name, {}) for name in SOURCES), ("stream", {"epoch_length": 3}), ("map", {"epoch_length": 6})],
)
def test_resume_from_every_moment(source, options):
    expected, order, saved, counts, steps = train(source, **options)
    assert len(saved) == steps + 6
    for checkpoint, before in saved[:: 3 if SOURCES[source](2).num_workers else 1]:  # Starting workers is slow.
        found, after, _, later_counts, later_steps = train(source, checkpoint, seed=99, **options)
        assert before + after == order
        assert torch.equal(found, expected)
        assert later_counts == counts[len(counts) - len(later_counts) :]
        assert later_steps == steps


def test_resume_twice_within_one_epoch():
    expected, order, saved, _, _ = train("stream")
    checkpoint, before = saved[1]
    checkpoint, between = train("stream", checkpoint)[2][2]
    found, after, *_ = train("stream", checkpoint)
    assert (len(before), len(between), before + between + after) == (2, 4, order)
    assert torch.equal(found, expected)


@needs_accumulation
def test_a_checkpoint_inside_an_accumulation_window_goes_back_to_its_start():
    expected, _, saved, _, _ = train("stream", accumulation_steps=3)
    assert [checkpoint["trainer"]["iteration"] for checkpoint, _ in saved[:6]] == [0, 0, 0, 3, 4, 4]
    for checkpoint, _ in saved:
        assert torch.equal(train("stream", checkpoint, accumulation_steps=3)[0], expected)


def resume_each(source, checkpoints, global_batch):
    return [train(source, checkpoint, global_batch // world(), seed=rank())[:2] for checkpoint in checkpoints]


@pytest.mark.parametrize(("first", "later"), [("stream", "persistent"), ("map", "map"), ("opaque", "opaque")])
def test_resume_on_another_number_of_ranks_and_workers(first, later):
    (expected, _, saved, _, _), _ = run_ranks(2, train, first, batch=3)
    _, order, saved_alone, _, _ = train(first, batch=6)
    checkpoints = [checkpoint for checkpoint, _ in saved[1::4]]
    assert all(gap(found, expected) < 1e-9 for found, _ in flat(run_ranks(3, resume_each, later, checkpoints, 6)))
    with_other_batches = zip(*run_ranks(2, resume_each, later, checkpoints, 4))
    for by_rank, (_, before) in zip(with_other_batches, saved_alone[1::4], strict=True):
        assert sorted(before + flat(after for _, after in by_rank)) == sorted(order)


def train_presharded(checkpoint=None):
    engine = echo(PipelineHandler(presharded=True, network=torch.nn.Identity(), seed=0))
    seen, saved = watch(engine), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: saved.append((engine.state_dict(), flat(flat(seen)))))
    if checkpoint is not None:
        engine.load_state_dict(checkpoint)
    own = range(10 * rank(), 10 * rank() + [9, 3, 1][rank()])
    engine.run(DataLoader(Stream(lambda: own, shuffle=3), batch_size=2), max_epochs=2)
    return flat(flat(seen)), saved


def resume_presharded(checkpoints):
    return [train_presharded(checkpoint)[0] for checkpoint in checkpoints]


def test_presharded_ranks_resume_in_the_same_layout_only():
    whole = run_ranks(2, train_presharded)
    checkpoints = [checkpoint for checkpoint, _ in whole[0][1]]
    assert checkpoints == [checkpoint for checkpoint, _ in whole[1][1]]
    for (order, saved), resumed in zip(whole, run_ranks(2, resume_presharded, checkpoints)):
        assert [before + after for (_, before), after in zip(saved, resumed)] == [order] * 10
    for failure in run_ranks(3, train_presharded, checkpoints[1], may_fail=True):
        assert "number of ranks has changed since the checkpoint: it was 2, and now it is 3" in failure.message


def stop_at(iteration, data, handler, epochs=2):
    engine = echo(handler) if handler else echo()
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=iteration), lambda: engine.terminate())
    engine.run(data, max_epochs=epochs)
    return through_a_file(engine.state_dict())


class Touchy:
    """A sequence that notes what is fetched from it."""

    def __init__(self):
        self.fetched = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.fetched.append(index)
        return {"id": index}


def test_skipped_records_are_not_loaded_and_an_indexable_source_seeks(log):
    for make in (Touchy, lambda: lambda: records(10)):
        checkpoint = stop_at(4, DataLoader(Stream(make()), batch_size=2), PipelineHandler(), epochs=2)
        checkpoint["max_epochs"], source = 1, make()
        assert resume(checkpoint, DataLoader(Stream(source, Log(log)), batch_size=2), PipelineHandler()) == [[[8, 9]]]
        assert getattr(source, "fetched", [8, 9]) == [8, 9]
    assert logged(log) == [8, 8, 9, 9]


def test_a_checkpoint_from_before_the_first_step_keeps_its_seed():
    engine, saved = echo(PipelineHandler()), []
    seen = watch(engine)
    engine.add_event_handler(Events.EPOCH_STARTED(once=1), lambda: saved.append(engine.state_dict()))
    engine.run(Stream(range(9), shuffle=9), max_epochs=2)
    torch.manual_seed(8)
    assert resume(saved[0], Stream(range(9), shuffle=9), PipelineHandler()) == seen


@pytest.mark.filterwarnings("error:epochwise")
def test_data_that_a_handler_sets_after_a_resume_is_no_changed_source():
    first = echo(PipelineHandler())
    first.run(Stream(range(4), shuffle=3))
    engine = echo(PipelineHandler())
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: engine.set_data(Stream([7, 8])))
    seen = watch(engine)
    engine.load_state_dict(first.state_dict() | {"max_epochs": 2})
    engine.run(Stream(range(4), shuffle=3))
    assert seen == [[7, 8]]


def test_restart_gives_the_data_of_a_later_epoch():
    def passes(engine):
        return lambda: iter([10 * engine.state.epoch + item for item in range(3)])

    engine = Engine(lambda engine, batch: batch)
    checkpoint = stop_at(4, iter([10, 11, 12]), EpochHandler(lambda: iter([20, 21, 22])), epochs=3)
    EpochHandler(passes(engine)).attach(engine)
    seen = watch(engine)
    engine.load_state_dict(checkpoint)
    engine.run(iter([10, 11, 12]))
    assert seen == [[21, 22], [30, 31, 32]]


def test_an_epoch_handler_alone_resumes_a_samplers_own_order():
    def loader():
        return DataLoader(range(9), batch_size=2, shuffle=True)

    whole = resume({"iteration": 0, "epoch_length": None, "max_epochs": 2}, loader(), EpochHandler())
    torch.manual_seed(0)
    checkpoint = stop_at(2, loader(), EpochHandler())
    torch.manual_seed(5)
    assert resume(checkpoint, loader(), EpochHandler()) == [whole[0][2:], whole[1]]


def test_monais_saver_and_loader_redo_a_step_that_raised(tmp_path):
    def run(*, fail, load=False):
        trainer = trainer_for(SOURCES["stream"](2), PipelineHandler(seed=1))
        parts = {"trainer": trainer, "network": trainer.network, "optimizer": trainer.optimizer}
        CheckpointSaver(str(tmp_path), parts, save_final=True, final_filename="last.pt").attach(trainer)
        if load:
            CheckpointLoader(str(tmp_path / "last.pt"), parts).attach(trainer)
        loss = trainer.loss_function
        trainer.loss_function = lambda *pair: 1 / 0 if trainer.state.iteration == fail else loss(*pair)
        trainer.run()
        return weights(trainer.network)

    expected = run(fail=None)
    for step in (1, 4, 5, 8):
        with pytest.raises(ZeroDivisionError):
            run(fail=step)
        assert torch.equal(run(fail=None, load=True), expected)


def test_ignites_scheduler_on_epoch_started_does_not_step_twice(tmp_path):
    def run(checkpoint=None):
        engine, optimizer = echo(PipelineHandler()), torch.optim.SGD([torch.zeros(1)], 1.0)
        scheduler, rates = LinearCyclicalScheduler(optimizer, "lr", 1.0, 0.0, 8), []
        engine.add_event_handler(Events.EPOCH_STARTED, scheduler)
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: rates.append(optimizer.param_groups[0]["lr"]))
        parts = {"engine": engine, "optimizer": optimizer, "scheduler": scheduler}
        engine.add_event_handler(
            Events.ITERATION_COMPLETED(once=3), Checkpoint(parts, DiskSaver(tmp_path, require_empty=False))
        )
        if checkpoint:
            Checkpoint.load_objects(parts, checkpoint)
        engine.run([1, 2], max_epochs=3)
        return rates

    assert run()[3:] == run(tmp_path / "checkpoint_3.pt") == [0.75, 0.5, 0.5]


def test_stock_checkpoints_load_with_a_warning_only_where_the_position_is_unknown():
    data = [1, 2, 3]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert resume(stop_at(3, data, None), data, PipelineHandler()) == [data]
    for iteration, source, epochs in ((4, data, 1), (2, iter(data), 2)):
        with pytest.warns(UserWarning, match="position within epoch . is unknown"):
            assert resume(stop_at(iteration, source, None), data, PipelineHandler()) == [data] * epochs


def test_our_checkpoints_load_into_a_stock_engine():
    for checkpoint, _ in train("stream")[2]:
        engine, state = echo(), checkpoint["trainer"]
        engine.load_state_dict(state)
        assert engine.state.iteration == state["iteration"]
        assert engine.state.epoch <= state["epochwise"]["epoch"]


@pytest.mark.parametrize(
    ("source", "shuffle", "seed", "message"),
    [
        (range(10), 4, 2, "seed has changed since the checkpoint: it was 1, and now it is 2"),
        (range(10), 5, 1, "shuffle size has changed since the checkpoint: it was 4, and now it is 5"),
        (range(12), 4, 1, "length has changed since the checkpoint: it was 10, and now it is 12"),
        (range(1, 11), 4, None, "source has changed .* 3 records with the fingerprint 0x.* 3 records with the fing"),
    ],
)
def test_what_has_changed_is_shown(source, shuffle, seed, message):
    checkpoint = stop_at(3, Stream(range(10), shuffle=4), PipelineHandler(seed=1))
    with pytest.raises(EpochwiseError, match=message):
        resume(checkpoint, Stream(source, shuffle=shuffle), PipelineHandler(seed=seed))


def test_a_newer_or_damaged_position_is_refused_and_changes_nothing():
    checkpoint, engine = stop_at(3, range(10), PipelineHandler()), echo(PipelineHandler())
    with pytest.raises(ValueError, match=r"has format 7, but this epochwise reads up to format 4"):
        engine.load_state_dict(checkpoint | {"epochwise": checkpoint["epochwise"] | {"format": 7}})
    with pytest.raises(ValueError, match="damaged"):
        engine.load_state_dict(checkpoint | {"epochwise": {"format": 1}})
    assert engine.state.iteration == 0


def load_on_first_rank_only(checkpoint):
    engine = echo(PipelineHandler(network=torch.nn.Identity()))
    if rank() == 0:
        engine.load_state_dict(checkpoint)
    engine.run(range(10), max_epochs=2)


def test_a_checkpoint_that_only_one_rank_loads_is_an_error():
    failures = run_ranks(2, load_on_first_rank_only, stop_at(3, range(10), PipelineHandler()), may_fail=True)
    assert all("load the same checkpoint on all of them" in each.message for each in failures)


def test_at_the_end_of_an_epoch_the_data_may_grow_but_the_shuffle_size_must_stay():
    checkpoint = echo(PipelineHandler())
    checkpoint.run(Stream(range(4), shuffle=3))
    checkpoint = checkpoint.state_dict() | {"max_epochs": 2}
    with pytest.warns(UserWarning, match="length has changed since the checkpoint: it was 4, and now it is 6"):
        assert sorted(flat(resume(checkpoint, Stream(range(6), shuffle=3), PipelineHandler()))) == list(range(6))
    with pytest.raises(
        EpochwiseError, match="shuffle size has changed since the checkpoint: it was 3, and now it is 2"
    ):
        resume(checkpoint, Stream(range(4), shuffle=2), PipelineHandler())


def pad_after_a_resume():
    def last_batch(dataset, checkpoint=None):
        engine, saved = echo(PipelineHandler(uneven="pad")), []
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: saved.append(engine.state_dict()))
        if checkpoint:
            engine.load_state_dict(checkpoint)
        return engine.run(DataLoader(dataset, batch_size=2), max_epochs=1).output.tolist(), saved

    return [last_batch(each, last_batch(each)[1][0])[0] for each in (Stream(range(7)), Numbers(7))]


def test_padding_repeats_the_same_records_after_a_resume():
    assert run_ranks(2, pad_after_a_resume) == [[[4, 6]] * 2, [[5, 0]] * 2]
