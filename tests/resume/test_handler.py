"""A job with a `ResumeHandler` that is stopped anywhere ends as one that was not."""

import os
import random
import resource
import signal
import time

import numpy as np
import pytest
import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Loss, RunningAverage
from monai import handlers as H
from monai import transforms as T
from monai.data import DataLoader, Dataset
from monai.engines import IterationEvents, SupervisedEvaluator

from epochwise import EpochwiseError, PipelineHandler, ResumeHandler, Stream, prepare
from support.processes import family_of, survivors
from support.ranks import rank, run_alone, run_ranks, start_ranks, wait_for, world
from support.toys import (
    Sample,
    adam,
    augmented,
    echo,
    gap,
    model,
    needs_accumulation,
    records,
    trainer_for,
    weights,
    wrapped,
)

PAIR = H.from_engine(["pred", "label"])


class Noisy(torch.nn.Sequential):
    """It draws from every global generator."""

    def __init__(self):
        super().__init__(torch.nn.Dropout(0.2), model(norm=True))

    def forward(self, images):
        return super().forward(images) + self.training * (random.random() + np.random.rand()) / 10


class Clicks:
    """Draws in the step from a transform's own generator, as MONAI's interactions do."""

    def __init__(self):
        self.transform = T.Compose([T.RandGaussianNoise(1.0, dtype=None)]).set_random_state(rank())

    def __call__(self, batch, *_):
        return self.transform(batch["image"]).as_tensor(), batch["label"]


def build(folder, *, every=None, first=False, window=1, workers=0, by_iteration=False):
    torch.manual_seed(rank()), random.seed(rank()), np.random.seed(rank())
    handler = ResumeHandler(folder / "resume", every=every)
    loader = DataLoader(Dataset(records(12), augmented()), batch_size=4 // world(), shuffle=True, num_workers=workers)
    options = {"accumulation_steps": window} if window > 1 else {}
    options |= {"key_train_metric": {"mae": H.MeanAbsoluteError(output_transform=lambda x: (x["pred"], x["label"]))}}
    trainer = trainer_for(
        loader, *[handler] * first, PipelineHandler(), network=Noisy(), epochs=9, prepare_batch=Clicks(), **options
    )
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(Dataset(records(6), Sample())),
        trainer.network,
        key_val_metric={"mae": H.MeanAbsoluteError(output_transform=PAIR)},
        val_handlers=[PipelineHandler()],
    )
    stepwise = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.9)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizer, "max", patience=0, threshold=9)
    H.LrScheduleHandler(stepwise, print_lr=False, epoch_level=False).attach(trainer)
    H.ValidationHandler(2 if by_iteration else 1, evaluator, not by_iteration, exec_at_start=True).attach(trainer)
    H.LrScheduleHandler(plateau, False, step_transform=lambda _: evaluator.state.metrics["mae"]).attach(trainer)
    H.StatsHandler(output_transform=lambda output: output["loss"]).attach(trainer)
    if rank() == 0:
        H.EarlyStopHandler(4 if by_iteration else 3, lambda engine: 0.0, trainer).attach(evaluator)
        saving = {"save_key_metric": True, "key_metric_negative_sign": True}
        H.CheckpointSaver(str(folder / "best"), {"network": trainer.network}, **saving).attach(evaluator)
    if not first:
        handler.attach(trainer)
    return trainer, evaluator


def result_of(trainer, folder):
    best = [(path.name, torch.load(path)["1.1.weight"].tolist()) for path in folder.glob("best/*")]
    return weights(trainer.network).tolist(), trainer.state.iteration, trainer.state.metrics["mae"], rank() or best


def stop_everywhere(folder, options):
    """For each moment: whether the job ends as the undisturbed one, and how many steps it has run in all."""
    trainer, _ = build(folder / "whole", **options)
    trainer.run()
    expected, found = result_of(trainer, folder / "whole"), []
    moments = [("validation", 0), ("step", 2), ("validation", 1), ("step", 3), ("step", expected[1])]
    for index, (kind, number) in enumerate(moments):
        steps = []
        for attempt in range(2):  # After the last moment, the second start finds the job done.
            trainer, evaluator = build(folder / str(index), **options)
            trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, lambda _, steps=steps: steps.append(1))
            runs = []
            evaluator.add_event_handler(Events.STARTED, lambda _, runs=runs: runs.append(1))

            def press(engine, kind=kind, number=number, runs=runs):
                in_validation = (engine.state.iteration, len(runs)) == (1, number + 1)
                if engine.state.iteration == number if kind == "step" else in_validation:
                    signal.raise_signal(signal.SIGINT)

            if attempt == 0:
                if rank() == index % world():
                    (trainer if kind == "step" else evaluator).add_event_handler(Events.ITERATION_STARTED, press)
                with pytest.raises(KeyboardInterrupt):
                    trainer.run()
                assert kind != "step" or len(steps) == number
            else:
                trainer.run()
                result = result_of(trainer, folder / str(index))
                same = (
                    result[:2] == expected[:2] and result[2] == pytest.approx(expected[2]) and result[3] == expected[3]
                )
                found.append((kind, number, same, len(steps)))
    return expected[1], found


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {"first": True}),
        (2, {"by_iteration": True, "first": True}),
        pytest.param(2, {"window": 2}, marks=needs_accumulation),
    ],
)
def test_ctrl_c_in_a_step_or_in_a_validation_loses_nothing(tmp_path, count, options):
    for steps, found in run_ranks(count, stop_everywhere, tmp_path, options, seconds=170):
        assert len(found) == 5
        assert steps == (8 if "by_iteration" in options else 9), "early stopping has ended it"
        assert [each for each in found if each[2:] != (True, steps)] == []


def train_plainly(folder, crash=None, leave_out=()):
    network = wrapped(model())
    optimizer = adam(network)
    trainer = create_supervised_trainer(
        network,
        optimizer,
        torch.nn.MSELoss(),
        prepare_batch=lambda batch, **_: (batch["image"], batch["label"]),
        output_transform=lambda x, y, pred, loss: (pred, y),
        gradient_accumulation_steps=2,
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    trainer.add_event_handler(Events.ITERATION_COMPLETED | Events.EPOCH_STARTED, lambda: scheduler.step())
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: 1 / (trainer.state.iteration != crash))
    Loss(torch.nn.MSELoss()).attach(trainer, "loss")
    RunningAverage(output_transform=lambda output: output[1].mean()).attach(trainer, "running")
    parts = {name: part for name, part in (("network", network), ("optimizer", optimizer)) if name not in leave_out}
    PipelineHandler(network=network, seed=0).attach(trainer)
    ResumeHandler(folder, every=1, parts=parts).attach(trainer)
    metrics = trainer.run(DataLoader(Dataset(records(13), Sample()), batch_size=6 // world()), max_epochs=2).metrics
    return weights(network), [float(metrics[name]) for name in ("loss", "running")]


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(("crash", "before", "after"), [(6, 2, 3), (4, 1, 2), (5, 3, 1)])
def test_a_plain_engine_in_an_accumulation_window_resumes_on_another_layout(tmp_path, crash, before, after):
    expected, metrics = train_plainly(tmp_path / "whole")
    leave_out = ["optimizer"] * (before == 1)  # The step holds it, so it is found.
    run_ranks(before, train_plainly, tmp_path, crash, leave_out, may_fail=True)
    for found, found_metrics in run_ranks(after, train_plainly, tmp_path, None, leave_out):
        assert gap(found, expected) < 1e-9
        assert found_metrics == pytest.approx(metrics)


def end_with_a_filler(folder, crashes):
    torch.manual_seed(rank())
    loader = DataLoader(Dataset(records(13), Sample()), batch_size=2)
    network = torch.nn.Sequential(torch.nn.Dropout(0.3), model())
    trainer = trainer_for(loader, PipelineHandler(seed=0), ResumeHandler(folder), network=network)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: 1 / (not crashes))
    trainer.run()
    return weights(trainer.network).tolist()


def test_a_filler_that_runs_again_draws_as_it_did(tmp_path):
    run_ranks(2, end_with_a_filler, tmp_path, True, may_fail=True)
    assert run_ranks(2, end_with_a_filler, tmp_path, False) == run_ranks(
        2, end_with_a_filler, tmp_path / "whole", False
    )


class Boxes:
    """Ranks cannot send this to each other."""


def count_fillers():
    def collate(samples):
        return {"image": torch.stack([each["image"] for each in samples]), "boxes": Boxes()}

    network, fillers = wrapped(model()), 0
    loader = prepare(DataLoader(Dataset(records(5), Sample()), batch_size=2, collate_fn=collate), network=network)
    for batch in loader:
        network(batch["image"]).sum().backward()
        fillers += loader.filler
    return fillers


def test_a_batch_that_cannot_be_borrowed_is_no_error_for_a_rank_that_has_had_one():
    assert run_ranks(2, count_fillers) == [0, 1]


class Odd:
    def state_dict(self):
        return {"path": Sample()}

    def load_state_dict(self, state):
        raise AssertionError


def small_trainer(folder, epochs=2, **options):
    loader = DataLoader(Dataset(records(4), Sample()), batch_size=2)
    return trainer_for(loader, PipelineHandler(), ResumeHandler(folder, **options), epochs=epochs)


def test_what_would_be_lost_is_an_error_before_the_first_step(tmp_path):
    for leave_out, name in ((["network"], "optimizer"), (["network", "optimizer"], "Adam 1")):
        with pytest.raises(EpochwiseError, match=f"parameters of '{name}' are in no network"):
            train_plainly(tmp_path, crash=1, leave_out=leave_out)
    trainer = small_trainer(tmp_path, parts={"odd": Odd()})
    with pytest.raises(
        EpochwiseError, match=r"weights_only=True, but the state of 'odd' does not: it holds a .*Sample"
    ):
        trainer.run()
    assert trainer.state.iteration == 0
    with pytest.raises(EpochwiseError, match="needs a PipelineHandler"):
        echo(ResumeHandler(tmp_path)).run([1])
    with pytest.raises(TypeError, match=r"parts\['x'\] must have state_dict"):
        ResumeHandler(tmp_path, parts={"x": 3})
    assert list(tmp_path.iterdir()) == []


def test_a_part_that_the_checkpoint_lacks_is_an_error_until_it_is_left_out(tmp_path):
    small_trainer(tmp_path).run()

    def with_a_scheduler(**options):
        trainer = small_trainer(tmp_path, 3, **options)
        H.LrScheduleHandler(torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1), print_lr=False).attach(trainer)
        trainer.run()
        return trainer.state.iteration

    with pytest.raises(EpochwiseError, match=r"holds no state for 'StepLR 1'.*parts={'StepLR 1': None}"):
        with_a_scheduler()
    assert with_a_scheduler(parts={"StepLR 1": None, "stateless": torch.nn.ReLU()}) == 6


def flip_a_weight(data, network):
    return data.replace(network[1].weight.detach().numpy().tobytes(), bytes(240))


@pytest.mark.parametrize("damage", [flip_a_weight, lambda data, _: data[:-99], lambda data, _: b""])
def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(tmp_path, damage):
    whole, first = small_trainer(tmp_path / "whole", 3), small_trainer(tmp_path)
    whole.run(), first.run()
    last = tmp_path / "resume.pt"
    last.write_bytes(damage(last.read_bytes(), first.network))
    trainer = small_trainer(tmp_path, 3)
    with pytest.warns(UserWarning, match=r"resume.pt is damaged .* goes on from .*resume.previous.pt"):
        trainer.run()
    assert torch.equal(weights(trainer.network), weights(whole.network))
    for path in tmp_path.glob("*.pt"):
        path.write_bytes(b"cut")
    with pytest.raises(EpochwiseError, match="No checkpoint in") as raised:
        small_trainer(tmp_path).run()
    assert not {"delete", "remove"} & set(str(raised.value).lower().split())


def train_on_a_full_disk(folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, resource.RLIM_INFINITY))
    try:
        small_trainer(folder, 3).run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_a_full_disk_leaves_both_checkpoints_intact(tmp_path):
    small_trainer(tmp_path).run()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert all(
        "earlier ones are intact" in each.message
        for each in run_ranks(2, train_on_a_full_disk, tmp_path, may_fail=True)
    )
    assert (len(before), {path: path.read_bytes() for path in tmp_path.iterdir()}) == (2, before)


def train_until_told(folder, pause):
    signal.signal(signal.SIGTERM, lambda *_: (folder / f"own handler {rank()}").touch())
    trainer, _ = build(folder, workers=2)

    @trainer.on(Events.ITERATION_STARTED(once=pause))
    def wait():
        (folder / f"ready{rank()}").touch()
        wait_for((folder / "sent").exists)

    trainer.run()
    return result_of(trainer, folder)


def finish(folder):
    trainer, _ = build(folder)
    began = []
    trainer.add_event_handler(Events.STARTED, lambda: began.append(trainer.state.iteration))
    trainer.run()
    return began, result_of(trainer, folder)[:2]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return run_ranks(2, finish, tmp_path_factory.mktemp("whole"))[0][1]


@pytest.mark.parametrize("whom", ["a worker", "all"])
def test_sigterm_lets_the_step_finish_and_ends_all_ranks_by_that_signal(tmp_path, undisturbed, whom):
    ranks = start_ranks(2, tmp_path, train_until_told, tmp_path, 4)
    try:
        wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        family = family_of(ranks)
        for victim in {"a worker": family[4:5], "all": family}[whom]:
            victim.terminate()
        time.sleep(0.3)
        (tmp_path / "sent").touch()
        assert survivors(family, 20) == []
    finally:
        survivors(family_of(ranks), 0)
    assert [process.join(5) or process.exitcode for process in ranks] == [-signal.SIGTERM] * 2
    assert len(list(tmp_path.glob("own handler*"))) == {"a worker": 0, "all": 2}[whom]
    assert run_ranks(2, finish, tmp_path)[0] == ([4], undisturbed)


def press_twice(folder):
    trainer, after = small_trainer(folder), []

    @trainer.on(Events.ITERATION_STARTED)
    def press():
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
            after.append(1)

    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    return after, signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    assert run_alone(press_twice, tmp_path) == ([1], True)


def test_monais_final_saver_does_not_apply_a_step_twice(tmp_path):
    def run(crash=None):
        trainer = trainer_for(DataLoader(Dataset(records(4), Sample())), PipelineHandler())
        parts = {"trainer": trainer, "network": trainer.network, "optimizer": trainer.optimizer}
        if (tmp_path / "last.pt").exists() and not crash:
            H.CheckpointLoader(str(tmp_path / "last.pt"), parts).attach(trainer)
        H.CheckpointSaver(str(tmp_path), parts, save_final=True, final_filename="last.pt").attach(trainer)
        trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, lambda: 1 / (trainer.state.iteration != crash))
        trainer.run()
        return weights(trainer.network)

    expected = run()
    for step in (2, 4):
        with pytest.raises(ZeroDivisionError):
            run(step)
        assert torch.equal(run(), expected)


def accumulate(folder, breaks=False):
    def source():
        yield from records(18)  # three steps, so the second window is cut short
        if breaks:
            raise ConnectionError("lost at the very end")

    loader = DataLoader(Stream(source, Sample()), batch_size=6 // world())
    trainer = trainer_for(loader, PipelineHandler(seed=0), ResumeHandler(folder, every=1), accumulation_steps=2)
    trainer.run()
    return weights(trainer.network)


@needs_accumulation
@pytest.mark.parametrize("count", [1, 2])
def test_an_error_that_hides_the_end_of_the_data_loses_no_accumulated_gradient(tmp_path, count):
    failures = run_ranks(count, accumulate, tmp_path, True, may_fail=True)
    assert all("lost at the very end" in f"{each.message} {each.causes}" for each in failures)
    assert gap(accumulate(tmp_path), accumulate(tmp_path / "whole")) < 1e-9


@pytest.mark.filterwarnings("error:Detected call")
def test_a_scheduler_that_steps_first_after_a_resume_does_not_warn(tmp_path):
    def train(crash):
        trainer = small_trainer(tmp_path, every=1)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: 1 / (not crash))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
        H.LrScheduleHandler(scheduler, print_lr=False).attach(trainer)
        trainer.run()
        return scheduler.last_epoch

    with pytest.raises(ZeroDivisionError):
        train(True)
    assert train(False) == 2
