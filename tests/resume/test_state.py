"""What a real job holds comes back exactly, and what cannot is named."""

import collections
import dataclasses
import fractions
import threading

import numpy as np
import pytest
import torch
from ignite import handlers as I
from ignite.engine import Engine, Events
from monai import handlers as H
from monai.data import DataLoader, Dataset, SmartCacheDataset
from monai.engines import SupervisedEvaluator
from torch.optim import lr_scheduler

from epochwise import EpochwiseError, PipelineHandler, ResumeHandler, prepare
from support.toys import Sample, model, outcome, plain, records, trainer_for, weights

STEPS = 3  # in each epoch


class Crash(Exception):
    pass


def loader():
    return DataLoader(Dataset(records(2 * STEPS), Sample()), batch_size=2, shuffle=True)


def plain_trainer(folder, network, optimizer, after_step=lambda: None, **parts):
    def step(engine, batch):
        optimizer.zero_grad(set_to_none=False)
        loss = (network(batch["image"]) - batch["label"]).square().mean() * getattr(engine.state, "scale", 1)
        loss.backward()
        optimizer.step()
        after_step()
        return loss.item()

    trainer = Engine(step)
    PipelineHandler(network=network, seed=0).attach(trainer)
    ResumeHandler(folder, every=1, parts={"network": network, "optimizer": optimizer, **parts}).attach(trainer)
    return trainer


def run(trainer, crash_at=None):
    def crash():
        if trainer.state.iteration == crash_at:
            raise Crash

    trainer.add_event_handler(Events.ITERATION_STARTED, crash)
    return trainer.run() if hasattr(trainer, "data_loader") else trainer.run(loader(), max_epochs=4)


def assert_resumes(build, folder, crashes=(5, 7, 8)):
    """`build` gives a trainer and a function for its result. The oracle is a run that never reads a checkpoint."""
    trainer, result = build(folder / "whole")
    run(trainer)
    for crash_at in crashes:
        with pytest.raises(Crash):
            run(build(folder / "cut")[0], crash_at)
    resumed, found = build(folder / "cut")
    steps = []
    resumed.add_event_handler(Events.ITERATION_STARTED, lambda: steps.append(1))
    run(resumed)
    assert len(steps) == 4 * STEPS - crashes[-1] + 1
    assert found() == result()


@pytest.mark.parametrize("frozen", ["in the script", "on STARTED"])
@pytest.mark.parametrize("adds_a_group", [False, True])
def test_layers_that_are_thawed_in_epoch_2(tmp_path, frozen, adds_a_group):
    def build(folder):
        network = model()
        optimizer = torch.optim.AdamW((network[-1] if adds_a_group else network).parameters(), 0.05)
        trainer = plain_trainer(folder, network, optimizer)
        if frozen == "on STARTED":
            trainer.add_event_handler(Events.STARTED, lambda: network[1].requires_grad_(False))
        else:
            network[1].requires_grad_(False)

        @trainer.on(Events.EPOCH_STARTED(once=2))
        def thaw():
            network[1].requires_grad_(True)
            if adds_a_group:
                optimizer.add_param_group({"params": network[1].parameters(), "lr": 0.01})

        return trainer, lambda: weights(network).tolist()

    assert_resumes(build, tmp_path)


def test_a_branch_that_is_not_in_every_step_keeps_its_zero_gradients(tmp_path):
    class Branched(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.branch = model(), model()
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, images):
            self.calls += 1
            return self.main(images) + (self.branch(images) if self.calls % 3 == 0 else 0)

    def build(folder):
        network = Branched()
        trainer = plain_trainer(folder, network, torch.optim.AdamW(network.parameters(), 0.05))
        return trainer, lambda: weights(network).tolist()

    assert_resumes(build, tmp_path)


@pytest.mark.parametrize("is_a_user_key", [False, True])
def test_a_value_on_the_state_changes_once_for_each_epoch(tmp_path, is_a_user_key):
    def build(folder):
        network, derived, used = model(), {}, {"levels": []}
        optimizer = torch.optim.SGD(network.parameters(), 0.01)
        trainer = plain_trainer(folder, network, optimizer, lambda: used["levels"].append(derived["level"]), used=used)
        trainer.state.scale, trainer.state.phase = 0, "warm-up"
        trainer.state_dict_user_keys.extend(["phase", *["scale"] * is_a_user_key])

        @trainer.on(Events.EPOCH_STARTED)
        def raise_level():
            trainer.state.scale += 1
            derived["level"] = trainer.state.scale

        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: setattr(trainer.state, "phase", "main"))
        return trainer, lambda: (weights(network).tolist(), trainer.state.scale, trainer.state.phase, used)

    assert_resumes(build, tmp_path)


def test_a_value_that_is_only_set_up_is_the_new_jobs(tmp_path):
    def start(name, crash_at=None):
        trainer = trainer_for(loader(), PipelineHandler(), ResumeHandler(tmp_path, every=1))
        trainer.add_event_handler(Events.STARTED, lambda: setattr(trainer.state, "log_name", name))
        run(trainer, crash_at)
        return trainer.state.log_name

    with pytest.raises(Crash):
        start("first", 5)
    assert start("second") == "second"


@dataclasses.dataclass
class Tally:
    steps: int = 0


def count(state):
    state.value.steps += 1


@pytest.mark.parametrize(
    ("first", "change", "message"),
    [
        (Tally, count, "state.value cannot be saved: it holds a .*Tally"),
        (list, lambda state: state.value.append(fractions.Fraction(1)), "cannot be saved: it holds a fractions"),
        (threading.Lock, lambda state: None, "state.value cannot be saved"),
        (list, lambda state: state.value.append("case 7"), "put a text or an array in state.value"),
        (dict, lambda state: state.value.update({"case 7": 0.5}), "put a text or an array in state.value"),
        (list, lambda state: state.value.append(state.batch["image"] * 2), "put a text or an array in state.value"),
    ],
)
def test_a_value_that_would_be_lost_or_may_be_a_record_is_an_error_until_it_is_left_out(
    tmp_path, first, change, message
):
    def start(**parts):
        trainer = trainer_for(loader(), PipelineHandler(), ResumeHandler(tmp_path, parts=parts))
        trainer.state.value, trainer.state.constant, trainer.state.network = first(), Tally(), trainer.network
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: change(trainer.state))
        return trainer

    trainer = start()
    with pytest.raises(EpochwiseError, match=message + r".*parts={'state.value': None}"):
        trainer.run()
    assert (trainer.state.iteration, list(tmp_path.glob("*.pt"))) == (1, [])
    start(**{"state.value": None}).run()
    assert torch.load(tmp_path / "resume.pt")["parts"]["values"] == {}


def test_numbers_under_the_keys_of_the_set_up_are_saved_beside_a_network(tmp_path):
    def build(folder):
        trainer = trainer_for(loader(), PipelineHandler(seed=0), ResumeHandler(folder, every=1), epochs=4)
        log = trainer.state.log = {"losses": [], "network": trainer.network}
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: log["losses"].append(trainer.state.output["loss"])
        )
        return trainer, lambda: ([each.item() for each in log["losses"]], log["network"] is trainer.network)

    assert_resumes(build, tmp_path)


def test_the_handlers_around_a_fetch_count_once_and_those_of_the_epochs_end_get_the_real_output(tmp_path):
    def build(folder, crash_in=None):
        trainer, seen = trainer_for(loader(), PipelineHandler(seed=0), epochs=2), []
        ResumeHandler(folder, parts={"seen": seen}).attach(trainer)
        trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: seen.append(torch.rand(()).item()))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: 1 / (trainer.state.epoch != crash_in))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(trainer.state.output["pred"].tolist()))
        torch.manual_seed(0)
        trainer.run()
        return seen

    with pytest.raises(ZeroDivisionError):
        build(tmp_path / "cut", crash_in=2)
    assert torch.load(tmp_path / "cut/resume.pt")["place"]["is_fetched"]
    assert build(tmp_path / "cut") == build(tmp_path / "whole")


GENERATORS = {
    "noise": lambda: torch.Generator().manual_seed(1),
    "masks": lambda: torch.Generator().manual_seed(2),
    "shifts": lambda: np.random.default_rng(3),
}


def draw(generator):
    return generator.random() if hasattr(generator, "random") else torch.rand((), generator=generator).item()


def draw_in_a_job(folder, names, by_engine, crash_at=None):
    """A name that begins with a minus is left out."""
    generators = {name.lstrip("-"): GENERATORS[name.lstrip("-")]() for name in names}
    parts, drawn = {name: None if f"-{name}" in names else each for name, each in generators.items()}, {}

    def step(number):
        if number == crash_at:
            raise Crash
        drawn.update({name: draw(each) for name, each in generators.items()})

    if by_engine:
        engine = Engine(lambda engine, number: step(number))
        PipelineHandler().attach(engine)
        ResumeHandler(folder, every=1, parts=parts).attach(engine)
        engine.run(range(4))
    else:
        with prepare(range(4)) as numbers:
            numbers.resume(folder, every=1, parts=parts)
            for each in numbers.steps():
                with each:
                    step(each.batch)
    return drawn


@pytest.mark.parametrize("by_engine", [False, True])
@pytest.mark.parametrize("later", [("masks", "shifts", "noise"), ("masks",), ("shifts", "masks")])
def test_generators_are_restored_by_name(tmp_path, by_engine, later):
    with pytest.raises(Crash):
        draw_in_a_job(tmp_path, list(GENERATORS), by_engine, crash_at=2)
    fourth = {name: [draw(each) for each in [GENERATORS[name]()] * 4][-1] for name in later}
    assert draw_in_a_job(tmp_path, later, by_engine) == fourth


def test_a_generator_that_the_checkpoint_lacks_is_an_error_until_it_is_left_out(tmp_path):
    with pytest.raises(Crash):
        draw_in_a_job(tmp_path, ["noise"], False, crash_at=2)
    with pytest.raises(EpochwiseError, match=r"holds no state for 'masks'.*It holds 'noise'"):
        draw_in_a_job(tmp_path, ["masks", "noise"], False)
    assert set(draw_in_a_job(tmp_path, ["-masks", "noise"], False)) == {"masks", "noise"}


def test_a_part_is_loaded_once_and_before_any_handler(tmp_path):
    class Logged:
        def __init__(self):
            self.events = []

        def state_dict(self):
            return {"value": 1}

        def load_state_dict(self, state):
            self.events.append("loaded")

    def start(crash_at):
        tally = Logged()
        trainer = trainer_for(loader(), PipelineHandler(), ResumeHandler(tmp_path, every=1, parts={"tally": tally}))
        trainer.add_event_handler(Events.STARTED | Events.EPOCH_STARTED, lambda: tally.events.append("handler"))
        with pytest.raises(Crash):
            run(trainer, crash_at)
        return tally.events

    start(5)
    assert start(6) == ["loaded", "handler", "handler"]


def build_with_every_handler(folder):
    trainer = trainer_for(loader(), PipelineHandler(seed=0), ResumeHandler(folder, every=1), epochs=4)
    optimizer, state, each_step = trainer.optimizer, trainer.state, Events.ITERATION_COMPLETED
    evaluator = SupervisedEvaluator(
        "cpu",
        loader(),
        trainer.network,
        key_val_metric={"mae": H.MeanAbsoluteError(output_transform=H.from_engine(["pred", "label"]))},
        val_handlers=[PipelineHandler()],
    )
    spares = []

    def spare():
        spares.append(torch.optim.SGD(trainer.network.parameters(), 0.1))
        return spares[-1]

    def cosine():
        return I.CosineAnnealingScheduler(spare(), "lr", 0.1, 0.0, 5, cycle_mult=2)

    schedulers = [
        I.LinearCyclicalScheduler(spare(), "lr", 0.1, 0.0, 4, start_value_mult=0.5, save_history=True),
        I.PiecewiseLinear(spare(), "lr", [(0, 0.1), (6, 0.3), (20, 0.0)]),
        I.ParamGroupScheduler([cosine(), cosine()], ["a", "b"]),
        I.LRScheduler(lr_scheduler.StepLR(spare(), 2)),
        I.LRScheduler(lr_scheduler.CosineAnnealingWarmRestarts(spare(), 3, 2)),
        I.create_lr_scheduler_with_warmup(cosine(), 0.0, 6),
    ]
    for scheduler in schedulers:
        trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)
    plateau = I.ReduceLROnPlateauScheduler(spare(), "mae", patience=1, threshold=0.9)
    evaluator.add_event_handler(Events.COMPLETED, plateau)
    new = {"create_new": True}
    I.LambdaStateScheduler(lambda index: index**2, "by_lambda", **new).attach(trainer, each_step)
    I.PiecewiseLinearStateScheduler([(2, 1.0), (20, 0.0)], "by_line", **new).attach(trainer, Events.EPOCH_STARTED)
    I.ExpStateScheduler(1.0, 0.9, "by_power", save_history=True, **new).attach(trainer, Events.EPOCH_COMPLETED)
    I.StepStateScheduler(1.0, 0.5, 2, "by_step", **new).attach(trainer, each_step)
    I.MultiStepStateScheduler(1.0, 0.5, [2, 9], "by_steps", **new).attach(trainer, each_step)
    ema = I.EMAHandler(trainer.network, 0.1, momentum_warmup=0.5, warmup_iters=10)
    ema.attach(trainer)
    store = I.EpochOutputStore(lambda output: output["loss"].item())
    store.attach(trainer, "losses")
    logger = H.MetricLogger(lambda output: output["loss"].item(), evaluator=evaluator)
    logger.attach(trainer)
    setting = {"value": 1.0}
    H.ParamSchedulerHandler(
        lambda value: setting.update(value=value), "exponential", {"initial_value": 1.0, "gamma": 0.9}
    ).attach(trainer)
    H.LrScheduleHandler(lr_scheduler.ExponentialLR(optimizer, 0.8), print_lr=False).attach(trainer)
    H.ValidationHandler(1, evaluator).attach(trainer)
    stopper = H.EarlyStopHandler(9, lambda _: 0.0, trainer)
    stopper.attach(evaluator)
    saving = {"save_key_metric": True, "key_metric_n_saved": 2, "save_interval": 1, "n_saved": 2}
    H.CheckpointSaver(str(folder / "best"), {"network": trainer.network}, **saving).attach(evaluator)
    seen = []

    @trainer.on(Events.ITERATION_STARTED)
    def note_what_the_step_sees():
        named = {name: value for name, value in vars(state).items() if name.startswith(("by_", "ema_"))}
        seen.append((named, setting["value"], [each.param_groups[0]["lr"] for each in spares]))

    def result():
        return {
            "weights": (weights(trainer.network).tolist(), weights(ema.ema_model).tolist()),
            "from step 8 on": seen[-5:],
            "histories": (state.param_history, store.data, state.losses, logger.loss, dict(logger.metrics)),
            "stopper": stopper._handler.counter,
            "files": sorted(path.name for path in (folder / "best").iterdir()),
        }

    return trainer, result


@pytest.mark.filterwarnings("error:epochwise", "ignore:Detected call", "ignore:To get the last")
def test_every_handler_of_ignite_and_monai_that_holds_training_state(tmp_path):
    assert_resumes(build_with_every_handler, tmp_path)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("when", [0, 3])
def test_a_tensor_that_could_not_be_read_back_is_an_error_and_replaces_no_checkpoint(tmp_path, when):
    def start(when=None):
        held = {"value": torch.zeros(2).as_subclass(Marked if when == 0 else torch.Tensor)}
        with prepare(range(1, 6)) as numbers:
            numbers.resume(tmp_path, every=1, parts={"held": held})
            for number in numbers:
                held["value"] = (held["value"] + number).as_subclass(Marked if number == when else torch.Tensor)
        return held["value"].tolist()

    with pytest.raises(EpochwiseError, match=r"the state of 'held' does not: it holds a .*Marked"):
        start(when)
    assert start() == [15, 15]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_teacher_that_would_not_be_saved_is_named(tmp_path, is_named):
    network, teacher, fixed = model(), model(), model()

    def update():
        teacher[1].weight.data.lerp_(network[1].weight.data + fixed[1].weight.data, 0.1)

    parts = {"teacher": teacher} if is_named else {}
    trainer = plain_trainer(tmp_path, network, torch.optim.SGD(network.parameters(), 0.1), update, **parts)
    assert ["would lack 'teacher', which" in text for text in outcome(run, trainer)[1]] == [True] * (not is_named)


def test_only_a_handler_that_really_ran_an_engine_is_left_out(tmp_path):
    def start(crash_at):
        trainer = trainer_for(loader(), PipelineHandler(), ResumeHandler(tmp_path, every=1))
        evaluator, ran = Engine(lambda engine, batch: None), []
        tracker = collections.namedtuple("Tracker", "run")("name")

        def score(engine):
            ran.append("validation")
            engine.run([1])

        trainer.add_event_handler(Events.STARTED, lambda: ran.append((tracker.run, evaluator.state.epoch)[0]))
        trainer.add_event_handler(Events.STARTED, lambda: score(evaluator))
        with pytest.raises(Crash):
            run(trainer, crash_at)
        return ran

    assert [start(2), start(3), start(4)] == [["name", "validation"], ["name"], ["name"]]


@pytest.mark.parametrize("kind", ["lazy", "channels last"])
def test_an_open_window_of_a_fused_optimizer(tmp_path, kind):
    def build(folder):
        torch.manual_seed(0)
        if kind == "lazy":
            network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d())
            network[1].unused = torch.nn.LazyLinear(1)
        else:
            network = torch.nn.Conv3d(3, 2, 2).to(memory_format=torch.channels_last_3d)
        optimizer = torch.optim.Adam(network.parameters(), 0.05, fused=kind != "lazy")

        def step(engine, batch):
            images = batch["image"].float().repeat(1, 4, 1).cumsum(1).sin().view(2, 3, 2, 2, 2)
            network(images).cos().mean().backward()
            if engine.state.iteration % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()

        trainer = Engine(step)
        PipelineHandler(network=network, seed=0).attach(trainer)
        ResumeHandler(folder, every=1, parts={"optimizer": optimizer, "network": network}).attach(trainer)
        return trainer, lambda: next(network.parameters()).tolist()

    assert_resumes(build, tmp_path, crashes=(4, 7, 8))


def rotate(folder, by_engine, crash_at=None):
    dataset, seen = SmartCacheDataset(records(11), Sample(), 0.5, cache_num=4, progress=False), []
    data = DataLoader(dataset, batch_size=2)

    def step(batch):
        if len(seen) == crash_at:
            raise Crash
        seen.append(plain(batch))

    try:
        if by_engine:
            engine = Engine(lambda engine, batch: step(batch))
            for each in (H.SmartCacheHandler(dataset), *([PipelineHandler()] if folder else [])):
                each.attach(engine)
            if folder:
                ResumeHandler(folder, every=1, parts={"seen": seen}).attach(engine)
            engine.run(data, max_epochs=7)
            return seen
        dataset.start()
        with prepare(data) as prepared:
            prepared.resume(folder, every=1, parts={"seen": seen})
            for _ in prepared.epochs(7):
                for batch in prepared:
                    step(batch)
                dataset.update_cache()
        return seen
    finally:
        dataset.shutdown()


@pytest.mark.parametrize("by_engine", [False, True])
def test_a_smart_cache_goes_on_with_the_records_that_it_held(tmp_path, by_engine):
    for crash_at in (3, 4, 11):
        with pytest.raises(Crash):
            rotate(tmp_path, by_engine, crash_at)
    assert rotate(tmp_path, by_engine) == rotate(None, by_engine=True)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_an_optimizer_that_replaces_another_is_an_error_until_it_is_left_out(tmp_path, kind):
    def start(**parts):
        trainer = trainer_for(loader(), PipelineHandler(), ResumeHandler(tmp_path, every=1, parts=parts))

        @trainer.on(Events.EPOCH_STARTED(once=2))
        def replace():
            trainer.optimizer = kind(trainer.network.parameters(), 0.01)

        trainer.run()
        return trainer.state.iteration

    with pytest.raises(EpochwiseError, match=f"one of class {kind.__name__} has stepped.*'other optimizers': None"):
        start()
    assert torch.load(tmp_path / "resume.pt")["parts"]["optimizer"]["state"][0]["step"] == STEPS
    assert start(**{"other optimizers": None}) == 3 * STEPS


def test_a_trainer_goes_on_with_the_optimizer_that_it_had_switched_to(tmp_path):
    def build(folder):
        trainer = trainer_for(loader(), PipelineHandler(seed=0), epochs=4)
        second = torch.optim.SGD(trainer.network.parameters(), 0.01, momentum=0.9)
        ResumeHandler(folder, every=1, parts={"second": second}).attach(trainer)
        trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: setattr(trainer, "optimizer", second))
        return trainer, lambda: weights(trainer.network).tolist()

    assert_resumes(build, tmp_path)


@pytest.mark.parametrize(("momentum", "is_refused"), [(0, False), (0.9, True)])
def test_an_optimizer_that_is_in_no_part_is_an_error_if_it_has_a_state(tmp_path, momentum, is_refused):
    def train():
        network = model()
        optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum)
        with prepare(loader(), network=network) as prepared:
            prepared.resume(tmp_path)
            for batch in prepared:
                network(batch["image"]).sum().backward()
                optimizer.step()
        return "done"

    assert ("add it to parts=" in outcome(train)[0]) == is_refused


def test_a_metric_that_cannot_be_saved_is_an_error_until_it_is_left_out(tmp_path):
    def start(**parts):
        trainer = trainer_for(loader(), PipelineHandler(), ResumeHandler(tmp_path, parts=parts))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: trainer.state.metrics.update(table=Tally(), dice=0.5))
        trainer.run()

    with pytest.raises(EpochwiseError, match=r"state.metrics.table cannot be saved: it holds a .*Tally"):
        start()
    start(**{"state.metrics.table": None})
    assert torch.load(tmp_path / "resume.pt")["parts"]["scores"]["metrics"] == {"dice": 0.5}
