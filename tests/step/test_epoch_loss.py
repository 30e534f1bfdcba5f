"""`report["loss"]` is the mean over the epoch's samples. Each record's loss is the square of its number."""

import math

import pytest
import torch
from ignite.engine import Engine
from monai.data import DataLoader

from epochwise import PipelineHandler, ResumeHandler, prepare
from support.ranks import run_ranks, world
from support.toys import model, reports, wrapped


class Crash(Exception):
    pass


def mean_loss(count):
    return sum(each**2 for each in range(count)) / count


def run(folder, shape, crash_at=None, count=9):
    data, steps, found = DataLoader(range(count), batch_size=4 // world(), shuffle=True), [], []
    reduction = "sum" if shape == "sum" else "mean"

    def loss_of(batch, filler):
        if len(steps) == crash_at:
            torch.distributed.barrier()
            raise Crash
        steps.append(1)
        return math.nan if filler else getattr(batch.double().square(), reduction)()

    if shape == "engine":
        engine = Engine(lambda engine, batch: loss_of(batch, engine.state.filler))
        PipelineHandler(network=wrapped(model())).attach(engine)
        ResumeHandler(folder, every=1).attach(engine)
        found = reports(engine)
        engine.run(data, max_epochs=2)
        return [each["loss"] for each in found]
    options = {"uneven": "free"} if shape == "free" else {"network": wrapped(model()), "reduction": reduction}
    with prepare(data, **options) as loader:
        if folder:
            loader.resume(folder, every=1)
        for _ in loader.epochs(2):
            for step in loader.steps():
                with step:
                    loader.step_loss(loss_of(step.batch, step.filler))
                    loader.step_loss(99.0)
            found.append(loader.report["loss"])
    return found


@pytest.mark.parametrize("shape", ["loop", "sum", "engine"])
def test_it_leaves_out_fillers_and_lasts_through_a_resume_on_other_ranks(tmp_path, shape):
    assert all("Crash" in each.traceback for each in run_ranks(2, run, tmp_path, shape, 2, may_fail=True))
    assert run_ranks(4 if shape == "loop" else 1, run, tmp_path, shape)[-1] == pytest.approx([mean_loss(9)] * 2)


@pytest.mark.parametrize(("shape", "count"), [("free", 9), ("loop", 601)])
def test_it_is_the_same_on_all_ranks(shape, count):
    first, second = run_ranks(2, run, None, shape, None, count)
    assert first == second == pytest.approx([mean_loss(count)] * 2)


def test_it_is_missing_without_a_loss_and_unknown_if_a_position_lacks_it():
    loader = prepare(range(3))
    states = [loader.state_dict() for _ in loader]
    assert "loss" not in loader.report
    del states[0]["epochwise"]["loss"]
    loader.load_state_dict(states[0])
    for _ in loader:
        loader.step_loss(1.0)
    assert math.isnan(loader.report["loss"])
