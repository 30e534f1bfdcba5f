"""A restart with other settings is an error, or starts the parts in `fresh=` from them. The oracle is plain torch."""

import argparse
import contextlib
import functools
import shutil
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.handlers import LrScheduleHandler
from torch.optim import lr_scheduler as S
from torch.utils.data import WeightedRandomSampler

from epochwise import EpochwiseError, PipelineHandler, ResumeHandler, prepare
from support.bundles import flat_config, run_bundle
from support.ranks import run_ranks, world
from support.toys import Sample, echo, gap, model, outcome, records, trainer_for, weights, wrapped

BOTH = ["optimizer", "scheduler"]


class Crash(Exception):
    pass


def data():
    return DataLoader(Dataset(records(4), Sample()), batch_size=2 // world())


def learn(network, optimizer, batch):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(network(batch["image"]), batch["label"]).backward()
    optimizer.step()


def train(folder, epochs, rate, length, crash_at=None, leave_out=(), **options):
    network = wrapped(model())
    optimizer = torch.optim.Adam(network.parameters(), rate)
    scheduler = S.CosineAnnealingLR(optimizer, length) if length else None
    parts = {"optimizer": optimizer, "scheduler": scheduler} | dict.fromkeys(leave_out)
    with contextlib.suppress(Crash), prepare(data(), network=network) as loader:
        loader.resume(folder, parts=parts, **options)
        for epoch in loader.epochs(epochs):
            for batch in loader:
                learn(network, optimizer, batch)
            if epoch == crash_at:
                raise Crash
            scheduler and scheduler.step()
    return weights(network)


def in_phases(*phases, keeps_moments=False):
    network, moments = model(), {}
    for rate, length in phases:
        optimizer = torch.optim.Adam(network.parameters(), rate)
        optimizer.state.update(moments if keeps_moments else {})
        scheduler = S.CosineAnnealingLR(optimizer, length)
        for _ in range(length):
            for batch in data():
                learn(network, optimizer, batch)
            scheduler.step()
        moments = optimizer.state
    return weights(network)


@pytest.mark.parametrize(
    ("first", "second", "options", "text"),
    [
        ((0.01, 0), (0.0001, 0), {}, r"lr=0.0001 in place of 0.01.*fresh=\['optimizer'\]"),
        ((0.01, 2), (0.01, 5), {}, r"T_max=5 in place of 2.*fresh=\['scheduler'\]"),
        ((0.01, 2), (0.02, 2), {"fresh": ["scheduler"]}, r"0.02 in place of 0.01.*fresh=\['optimizer', 'scheduler'\]"),
        ((0.01, 2), (0.01, 5), {"leave_out": ["scheduler"]}, "no saved scheduler"),
        ((0.01, 2), (0.01, 5), {"fresh": ["optimizer"]}, "T_max=5"),
    ],
)
def test_other_settings_are_an_error_that_loses_nothing(tmp_path, first, second, options, text):
    expected = train(tmp_path, 2, *first)
    with pytest.raises(EpochwiseError, match=text):
        train(tmp_path, 4, *second, **options)
    assert gap(train(tmp_path, 2, *first), expected) == 0


@pytest.mark.parametrize(("rate", "fresh"), [(0.02, BOTH), (0.05, BOTH), (0.05, ["scheduler"])])
def test_a_finished_schedule_starts_afresh_once(tmp_path, rate, fresh):
    train(tmp_path, 2, 0.05, 2, fresh=fresh)
    train(tmp_path, 5, rate, 3, crash_at=4, fresh=fresh)
    expected = in_phases((0.05, 2), (rate, 3), keeps_moments=fresh != BOTH)
    assert gap(train(tmp_path, 5, rate, 3, fresh=fresh), expected) < 1e-12


def test_parts_start_afresh_on_other_ranks(tmp_path):
    train(tmp_path, 2, 0.05, 2)
    for found in run_ranks(2, train, tmp_path, 5, 0.02, 3, fresh=BOTH):
        assert gap(found, in_phases((0.05, 2), (0.02, 3))) < 1e-9


@pytest.mark.parametrize(("fresh", "error"), [("optimizer", TypeError), (["optimiser"], ValueError)])
def test_fresh_must_list_parts(tmp_path, fresh, error):
    with pytest.raises(error, match="fresh must"):
        train(tmp_path, 1, 0.1, 1, fresh=fresh)


def engine_for(folder, epochs, length, **options):
    trainer = trainer_for(data(), PipelineHandler(), ResumeHandler(folder, **options), epochs=epochs)
    LrScheduleHandler(S.CosineAnnealingLR(trainer.optimizer, length), print_lr=False).attach(trainer)
    return trainer


def test_an_engine_takes_the_same_names(tmp_path):
    engine_for(tmp_path, 2, 2).run()
    assert "T_max=3 in place of 2" in outcome(engine_for(tmp_path, 5, 3).run)[0]
    trainer = engine_for(tmp_path, 4, 3, fresh=BOTH)
    trainer.run()
    trainer.state.max_epochs = 5
    trainer.run()  # The objects have trained by now, which is no change of their settings.
    assert gap(weights(trainer.network), in_phases((0.05, 2), (0.05, 3))) < 1e-12


def test_a_rate_that_is_set_by_hand_between_two_runs_is_not_ignored(tmp_path):
    trainer = engine_for(tmp_path, 1, 2)
    trainer.run()
    trainer.optimizer.param_groups[0]["lr"], trainer.state.max_epochs = 0.5, 2
    assert "lr=0.5 in place of 0.05" in outcome(trainer.run)[0]


@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_rate_of_an_earlier_release_is_compared_too(tmp_path, version):
    shutil.unpack_archive(Path(__file__).parents[1] / f"fixtures/resume-{version}.tar.gz", tmp_path)
    trainer = trainer_for(data(), PipelineHandler(), ResumeHandler(tmp_path / "engine-2"))
    trainer.optimizer.param_groups[0]["lr"] = 0.3
    LrScheduleHandler(S.MultiStepLR(trainer.optimizer, [1, 2], 0.5)).attach(trainer)
    assert "initial_lr=0.3 in place of 0.05" in outcome(trainer.run)[0]


def test_a_bundle_trains_for_longer_on_a_new_schedule(tmp_path):
    def run(epochs, rate, **options):
        config = flat_config(tmp_path)
        config["optimizer"]["lr"], config["trainer"]["max_epochs"] = rate, epochs
        return run_ranks(1, run_bundle, tmp_path, config, resume_dir=str(tmp_path), may_fail=True, **options)[0]

    first = run(1, 0.01)
    assert "fresh=['optimizer'" in run(2, 0.0).traceback
    assert gap(run(2, 0.0, resume_fresh=BOTH)[0], first[0]) == 0  # At the new rate, the weights stay.


def test_a_file_that_does_not_say_its_rate_gets_a_warning_or_a_fresh_start(tmp_path):
    train(tmp_path, 1, 0.01, 0)
    torch.save(torch.load(tmp_path / "resume.pt") | {"settings": {}}, tmp_path / "resume.pt")
    before, said = outcome(train, tmp_path, 1, 0.0, 0)
    assert ["saved lr=0.01 and not with lr=0.0" in text for text in said] == [True]
    assert gap(train(tmp_path, 2, 0.0, 0, fresh=["optimizer"]), before) == 0


def warm_up(optimizer):
    return S.SequentialLR(optimizer, [S.LinearLR(optimizer, 0.1, total_iters=2), S.StepLR(optimizer, 1, 0.5)], [2])


def rates_with_a_warm_up(folder, by_engine, crash_at=None, builds=True):
    network, held, rates = model(), {}, []
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    parts = {"network": network, "optimizer": optimizer, "rates": rates}

    def begin(epoch):
        held["scheduler"] = warm_up(optimizer) if epoch == 2 and builds else None

    def step(*_):
        if len(rates) == crash_at:
            raise Crash
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        held["scheduler"] and held["scheduler"].step()

    with contextlib.suppress(Crash):
        if by_engine:
            engine = echo(PipelineHandler(), ResumeHandler(folder, every=1, parts=parts))
            engine.add_event_handler(Events.EPOCH_STARTED, lambda: begin(engine.state.epoch))
            engine.add_event_handler(Events.ITERATION_STARTED, lambda: step())
            engine.run(range(4), max_epochs=3)
            return rates
        with prepare(range(4)) as loader:
            loader.resume(folder, every=1, parts=parts)
            for epoch in loader.epochs(3):
                begin(epoch)
                for _ in loader:
                    step()
    return rates


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize("by_engine", [False, True])
def test_a_scheduler_that_is_built_inside_an_epoch_goes_on(tmp_path, by_engine):
    for crash_at in (4, 5, 7, 9):
        rates_with_a_warm_up(tmp_path, by_engine, crash_at)
        if crash_at == 5:
            assert "LinearLR is missing" in outcome(rates_with_a_warm_up, tmp_path, by_engine, builds=False)[0]
    expected = [0.1] * 4 + [0.01, 0.055, 0.1, 0.05] + [0.025] * 4
    assert rates_with_a_warm_up(tmp_path, by_engine) == pytest.approx(expected)


def rates_under(folder, epochs, build, **options):
    """`build(optimizer, progress)` gives the scheduler."""
    network, progress, rates = model(), {"factor": 1.0}, []
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    scheduler = build(optimizer, progress)
    with prepare(data(), network=network) as loader:
        loader.resume(folder, parts={"optimizer": optimizer, "scheduler": scheduler, "progress": progress}, **options)
        for _ in loader.epochs(epochs):
            rates.append(optimizer.param_groups[0]["lr"])
            for batch in loader:
                learn(network, optimizer, batch)
            scheduler.step()
            progress["factor"] /= 2
    return rates


@pytest.mark.parametrize("chained", [False, True])
def test_another_function_is_another_setting(tmp_path, chained):
    def decay(length):
        def build(optimizer, _):
            scheduler = S.LambdaLR(optimizer, lambda epoch: 1 - epoch / length)
            return S.ChainedScheduler([scheduler]) if chained else scheduler

        return build

    assert rates_under(tmp_path, 2, decay(2)) == [0.1, 0.05]
    with pytest.raises(EpochwiseError, match=r"function 1.length=4 in place of 2.*fresh=\['scheduler'\]"):
        rates_under(tmp_path, 4, decay(4))
    assert rates_under(tmp_path, 4, decay(4), fresh=["scheduler"]) == pytest.approx([0.1, 0.075])
    assert rates_under(tmp_path, 6, decay(4), fresh=["scheduler"]) == pytest.approx([0.05, 0.025])


def decay_over(length, epoch):
    return 1 - epoch / length


FUNCTIONS = {
    "an attribute": lambda args: lambda epoch: 1 - epoch / args.epochs,
    "an item": lambda args: (lambda config: lambda epoch: 1 - epoch / config["epochs"])(vars(args)),
    "a partial": lambda args: functools.partial(decay_over, args.epochs),
    "a default": lambda args: lambda epoch, length=args.epochs: 1 - epoch / length,
    "an inner function": lambda args: (lambda inner: lambda epoch: inner(epoch) ** 0.9)(lambda x: 1 - x / args.epochs),
    "a constant": lambda args: eval(f"lambda epoch: 1 - epoch / {args.epochs}.0"),
}


@pytest.mark.parametrize("way", FUNCTIONS)
def test_a_functions_numbers_count_wherever_they_stand_and_no_others(tmp_path, way):
    def build(**args):
        return lambda optimizer, _: S.LambdaLR(optimizer, FUNCTIONS[way](argparse.Namespace(**args)))

    rates = rates_under(tmp_path, 1, build(epochs=4, workers=1)) + rates_under(tmp_path, 2, build(epochs=4, workers=2))
    assert rates == pytest.approx([0.1 * FUNCTIONS[way](argparse.Namespace(epochs=4))(epoch) for epoch in (0, 1)])
    with pytest.raises(EpochwiseError, match=r"function 1.*8.* in place of .*4"):
        rates_under(tmp_path, 3, build(epochs=8, workers=2))


@pytest.mark.parametrize("fresh", [[], ["optimizer", "scheduler"]])
def test_a_function_that_reads_the_loops_variable_has_not_changed(tmp_path, fresh):
    def rates(epochs):
        network, epoch, found = model(), 0, []
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        scheduler = S.LambdaLR(optimizer, lambda _: 1 - epoch / 5)
        with prepare(data(), network=network) as loader:
            loader.resume(tmp_path, parts={"optimizer": optimizer, "scheduler": scheduler}, fresh=fresh)
            for epoch in loader.epochs(epochs):  # noqa: B007
                found.append(optimizer.param_groups[0]["lr"])
                for batch in loader:
                    learn(network, optimizer, batch)
                scheduler.step()
        return found

    assert rates(2) + rates(4) == pytest.approx([0.1, 0.08, 0.06, 0.04])


def test_a_function_that_reads_a_part_has_not_changed(tmp_path):
    def build(optimizer, progress):
        return S.LambdaLR(optimizer, lambda _: progress["factor"])

    assert rates_under(tmp_path, 3, build) + rates_under(tmp_path, 5, build) == [0.1, 0.1, 0.05, 0.025, 0.0125]


@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_scheduler_that_no_restart_would_build_again_is_an_error(tmp_path, in_a_step):
    def run(folder, **parts):
        network = model()
        optimizer, scheduler = torch.optim.SGD(network.parameters(), 0.1), None
        with prepare(data(), network=network) as loader:
            loader.resume(folder, parts={"optimizer": optimizer, **parts})
            for _ in loader.epochs(2):
                scheduler = scheduler or (None if in_a_step else S.StepLR(optimizer, 1))
                for batch in loader:
                    learn(network, optimizer, batch)
                    scheduler = scheduler or S.StepLR(optimizer, 1)
                    scheduler.step()

    with pytest.raises(EpochwiseError, match="a StepLR was built during the job"):
        run(tmp_path / "refused")
    run(tmp_path / "left out", **{"the epoch's schedulers": None})


def mine_hard_cases(folder, by_engine, crash_at=None):
    """Each step makes its record less likely."""
    sampler, seen = WeightedRandomSampler(torch.ones(9), 4), []
    cases = DataLoader(range(9), sampler=sampler)

    def step(batch):
        if len(seen) == crash_at:
            raise Crash
        seen.append(batch.item())
        sampler.weights[batch] *= 1e-9

    with contextlib.suppress(Crash):
        if by_engine:
            engine = echo(PipelineHandler(seed=0), ResumeHandler(folder, every=1, parts={"seen": seen}))
            engine.add_event_handler(Events.ITERATION_STARTED, lambda: step(engine.state.batch))
            engine.run(cases, max_epochs=3)
            return seen, sampler.weights.tolist()
        with prepare(cases, seed=0) as loader:
            loader.resume(folder, every=1, parts={"seen": seen})
            for _ in loader.epochs(3):
                for batch in loader:
                    step(batch)
    return seen, sampler.weights.tolist()


@pytest.mark.parametrize("by_engine", [False, True])
def test_a_samplers_changed_weights_come_back(tmp_path, by_engine):
    for crash_at in (2, 4, 6, 7):
        mine_hard_cases(tmp_path, by_engine, crash_at)
    seen, changed = mine_hard_cases(tmp_path, by_engine)
    assert (seen, changed) == mine_hard_cases(tmp_path / "whole", by_engine)
    assert set(seen[:4]).isdisjoint(seen[4:8])
