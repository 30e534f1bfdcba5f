"""An evaluator whose ranks do not wait for each other is stopped in mid-epoch, and scores as one that was not."""

import contextlib
import os
import signal
from collections import Counter

import pytest
import torch
from ignite.engine import Events
from ignite.metrics import EpochMetric, MeanSquaredError, Metric
from ignite.metrics.metric import sync_all_reduce
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import ClassificationSaver, MeanAbsoluteError, MetricsSaver, from_engine
from monai.transforms import RandGaussianNoised

from epochwise import PipelineHandler, ResumeHandler, Stream
from support.ranks import rank, run_ranks, wait_for, world
from support.toys import Sample, echo, outcome, records, trainer_for

CASES = [{"image": torch.tensor([each, 1.0]), "label": torch.tensor([each**2.0]), "id": each} for each in range(11)]
SOURCES = {
    "map": lambda: Dataset(CASES),
    "shards": lambda: Stream.from_shards([(0, 1), (1, 6), (6, 8), (8, 11)], lambda span: CASES[slice(*span)]),
}


class LabelSum(Metric):
    def reset(self):
        self.total = 0.0

    def update(self, output):
        self.total += output[1].sum().item()

    @sync_all_reduce("total")
    def compute(self):
        return self.total


def stacked(output):
    return tuple(map(torch.stack, from_engine(["pred", "label"])(output)))


def names(batch):
    return [{"filename_or_obj": f"patient {int(case['id'])}"} for case in batch]


def evaluate(folder, stop=None, *, source="map", every=2, asks=True, batch_size=1):
    """`stop` is a signal, and for each rank the batch in which it sends that to itself."""
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    savers = {
        "scores": MetricsSaver(str(folder), metrics="*", metric_details="*", batch_transform=names),
        "classes": ClassificationSaver(str(folder), batch_transform=names, output_transform=from_engine("pred")),
    }
    evaluator = SupervisedEvaluator(
        torch.device("cpu"),
        DataLoader(SOURCES[source](), batch_size=batch_size),
        torch.nn.Linear(2, 1),
        key_val_metric={"mae": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))},
        additional_metrics={
            "mse": MeanSquaredError(stacked),
            "ordered": EpochMetric(lambda pred, label: label.cumsum(0).sum().item(), stacked),
            "sum": LabelSum(stacked),
        },
        val_handlers=[PipelineHandler(), *savers.values()],
    )
    parts = {f"{name} saver": saver for name, saver in savers.items() if asks}
    ResumeHandler(folder / "saves", every=every, parts=parts).attach(evaluator)

    @evaluator.on(Events.ITERATION_COMPLETED)
    def log_and_stop():
        with open(folder / "log", "a") as file:
            file.write("".join(f"{int(case['id'])} " for case in evaluator.state.batch))
        if stop and evaluator.state.iteration == stop[1][rank()]:
            # So that each rank gets as far as the test says, they stop together.
            (folder / f"stopping {rank()}").touch()
            wait_for(lambda: all(has_stopped(folder, index, step) for index, step in enumerate(stop[1])))
            os.kill(os.getpid(), stop[0])

    evaluator.run()
    return {name: float(value) for name, value in evaluator.state.metrics.items()}


def has_stopped(folder, index, step):
    """A rank with no step to stop in runs to its end, where it saves."""
    return (folder / (f"stopping {index}" if step else f"saves/rank-{index}.pt")).exists()


def times_run(folder):
    return Counter(map(int, (folder / "log").read_text().split()))


def assert_as_undisturbed(results, folder, **options):
    """One process is the oracle, except that shards come in an order that depends on the ranks."""
    ranks = len(results) if options.get("source") == "shards" else 1
    expected = run_ranks(ranks, evaluate, folder.parent / "whole", **options)[0]
    assert expected["sum"] == sum(each**2 for each in range(11))
    for found in results:
        assert found == pytest.approx(expected)
    for name in ("predictions.csv", "mae_raw.csv"):
        assert (folder / name).read_text() == (folder.parent / "whole" / name).read_text()


@pytest.mark.parametrize(
    ("number", "steps", "ranks", "twice", "options"),
    [
        (signal.SIGTERM, (3, 1), 2, 0, {}),
        (signal.SIGKILL, (4, 1), 2, 3, {}),
        (signal.SIGTERM, (1, None), 2, 0, {"every": None}),
        (signal.SIGINT, (2, 3), 2, 0, {"source": "shards"}),
        (signal.SIGKILL, (3, 3), 3, 2, {}),
        (signal.SIGTERM, (3, 2), 1, 5, {}),
        (signal.SIGKILL, (3,), 2, 2, {"batch_size": 2, "every": 4}),
    ],
)
def test_scores_and_files_cover_each_case_once(tmp_path, number, steps, ranks, twice, options):
    folder = tmp_path / "stopped"
    stopped = run_ranks(len(steps), evaluate, folder, (number, steps), may_fail=True, **options)
    assert not any(isinstance(each, dict) for each in stopped)
    assert_as_undisturbed(run_ranks(ranks, evaluate, folder, **options), folder, **options)
    ran = times_run(folder)
    assert (sorted(ran), ran.total()) == (list(range(11)), 11 + twice)


class Crash(Exception):
    pass


def score(folder, factor, crash_at=None, *, loads_on=Events.STARTED, names=("mae",), source="map"):
    network = torch.nn.Linear(2, 1)
    metrics = {name: MeanAbsoluteError(output_transform=from_engine(["pred", "label"])) for name in names}
    handlers = [PipelineHandler(), ResumeHandler(folder, every=1)]
    evaluator = SupervisedEvaluator(
        "cpu", DataLoader(SOURCES[source]()), network, key_val_metric=metrics, val_handlers=handlers
    )
    state = {"weight": torch.tensor([[factor, 0.0]]), "bias": torch.zeros(1)}
    evaluator.add_event_handler(loads_on, lambda: network.load_state_dict(state))

    @evaluator.on(Events.ITERATION_STARTED)
    def crash():
        if evaluator.state.iteration == crash_at:
            raise Crash

    with contextlib.suppress(Crash):
        evaluator.run()
    return evaluator.state.metrics.get("mae")


@pytest.mark.parametrize(
    ("crash_at", "loads_on"), [(3, Events.STARTED), (3, Events.EPOCH_STARTED), (None, Events.STARTED)]
)
def test_other_weights_are_an_error(tmp_path, crash_at, loads_on):
    score(tmp_path, 1.0, crash_at, loads_on=loads_on)
    assert "Give the new weights another directory" in outcome(score, tmp_path, 2.0, loads_on=loads_on)[0]
    assert score(tmp_path, 1.0, loads_on=loads_on) == pytest.approx(sum(each**2 - each for each in range(11)) / 11)


def test_a_metric_that_has_not_seen_the_earlier_cases_is_an_error(tmp_path):
    score(tmp_path, 1.0, 3, source="shards")
    assert "'new' has not seen" in outcome(score, tmp_path, 1.0, names=("mae", "new"), source="shards")[0]


def train_with_a_sum(folder, crash_at=None):
    trainer = trainer_for(
        DataLoader(Dataset(records(12), Sample()), batch_size=4 // world()),
        PipelineHandler(),
        ResumeHandler(folder, every=1),
        epochs=2,
    )
    LabelSum(lambda output: (output["pred"], output["label"])).attach(trainer, "sum")
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: 1 / (trainer.state.iteration != crash_at))
    trainer.run()
    return trainer.state.metrics["sum"]


def test_a_metric_with_its_own_compute_needs_all_its_ranks_in_mid_epoch_only(tmp_path):
    total = sum(Sample()(each)["label"].item() for each in records(12))
    for name, crash_at in (("between", 4), ("inside", 5)):
        run_ranks(2, train_with_a_sum, tmp_path / name, crash_at, may_fail=True)
    assert train_with_a_sum(tmp_path / "between") == pytest.approx(total)
    assert "Finish this epoch on 2 ranks" in outcome(train_with_a_sum, tmp_path / "inside")[0]
    assert run_ranks(2, train_with_a_sum, tmp_path / "inside") == pytest.approx([total] * 2)


def noisy_evaluator(by_monai, passes):
    data = DataLoader(Dataset(CASES[:2], RandGaussianNoised("image", prob=1.0)), batch_size=2)
    evaluator = SupervisedEvaluator("cpu", data, torch.nn.Identity(), decollate=False) if by_monai else echo()
    PipelineHandler(uneven="free", seed=0).attach(evaluator)
    evaluator.add_event_handler(
        Events.ITERATION_STARTED, lambda: passes.append(evaluator.state.batch["image"].sum().item())
    )
    return evaluator, data


@pytest.mark.parametrize("epoch", ["plain", 0, 1, "the trainer's"])
def test_an_evaluator_draws_anew_in_each_run_and_a_resume_repeats_that(tmp_path, epoch):
    def train(folder, crash_at=None):
        passes = []
        evaluator, data = noisy_evaluator(epoch != "plain", passes)
        trainer = echo(PipelineHandler(), ResumeHandler(folder, parts={"passes": passes}))

        @trainer.on(Events.EPOCH_COMPLETED)
        def validate():
            for _ in range(2):
                evaluator.run({"plain": data, "the trainer's": trainer.state.epoch}.get(epoch, epoch))
                if len(passes) == crash_at:
                    raise Crash

        trainer.run(range(2), max_epochs=3)
        return passes

    expected = train(tmp_path / "whole")
    assert len(set(expected)) == len(expected) == 6
    for crash_at in (1, 3, 6):
        with pytest.raises(Crash):
            train(tmp_path, crash_at)
    assert train(tmp_path) == expected


def test_a_finished_evaluation_gives_its_scores_and_runs_no_case(tmp_path):
    assert run_ranks(2, evaluate, tmp_path) == run_ranks(2, evaluate, tmp_path)
    assert times_run(tmp_path).total() == 11


def test_every_with_savers_whose_names_are_withheld_is_an_error_before_the_first_case(tmp_path):
    for failure in run_ranks(2, evaluate, tmp_path, asks=False, may_fail=True):
        assert "pass parts={'ClassificationSaver': that_object}" in failure.message
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("steps", [(3, 2), (3,)])
def test_without_every_such_an_evaluation_starts_again(tmp_path, steps):
    folder, options = tmp_path / "stopped", {"asks": False, "every": None}
    run_ranks(len(steps), evaluate, folder, (signal.SIGTERM, steps), may_fail=True, **options)
    assert times_run(folder).total() == sum(steps)
    assert not any(b"patient" in path.read_bytes() for path in (folder / "saves").glob("*.pt"))
    results = run_ranks(len(steps), outcome, evaluate, folder, **options)
    assert ["starts its epoch again" in text for text in results[0][1]] == [True]
    assert_as_undisturbed([scores for scores, _ in results], folder, **options)
