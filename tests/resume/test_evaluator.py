"""An evaluator whose ranks do not wait for each other is stopped in mid-epoch, and scores as one that was not."""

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

from epochwise import PipelineHandler, ResumeHandler, Stream
from support.ranks import rank, run_ranks, wait_for
from support.toys import outcome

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
        (signal.SIGKILL, (3, 3), 3, 6, {}),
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
