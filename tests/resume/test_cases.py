"""A restart of an inference runs just the cases that are not done. Each case is a file that holds a number."""

import contextlib
import functools
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from ignite.metrics import EpochMetric, MeanAbsoluteError
from monai import handlers as H
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.metrics import MAEMetric
from monai.transforms import Compose

from epochwise import EpochwiseError, PipelineHandler, ResumeHandler, prepare
from support.ranks import run_ranks, world
from support.toys import outcome


class Crash(Exception):
    pass


def write(folder, **numbers):
    (folder / "scans").mkdir(exist_ok=True)
    for name, number in numbers.items():
        (folder / f"scans/patient-{name}").write_text(str(number))


def load(record):
    label = torch.tensor([float(Path(record["path"]).read_text())])
    return {"name": record["path"][-1], "image": torch.rand(1), "label": label}


def scans(folder, batch_size=1):
    files = [{"path": str(path)} for path in sorted((folder / "scans").iterdir())]
    return DataLoader(Dataset(files, Compose([load])), batch_size=batch_size)


def note(folder, names):
    with open(folder / "log", "a") as file:
        file.write("".join(names))


def ran(folder):
    """The cases that have run since the last call."""
    log = folder / "log"
    names = "".join(sorted(log.read_text())) if log.exists() else ""
    log.unlink(missing_ok=True)
    return names


def crash_if(condition):
    if condition:
        if world() > 1:
            torch.distributed.barrier()
        raise Crash


def infer(folder, crash_at=None, *, batch_size=1, sums=False):
    results, metric, total = {"numbers": [], "draws": []}, MAEMetric(reduction="none"), {"sum": 0.0}
    loader = prepare(scans(folder, batch_size), uneven="free", seed=0, max_skipped=1)
    with contextlib.suppress(Crash), contextlib.closing(loader):
        loader.resume(folder / "saves", every=1, parts={"results": results, "metric": metric, "total": total})
        for step, batch in zip(range(99), loader):
            crash_if(step == crash_at)
            note(folder, batch["name"])
            results["numbers"] += batch["label"].flatten().tolist()
            results["draws"] += batch["image"].flatten().tolist()
            metric(batch["label"], 0 * batch["label"])
            total["sum"] += batch["label"].sum().item() * sums
        numbers = loader.gather(results["numbers"])
        assert loader.gather(metric).aggregate().flatten().tolist() == numbers
        assert loader.report["records"] == len(numbers)
        return (numbers, total["sum"]) if sums else (numbers, loader.gather(results["draws"]))


def evaluate(folder, crash_at=None, *, batch_size=1, sums=False, names="mae"):
    def stacked(output):
        return tuple(map(torch.stack, H.from_engine(["pred", "label"])(output)))

    order, steps = [], []
    metrics = {"order": EpochMetric(lambda pred, label: order.extend(label.flatten().tolist()) or 0.0, stacked, False)}
    metrics[names] = MeanAbsoluteError(stacked) if sums else H.MeanAbsoluteError(output_transform=stacked)
    handlers = [PipelineHandler(seed=0, max_skipped=1), ResumeHandler(folder / "saves", every=1)]
    zero = torch.nn.Threshold(9, 0)
    evaluator = SupervisedEvaluator(
        "cpu", scans(folder, batch_size), zero, key_val_metric=metrics, val_handlers=handlers
    )
    evaluator.add_event_handler(Events.ITERATION_STARTED, lambda: crash_if(len(steps) == crash_at) or steps.append(1))
    evaluator.add_event_handler(Events.ITERATION_STARTED, lambda: note(folder, evaluator.state.batch["name"]))
    with contextlib.suppress(Crash):
        evaluator.run()
        assert not order or evaluator.state.metrics[names] == pytest.approx(sum(order) / len(order))
    return order, evaluator.state.metrics.get(names)


def start(job, ranks, folder, *args, **options):
    return run_ranks(ranks, job, folder, *args, **options)[0] if ranks > 1 else job(folder, *args, **options)


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize(("job", "batch_size"), [(infer, 1), (infer, 2), (evaluate, 2)])
def test_only_unfinished_new_changed_and_skipped_cases_run(tmp_path, caplog, job, batch_size):
    run = functools.partial(start, job, folder=tmp_path, batch_size=batch_size)
    write(tmp_path, b=2, c=3, d=4, e=5, f=6, g=7, h="damaged", i=9, j=10)
    run(2, crash_at=1)
    first = ran(tmp_path)
    assert first == "bcde"[: 2 * batch_size]
    assert run(1)[0] == [2, 3, 4, 5, 6, 7, 9, 10]
    assert "".join(sorted(first + ran(tmp_path))) == "bcdefgij"
    assert "patient-h" in caplog.text
    write(tmp_path, a=1, c=30, h=8)
    (tmp_path / "scans/patient-e").unlink()
    assert (run(3)[0], ran(tmp_path)) == ([1, 2, 30, 4, 6, 7, 8, 9, 10], "ach")
    (tmp_path / "scans/patient-a").unlink()
    assert (run(1)[0], ran(tmp_path)) == ([2, 30, 4, 6, 7, 8, 9, 10], "")
    write(tmp_path, k=11, l=12)
    run(1, crash_at=0)
    assert (run(1)[0], ran(tmp_path)) == ([2, 30, 4, 6, 7, 8, 9, 10, 11, 12], "kl")
    assert not any(b"patient" in path.read_bytes() for path in (tmp_path / "saves").iterdir())


@pytest.mark.filterwarnings("error:epochwise")
def test_the_cases_that_are_left_get_the_draws_of_a_job_that_was_not_stopped(tmp_path):
    write(tmp_path, a=1, b=2, c=3, d=4, e=5)
    start(infer, 2, tmp_path, 1)
    resumed = infer(tmp_path)
    (tmp_path / "saves").rename(tmp_path / "earlier")
    assert resumed == infer(tmp_path)


@pytest.mark.parametrize(("job", "factor"), [(infer, 1), (evaluate, 1 / 3)])
def test_a_sum_goes_on_with_new_cases_but_starts_again_for_a_changed_one(tmp_path, job, factor):
    write(tmp_path, a=1, b=2)
    job(tmp_path, sums=True)
    write(tmp_path, c=3)
    assert (job(tmp_path, sums=True), ran(tmp_path)) == (([1, 2, 3], pytest.approx(6 * factor)), "abc")
    write(tmp_path, b=20)
    result, said = outcome(job, tmp_path, sums=True)
    assert (result, ran(tmp_path)) == (([1, 20, 3], pytest.approx(24 * factor)), "abc")
    assert ["All cases run again" in text for text in said] == [True]


def test_a_new_metric_gets_all_cases(tmp_path):
    write(tmp_path, a=1, b=2, c=3)
    evaluate(tmp_path, 2)
    assert (outcome(evaluate, tmp_path, names="new")[0], ran(tmp_path)) == (([1, 2, 3], 2), "aabbc")


@pytest.mark.filterwarnings("ignore:epochwise")
def test_an_evaluator_that_runs_for_a_later_epoch_leaves_the_earlier_one_alone(tmp_path):
    write(tmp_path, a=1, b="damaged")
    network, handlers = torch.nn.Linear(1, 1), [PipelineHandler(max_skipped=1), ResumeHandler(tmp_path / "saves")]
    evaluator = SupervisedEvaluator("cpu", scans(tmp_path), network, val_handlers=handlers)
    evaluator.add_event_handler(Events.EPOCH_STARTED, lambda: note(tmp_path, str(evaluator.state.epoch)))
    for epoch in (1, 2):
        evaluator.run(epoch)
        network.bias.data += 1
    assert ran(tmp_path) == "12"


def test_a_batch_from_which_collate_fn_drops_a_case_gives_no_result_twice(tmp_path):
    write(tmp_path, a=-1, b=2, c=3, d=4)

    def collate(items):
        return torch.stack([each["label"] for each in items if each["label"] > 0])

    for _ in range(2):
        results = []
        with prepare(DataLoader(scans(tmp_path).dataset, batch_size=2, collate_fn=collate), uneven="free") as loader:
            loader.resume(tmp_path / "saves", parts={"results": results})
            for batch in loader:
                results += batch.flatten().tolist()
            assert loader.gather(results) == [2, 3, 4]


def by_name(folder, network, files=None):
    results = {}
    data = scans(folder)
    with prepare(data, uneven="free", network=network) as loader:
        loader.resume(folder / "saves", parts={"results": results})
        data.dataset.data[:] = files or data.dataset.data
        for batch in loader:
            note(folder, batch["name"])
            results[batch["name"][0]] = batch["label"].item()
    return results


def test_a_refused_start_loses_nothing(tmp_path):
    write(tmp_path, a=1, b=2)
    network = torch.nn.Linear(1, 1)
    by_name(tmp_path, network)
    (tmp_path / "scans/patient-a").rename(tmp_path / "away")
    with pytest.raises(EpochwiseError, match="new weights another directory"):
        by_name(tmp_path, torch.nn.Linear(2, 1))
    with pytest.raises(EpochwiseError, match="cases must be settled"):
        by_name(tmp_path, network, [{"path": str(tmp_path / "away")}])
    (tmp_path / "away").rename(tmp_path / "scans/patient-a")
    write(tmp_path, b=20)
    assert (by_name(tmp_path, network), ran(tmp_path)) == ({"a": 1, "b": 20}, "abb")


class LargestFirst(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return sorted(self.data, reverse=True)[index]


def test_a_dataset_that_indexes_its_records_in_its_own_way_loses_no_new_case(tmp_path):
    def job(data):
        results, steps = [], 0
        with prepare(DataLoader(LargestFirst(data)), uneven="free") as loader:
            loader.resume(tmp_path, every=1, parts={"results": results})
            for batch in loader:
                results.append(batch.item())
                steps += 1
            return loader.gather(results), steps

    assert [job([1, 2, 3]), job([1, 2, 3])] == [([3, 2, 1], 3), ([3, 2, 1], 0)]
    assert job([1, 2, 3, 4]) == ([4, 3, 2, 1], 4)
