"""`max_skipped`: the steps are one process's steps without the bad records."""

import logging

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai import transforms as T
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import MeanAbsoluteError, from_engine

from epochwise import EpochwiseError, PipelineHandler, SharedCacheDataset, Stream, check, prepare
from support.ranks import run_ranks, world
from support.toys import (
    Sample,
    batches_of,
    chunks,
    flat,
    gap,
    model,
    outcome,
    plain,
    plain_loop,
    records,
    samples_for,
    through_a_file,
    trainer_for,
    weights,
)

BAD = (1, 4, *range(6, 12), 18, 19)  # two in a step, a whole step, and the whole last step
STEPS = [good for step in chunks(range(20), 6) if (good := [each for each in step if each not in BAD])]


class Fragile(Sample):
    def __call__(self, record):
        if record["id"] in BAD:
            raise EOFError(f"scan {record['id']} is cut")
        return super().__call__(record)


def loader_of(kind, workers=0):
    dataset = {
        "map": lambda: Dataset(records(20), Fragile()),
        "stream": lambda: Stream(lambda: records(20), Fragile()),
        "lanes": lambda: Stream.from_shards([20], records, Fragile(), lanes=1),
    }[kind]()
    return DataLoader(dataset, batch_size=6 // world(), num_workers=workers)


def listening(engine):
    said, engine.logger = [], logging.Logger("listening")
    engine.logger.addFilter(lambda entry: said.append(entry.getMessage()) if "epochwise" in entry.msg else False)
    return said


def train(kind, workers=0, checkpoint=None, most=10):
    trainer, saved = (
        trainer_for(loader_of(kind, workers), PipelineHandler(max_skipped=most, cache=workers > 0), epochs=2),
        [],
    )
    parts, said = [trainer, getattr(trainer.network, "module", trainer.network), trainer.optimizer], listening(trainer)
    for part, state in zip(parts, checkpoint or ()):
        part.load_state_dict(through_a_file(state))
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: saved.append(through_a_file([x.state_dict() for x in parts]))
    )
    trainer.run()
    report = [trainer.state.data_report[name] for name in ("records", "steps", "skipped")]
    return weights(trainer.network), report, [each for each in said if "skipped" in each], saved


def train_each_way():
    return [train(kind, workers) for kind, workers in (("map", 0), ("stream", 2))]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_bad_records_leave_holes_and_are_logged_once(count):
    for by_rank in zip(*run_ranks(count, train_each_way)):
        assert all(gap(found, plain_loop(samples_for([STEPS] * 2))) < 1e-9 for found, *_ in by_rank)
        assert [report for _, report, _, _ in by_rank] == [[10, 2, 10]] * count
        said = flat(said for _, _, said, _ in by_rank)
        assert len(said) == len(BAD)
        assert all(any(f"{{'id': {each}}}: EOFError: scan {each} is cut" in text for text in said) for each in BAD)


def resume_each(checkpoints):
    return [train("map", 0, each)[:2] for each in checkpoints], outcome(train, "map", 0, checkpoints[2], 9)[0]


def test_the_count_survives_a_resume_and_one_too_many_is_an_error_on_all_ranks():
    expected, _, _, saved = train("map")
    for resumed, error in run_ranks(2, resume_each, saved):
        assert [(gap(found, expected) < 1e-9, report) for found, report in resumed] == [(True, [10, 2, 10])] * 4
        assert "max_skipped=9" in error
        earlier = len(saved[2][0]["epochwise"]["skipped"])  # A checkpoint has their number, and no names.
        assert 0 < earlier == error.count("a record that failed before the resume")
        assert [f"scan {each} is cut" in error for each in sorted(BAD)] == [False] * earlier + [True] * (10 - earlier)


def test_a_shards_bad_record_is_named_by_its_place():
    found, report, said, _ = train("lanes")
    assert (gap(found, plain_loop(samples_for([STEPS] * 2))) < 1e-9, report) == (True, [10, 2, 10])
    assert said[0] == "epochwise: skipped record 1 of shard 20: EOFError: scan 1 is cut"


def evaluate(most):
    metric = {"mae": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
    handlers = [PipelineHandler(max_skipped=most)]
    evaluator = SupervisedEvaluator("cpu", loader_of("map"), model(), key_val_metric=metric, val_handlers=handlers)
    said, loader = listening(evaluator), prepare(loader_of("map"), uneven="free", max_skipped=most)
    evaluator.run()
    return evaluator.state.metrics["mae"], loader.gather([each for batch in loader for each in plain(batch)]), said


def evaluate_twice():
    return evaluate(10), outcome(evaluate, 9)[0]


def test_evaluation_says_how_many_cases_its_score_lacks():
    errors = [(model()(each["image"][None]) - each["label"]).abs().item() for each in flat(*samples_for([STEPS]))]
    found = run_ranks(3, evaluate_twice)
    for (score, ids, _), error in found:
        assert (score, ids, "max_skipped=9" in error) == (pytest.approx(sum(errors) / 10), flat(STEPS), True)
    assert "epochwise: the scores lack 10 of 20 cases, which failed to load." in found[0][0][2]


@pytest.mark.parametrize("length", [{}, {"epoch_length": 3}])
def test_a_pass_whose_records_all_fail_is_an_error(length):
    loader = DataLoader(Dataset(records(12)[6:10], Fragile()), batch_size=2)
    with pytest.raises(EpochwiseError, match="is empty: all 4 records have failed"):
        batches_of(loader, PipelineHandler(max_skipped=10, **length))


def raising(error):
    def transform(record):
        raise error

    return transform


@pytest.mark.parametrize(
    "transform",
    [
        raising(MemoryError()),
        raising(torch.OutOfMemoryError("CUDA")),
        lambda _: np.empty(2**60, np.uint8),
        raising(KeyboardInterrupt()),
    ],
)
def test_what_is_never_skipped(transform):
    with pytest.raises((EpochwiseError, KeyboardInterrupt), match=r"^(Loading record 0|$)"):
        batches_of(DataLoader(Dataset(records(2), T.Lambda(transform))), PipelineHandler(max_skipped=9))


@pytest.mark.parametrize("kind", ["map", "stream", "lanes"])
def test_check_lists_every_bad_record(kind, capsys):
    report = check(lambda: DataLoader(loader_of(kind).dataset, batch_size=2, drop_last=kind == "map"), load=True)
    assert [f"scan {each} is cut" in text for each, text in zip(BAD, report.bad_records, strict=True)] == [True] * 10
    assert not report.ok
    assert "Loading: " in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_fills_all_the_rest_and_lists_every_bad_record(cache, workers):
    with pytest.raises(EpochwiseError, match="10 of 20 records failed") as raised:
        SharedCacheDataset(records(20), Fragile(), cache).warm(workers)
    assert [f"scan {each} is cut" in str(raised.value) for each in BAD] == [True] * 10
    assert cache.stats()["entries"] == 10
