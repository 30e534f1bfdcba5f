"""Each epoch is one whole pass, and Ignite's controls keep their meaning. One process."""

import io
import itertools
import json
import re

import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, Events
from ignite.handlers import ProgressBar
from monai.data import CSVIterableDataset, DataLoader, IterableDataset
from monai.engines import SupervisedEvaluator
from monai.handlers import MeanAbsoluteError, StatsHandler, from_engine

from epochwise import CacheHandler, EpochHandler, EpochwiseError, PipelineHandler, ShardHandler, StallHandler, Stream
from support.toys import (
    Numbers,
    Sample,
    chunks,
    echo,
    flat,
    gap,
    model,
    needs_accumulation,
    needs_max_iters,
    plain_loop,
    records,
    reports,
    samples_for,
    trainer_for,
    watch,
    weights,
)

LENGTHS = [10, 2, 15, 1]


def uneven_passes(lengths=LENGTHS):
    passes = ((number * 100 + item for item in range(length)) for number, length in enumerate(lengths))
    expected = [[number * 100 + item for item in range(length)] for number, length in enumerate(lengths)]
    return (lambda: iter(list(next(passes)))), expected


class StopsOnce:
    def __init__(self, count):
        self.left = list(range(count))
        self.stopped = False

    def __iter__(self):
        return self

    def __next__(self):
        assert not self.stopped, "read after its end"
        if not self.left:
            self.stopped = True
            raise StopIteration
        return self.left.pop(0)


class Rewinds(StopsOnce):
    def __iter__(self):
        self.__init__(3)
        return self


@pytest.mark.parametrize("handler", [EpochHandler, PipelineHandler])
@pytest.mark.parametrize("legacy_loop", [False, True])
def test_passes_of_different_lengths(handler, legacy_loop):
    restart, expected = uneven_passes()
    engine = echo(handler(restart))
    engine.interrupt_resume_enabled = not legacy_loop
    seen, found, ends = watch(engine), reports(engine), []
    engine.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: ends.append((engine.state.output, engine.state.epoch_length))
    )
    state = engine.run(restart(), max_epochs=4)
    assert seen == expected
    assert ends == [(items[-1], len(items)) for items in expected]
    assert (state.epoch, state.iteration) == (4, 28)
    assert [report["records"] for report in json.loads(json.dumps(found))] == LENGTHS
    assert list(found[0]) == [
        "records",
        "steps",
        "fillers",
        "dropped",
        "wait_seconds",
        "cache_hits",
        "cache_misses",
        "skipped",
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_any_iterable_dataset(workers):
    engine = echo(EpochHandler())
    seen = watch(engine)
    engine.run(DataLoader(Numbers(7), batch_size=2, num_workers=workers), max_epochs=3)
    assert [sorted(flat(epoch)) for epoch in seen] == [list(range(7))] * 3


def test_csv_dataset_feeds_every_epoch_and_follows_reset(tmp_path):
    for name, rows in (("a.csv", range(5)), ("b.csv", range(5, 8))):
        (tmp_path / name).write_text("id\n" + "".join(f"{row}\n" for row in rows))
    dataset = CSVIterableDataset(str(tmp_path / "a.csv"), chunksize=2)
    engine = echo(EpochHandler())
    engine.add_event_handler(Events.EPOCH_COMPLETED(once=2), lambda: dataset.reset(str(tmp_path / "b.csv")))
    seen = watch(engine)
    engine.run(DataLoader(dataset, batch_size=2), max_epochs=4)
    assert [flat(epoch) for epoch in seen] == [[0, 1, 2, 3, 4]] * 2 + [[5, 6, 7]] * 2


@pytest.mark.parametrize("handler", [EpochHandler, PipelineHandler])
def test_a_source_that_stops_only_once_is_not_read_again(handler):
    for data, restart in ((StopsOnce(3), lambda: StopsOnce(3)), (Rewinds(3), None)):
        engine = echo(handler(restart))
        seen = watch(engine)
        engine.run(data, max_epochs=3)
        assert seen == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: (item for item in range(3)),
        lambda: iter([0, 1, 2]),
        lambda: StopsOnce(3),
        lambda: DataLoader(IterableDataset(iter(range(3))), num_workers=1),
        lambda: DataLoader(Stream(iter(range(3)))),
    ],
)
def test_a_spent_iterator_is_an_error(make):
    engine = echo(PipelineHandler())
    seen = watch(engine)
    with pytest.raises(EpochwiseError, match=r"spent.*restart="):
        engine.run(make(), max_epochs=2)
    assert [len(epoch) for epoch in seen] == [3, 0]


@pytest.mark.parametrize(
    "limit",
    [{"max_epochs": 3}, pytest.param({"max_iters": 9}, marks=needs_max_iters), {"max_epochs": 2, "epoch_length": 5}],
)
def test_an_empty_training_pass_is_an_error(limit):
    with pytest.raises(EpochwiseError, match="is empty"):
        echo(EpochHandler(list)).run(iter([1, 2]), **limit)


def test_an_empty_monai_loader_is_an_error_too():
    with pytest.raises(EpochwiseError, match="epoch 1 is empty"):
        trainer_for(DataLoader([]), PipelineHandler()).run()
    with pytest.raises(EpochwiseError, match="drop_last=True has dropped all 3"):
        echo(PipelineHandler()).run(DataLoader([1, 2, 3], batch_size=4, drop_last=True))


@pytest.mark.parametrize("first", [True, False])
def test_users_handlers_on_stop_iteration_fire_and_set_data_is_obeyed(first):
    engine, fired = Engine(lambda engine, batch: batch), []
    handler = EpochHandler(lambda: iter([7]))
    if first:
        handler.attach(engine)

    @engine.on(Events.DATALOADER_STOP_ITERATION)
    def switch():
        fired.append(engine.state.epoch)
        if engine.state.epoch == 3:
            engine.set_data(iter([4, 5, 6]))

    handler.attach(engine)
    seen = watch(engine)
    engine.run(iter([1, 2]), max_epochs=4)
    assert seen == [[1, 2], [7], [4, 5, 6], [7]]
    assert fired == [2, 3, 4]


def test_set_data_between_and_within_epochs():
    engine = echo(EpochHandler())
    engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: engine.set_data([3, 4, 5]))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=6), lambda: engine.set_data([8, 9]))
    seen = watch(engine)
    engine.run([1, 2], max_epochs=4)
    assert seen == [[1, 2], [3, 4, 5], [3, 8, 9], [8, 9]]


def at(event, action):
    return lambda engine: engine.add_event_handler(event, action)


def nothing(engine):
    return None


SCRIPTS = {
    "epoch_length below the data": (nothing, lambda e: e.run(range(5), max_epochs=4, epoch_length=3)),
    "epoch_length above the data": (nothing, lambda e: e.run(range(3), max_epochs=2, epoch_length=7)),
    "endless": (nothing, lambda e: e.run(itertools.count(), max_epochs=3, epoch_length=4)),
    "endless with max_iters": (nothing, lambda e: e.run(itertools.count(), max_iters=6)),
    "no data": (nothing, lambda e: e.run(max_epochs=2, epoch_length=3)),
    "max_iters inside an epoch": (nothing, lambda e: e.run(range(4), max_iters=10)),
    "max_iters at an end": (nothing, lambda e: e.run(range(4), max_iters=8)),
    "second run": (nothing, lambda e: (e.run(range(3), max_epochs=2), e.run(range(5), max_epochs=2))),
    "more epochs": (nothing, lambda e: (e.run(range(3), max_epochs=2), e.run(range(3), max_epochs=4))),
    "terminate, then go on": (
        at(Events.ITERATION_COMPLETED(once=6), lambda e: e.terminate()),
        lambda e: (e.run(range(4), max_epochs=4), e.run(range(4))),
    ),
    "terminate before a step": (
        at(Events.ITERATION_STARTED(once=3), lambda e: e.terminate()),
        lambda e: e.run(range(4), max_epochs=2),
    ),
    "terminate_epoch": (
        at(Events.ITERATION_COMPLETED(once=6), lambda e: e.terminate_epoch()),
        lambda e: e.run(range(4), max_epochs=3),
    ),
    "terminate_epoch on a generator": (
        at(Events.ITERATION_COMPLETED(once=2), lambda e: e.terminate_epoch()),
        lambda e: e.run(itertools.count(), max_epochs=3, epoch_length=4),
    ),
    "interrupt": (
        at(Events.ITERATION_COMPLETED(every=3), lambda e: e.interrupt()),
        lambda e: [e.run(range(4), max_epochs=2) for _ in range(3)],
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_max_iters] * ("max_iters" in name)) for name in SCRIPTS]
)
def test_ignites_controls_fire_the_same_events_as_on_a_stock_engine(name):
    prepare, script = SCRIPTS[name]

    def trace(*handlers):
        engine, events = echo(*handlers), []
        for event in set(Events) - {Events.EXCEPTION_RAISED}:

            def note(*_, event=event, **__):
                events.append((event.name, engine.state.epoch, engine.state.iteration, engine.state.output))

            engine.add_event_handler(event, note)
        prepare(engine)
        script(engine)
        return events

    assert trace(PipelineHandler()) == trace()


@needs_max_iters
def test_max_iters_counts_steps_over_passes_of_any_length():
    restart, expected = uneven_passes()
    engine = echo(EpochHandler(restart))
    seen = watch(engine)
    state = engine.run(restart(), max_iters=20)
    assert seen == [*expected[:2], expected[2][:8]]
    assert state.max_epochs == 6, "Ignite's forecast, from the last whole epoch"
    engine.run(iter(range(9)), max_iters=25)
    assert engine.state.iteration == 25


def test_what_ignite_refuses_or_derives_is_refused_or_derived():
    def another_length(engine):
        engine.run(range(9), max_epochs=1, epoch_length=3)
        engine.state.max_epochs = 2
        engine.run(range(9), epoch_length=4)

    for engine in (echo(), echo(PipelineHandler())):
        with pytest.raises(ValueError, match="epoch_length should be same as in the state"):
            another_length(engine)
        with pytest.raises((ValueError, ZeroDivisionError)):
            engine.load_state_dict({"iteration": 3, "epoch_length": 0, "max_epochs": 2})


@needs_max_iters
def test_max_epochs_under_max_iters_is_as_in_ignite():
    found = [echo(*each).run(Numbers(4), max_iters=10).max_epochs for each in ([], [PipelineHandler()])]
    assert found == [3, 3]


def test_a_set_epoch_length_numbers_the_passes():
    engine = echo(PipelineHandler(epoch_length=4))
    seen = watch(engine)
    engine.run(Stream(lambda number: [10 * number + item for item in range(3)]), max_epochs=2)
    assert seen == [[10, 11, 12, 20], [21, 22, 30, 31]]


def test_a_trainer_that_is_run_again_shuffles_anew():
    engine = echo(PipelineHandler(seed=1))
    seen = watch(engine)
    for _ in range(2):
        engine.run(DataLoader(range(20), batch_size=20, shuffle=True))
    assert seen[0] != seen[1]


def test_without_a_shard_handler_the_order_and_augmentations_are_stock():
    def run(*handlers):
        torch.manual_seed(3)
        engine = echo(*handlers)
        seen = watch(engine)
        engine.run(DataLoader(range(9), batch_size=2, shuffle=True), max_epochs=2)
        return seen

    assert run(EpochHandler(), CacheHandler(), StallHandler()) == run()


def test_progress_bar_and_stats_handler_count_within_each_epoch(capsys):
    loader = DataLoader(Stream(lambda epoch: records(LENGTHS[epoch - 1]), Sample()))
    stats = StatsHandler(name="stats", output_transform=lambda output: output["loss"])
    trainer = trainer_for(loader, PipelineHandler(), stats, epochs=4)
    bar, shown = ProgressBar(file=io.StringIO()), []
    bar.attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: shown.append(bar.pbar.n))
    trainer.run()
    steps = [step for length in LENGTHS for step in range(1, length + 1)]
    assert [int(step) for step in re.findall(r"Iter: (\d+)/", capsys.readouterr().out)] == steps
    assert shown == steps


@needs_accumulation
@pytest.mark.parametrize("window", [1, 2, 3])
def test_accumulation_steps_at_each_window_and_at_each_epochs_end(window):
    lengths = [5, 2, 7, 1, 4]
    loader = DataLoader(Stream(lambda epoch: records(lengths[epoch - 1]), Sample()))
    trainer = trainer_for(loader, EpochHandler(), epochs=5, accumulation_steps=window)
    trainer.run()
    expected = plain_loop(samples_for(chunks(range(length), 1) for length in lengths), window=window)
    assert gap(weights(trainer.network), expected) < 1e-12


@pytest.mark.parametrize("sized", [False, True])
def test_an_evaluator_scores_all_of_a_stream_that_grows_and_shrinks(sized):
    data, network = records(3), model()
    stream = Stream(data if sized else lambda: iter(data), Sample())
    loader = DataLoader(stream, batch_size=2, num_workers=1, persistent_workers=True)
    metric = {"mae": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
    evaluator = SupervisedEvaluator("cpu", loader, network, key_val_metric=metric, val_handlers=[PipelineHandler()])
    for epoch, count in ((0, 3), (1, 6), (2, 1), (2, 4)):
        data[:] = records(count)
        evaluator.run(epoch)
        errors = [(network(each["image"][None]) - each["label"]).abs().item() for each in map(Sample(), data)]
        assert evaluator.state.metrics["mae"] == pytest.approx(sum(errors) / count)
        assert evaluator.state.data_report["records"] == count
        assert evaluator.state.epoch == epoch


def test_a_source_error_comes_after_the_batches_before_it_and_the_engine_runs_again():
    def source():
        yield from range(3)
        raise OSError("disk gone")

    engine = echo(PipelineHandler())
    seen = watch(engine)
    with pytest.raises(OSError, match="disk gone"):
        engine.run(DataLoader(Stream(source), num_workers=1))
    engine.run([5, 6])
    assert seen == [[[0], [1], [2]], [5, 6]]


def test_a_swallowed_error_ends_only_its_epoch():
    engine = Engine(lambda engine, batch: 1 / (engine.state.iteration - 2))
    PipelineHandler().attach(engine)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)
    seen = watch(engine)
    engine.run([1, 2, 3], max_epochs=2)
    assert seen == [[1, 2], [1, 2, 3]]


def test_handlers_work_in_any_order_and_configure_a_pipeline_handler():
    def run(*handlers):
        engine = echo(*handlers)
        seen = watch(engine)
        engine.run(DataLoader(range(9), batch_size=2, shuffle=True), max_epochs=2)
        return seen

    expected = run(PipelineHandler(seed=5, epoch_length=3))
    makers = [lambda: EpochHandler(epoch_length=3), lambda: ShardHandler(seed=5), PipelineHandler]
    for order in itertools.permutations(makers):
        assert run(*(make() for make in order)) == expected
    assert run(PipelineHandler(seed=6, epoch_length=3)) != expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EpochHandler(iter([])), "restart must be a function"),
        (lambda: EpochHandler(uneven="join"), "got 'join'"),
        (lambda: EpochHandler(epoch_length=0), "at least 1, got 0"),
        (lambda: EpochHandler(network="net"), "torch.nn.Module"),
        (lambda: ShardHandler(seed=1.5), "whole number"),
        (lambda: ShardHandler(presharded="false"), "True or False"),
        (lambda: CacheHandler("/data"), "must be a SharedCache"),
        (lambda: StallHandler(0), "more than 0 seconds"),
        (lambda: PipelineHandler(cache="yes"), "got 'yes'"),
        (lambda: Stream("data.csv"), "iterable of records"),
        (lambda: Stream([1], shuffle=True), "size of the shuffle buffer"),
        (lambda: Stream.from_shards(["a"], iter, sizes=[1, 2]), "each of the 1 shards, got 2"),
        (lambda: EpochHandler().attach(DeterministicEngine(lambda engine, batch: 0)), "Use a plain Engine"),
        (lambda: echo(EpochHandler(), EpochHandler()), "takes one EpochHandler"),
        (lambda: [echo(handler) for handler in [EpochHandler()] * 2], "serves one engine"),
        (lambda: echo(EpochHandler(lambda: None)).run([1], max_epochs=2), r"restart\(\) must return"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
