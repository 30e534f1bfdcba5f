"""Metrics and savers on several ranks, against a stock engine in one process."""

import warnings

import numpy as np
import pytest
import torch
from ignite import metrics as M
from ignite.engine import Engine, create_supervised_evaluator
from ignite.metrics.metric import sync_all_reduce
from ignite.metrics.regression import MedianAbsoluteError
from monai import handlers as H
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer

from epochwise import PipelineHandler
from support.ranks import rank, run_ranks, world
from support.toys import Log, Sample, adam, flat, logged, model, records, watch, wrapped


def case(record):
    generator = torch.Generator().manual_seed(record["id"])
    return {
        "id": record["id"],
        "scores": torch.rand(3, generator=generator),
        "class": record["id"] % 3,
        "odd": torch.tensor([float(record["id"] % 2)]),
        "pred": (torch.rand(2, 4, 4, generator=generator) > 0.5).float(),
        "label": (torch.rand(2, 4, 4, generator=generator) > 0.5).float(),
    }


def pick(first, second):
    return {"output_transform": lambda batch: (batch[first], batch[second])}


def all_metrics():
    binary = {"output_transform": lambda batch: (batch["scores"][:, :1], batch["odd"])}
    precision, recall = (kind(**pick("scores", "class")) for kind in (M.Precision, M.Recall))
    return {
        "dice": H.MeanDice(**pick("pred", "label")),
        "mae": H.MeanAbsoluteError(**pick("pred", "label")),
        "auc": H.ROCAUC(**binary),
        "confusion": H.ConfusionMatrix(metric_name="f1 score", **pick("pred", "label")),
        "accuracy": M.Accuracy(**pick("scores", "class")),
        "loss": M.Loss(torch.nn.functional.cross_entropy, **pick("scores", "class")),
        "precision": precision,
        "weighted": M.Precision(average="weighted", **pick("scores", "class")),
        "f1": (2 * precision * recall / (precision + recall + 1e-9)).mean(),
        "matrix": M.ConfusionMatrix(3, **pick("scores", "class")),
        "ignite auc": M.ROC_AUC(**binary),
        "average precision": M.AveragePrecision(**binary),
        "median": MedianAbsoluteError(**binary),
        "in order": M.EpochMetric(lambda pred, _: pred.cumsum(0).sum().item(), **binary),
    }


def score(counts, handlers=True):
    engine = Engine(lambda engine, batch: batch)
    if handlers:
        PipelineHandler(uneven="free").attach(engine)
    for name, metric in all_metrics().items():
        metric.attach(engine, name)
    M.RunningAverage(output_transform=lambda batch: batch["odd"].mean()).attach(engine, "running")
    seen, results = watch(engine), []
    for count in counts:
        state = engine.run(DataLoader(Dataset(records(count), case), batch_size=2))
        results.append({name: np.array(value) for name, value in state.metrics.items() if name != "running"})
    return results, seen


@pytest.mark.parametrize("count", [2, 3, 4])
def test_metrics_equal_their_one_process_values(count):
    counts = [11, 2, 5, 2, 11]  # uneven, then with empty ranks, and again
    expected, _ = score(counts, handlers=False)
    by_rank = run_ranks(count, score, counts)
    for results, _ in by_rank:
        for found, wanted in zip(results, expected, strict=True):
            assert list(found) == list(wanted)
            for name in wanted:
                np.testing.assert_allclose(found[name], wanted[name], rtol=1e-6, err_msg=name)
    assert [flat(seen[0]) for _, seen in by_rank] == [list(range(each, 11, count)) for each in range(count)]


def named(record):
    return Sample()(record) | {"meta": {"filename_or_obj": f"case{record['id']}.nii"}}


def evaluate_and_save(folder, count, handlers=True, local=False):
    if local and rank() != 1:
        return None
    network = model(norm=True)
    network[2].running_mean.fill_(0.5 if rank() == 0 or local else 9.0)  # as DDP would, rank 0's must win
    network = network if local else wrapped(network)
    files = {"batch_transform": H.from_engine("meta")}
    savers = [
        H.MetricsSaver(str(folder), metric_details="*", **files),
        H.ClassificationSaver(str(folder), output_transform=H.from_engine("pred"), **files),
    ]
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(Dataset(records(count), named), batch_size=2),
        network,
        postprocessing=Log(folder.parent / f"{folder.name}.log"),
        key_val_metric={"mae": H.MeanAbsoluteError(output_transform=H.from_engine(["pred", "label"]))},
        val_handlers=[*savers, *([PipelineHandler(local=local)] if handlers else [])],
    )
    evaluator.run()
    evaluator.run()
    return evaluator.state.metrics["mae"]


@pytest.mark.parametrize(("count", "local"), [(7, False), (2, False), (7, True)])
def test_savers_write_what_one_process_writes(tmp_path, count, local):
    expected = evaluate_and_save(tmp_path / "one", count, handlers=False)
    found = run_ranks(3, evaluate_and_save, tmp_path / "three", count, local=local)
    assert [each for each in found if each is not None] == [pytest.approx(expected)] * (1 if local else 3)
    for name in ("metrics.csv", "mae_raw.csv", "predictions.csv"):
        tables = [(tmp_path / each / name).read_text().splitlines() for each in ("one", "three")]
        assert [[cell[:10] for cell in row.split(",")] for row in tables[1]] == [
            [cell[:10] for cell in row.split(",")] for row in tables[0]
        ]
    assert logged(tmp_path / "three.log") == sorted([*range(count)] * 2)


class Total(M.Metric):
    def reset(self):
        self.total = 0

    def update(self, output):
        self.total += int(output.sum())

    def compute(self):
        return self.total


class SyncedTotal(Total):
    @sync_all_reduce("total")
    def compute(self):
        return self.total


def score_unknown(kind, count):
    engine = Engine(lambda engine, batch: batch)
    kind().attach(engine, "total")
    PipelineHandler(uneven="free").attach(engine)
    with warnings.catch_warnings(record=True) as caught:
        total = engine.run(DataLoader(range(1, count + 1))).metrics["total"]
    return total, [str(each.message) for each in caught if "epochwise" in str(each.message)]


def test_an_unknown_metric_is_exact_if_it_syncs_and_named_if_it_cannot_be():
    assert run_ranks(3, score_unknown, SyncedTotal, 4) == [(10, [])] * 3
    assert all("another value on each rank" in x.message for x in run_ranks(3, score_unknown, Total, 4, may_fail=True))
    messages = [each.message for each in run_ranks(3, score_unknown, SyncedTotal, 2, may_fail=True)]
    assert messages == [messages[0]] * 3
    assert "'total' (SyncedTotal) cannot be made exact, because rank 2 got no record" in messages[0]


def score_on_first_rank_only():
    engine = Engine(lambda engine, batch: batch)
    if rank() == 0:
        M.Accuracy(**pick("scores", "class")).attach(engine, "accuracy")
    PipelineHandler(uneven="free").attach(engine)
    engine.run(DataLoader(Dataset(records(4), case)))


def test_a_metric_on_some_ranks_only_is_named():
    for failure in run_ranks(2, score_on_first_rank_only, may_fail=True):
        assert "'accuracy' is not attached on rank 1" in failure.message


def training_metric():
    network = wrapped(model())
    metric = {"mae": H.MeanAbsoluteError(output_transform=H.from_engine(["pred", "label"]))}
    loader = DataLoader(Dataset(records(5), Sample()), batch_size=4 // world())
    options = {"key_train_metric": metric, "train_handlers": [PipelineHandler()]}
    trainer = SupervisedTrainer("cpu", 2, loader, network, adam(network), torch.nn.MSELoss(), **options)
    trainer.run()
    return trainer.state.metrics["mae"]


def test_fillers_stay_out_of_training_metrics():
    assert run_ranks(2, training_metric) == [pytest.approx(training_metric())] * 2


def evaluate_plainly(local, named=False):
    network = wrapped(model(norm=True))
    pair = {"prepare_batch": lambda batch, **_: (batch["image"], batch["label"])}
    evaluator = create_supervised_evaluator(network, {"mse": M.Loss(torch.nn.MSELoss())}, **pair)
    PipelineHandler(**{"local": True} if local else {"uneven": "free"}, network=network if named else None).attach(
        evaluator
    )
    if rank() == 0 or not local:
        return evaluator.run(DataLoader(Dataset(records(2), Sample()))).metrics["mse"]
    return None


def test_a_plain_evaluator_over_a_ddp_network_with_buffers():
    expected = pytest.approx(evaluate_plainly(False))
    assert run_ranks(2, evaluate_plainly, False) == [expected] * 2
    assert run_ranks(3, evaluate_plainly, False, named=True) == [expected] * 3
    for failure in run_ranks(3, evaluate_plainly, False, may_fail=True):
        assert "would wait for rank 2, which has no batch. Pass that network as network=" in failure.message
    assert run_ranks(2, evaluate_plainly, True) == [expected, None]
