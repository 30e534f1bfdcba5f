"""`loader.resume`: a loop that is stopped anywhere ends as one that was not."""

import contextlib
import os
import signal

import pytest
import torch
from monai.data import DataLoader, Dataset
from monai.metrics import MAEMetric
from monai.utils import first
from torch import nn

from epochwise import EpochwiseError, Stream, prepare
from support.ranks import rank, run_alone, run_ranks, world
from support.shapes import ahead
from support.toys import Sample, adam, augmented, flat, gap, model, outcome, plain, records, weights, wrapped


class Crash(Exception):
    pass


def train(folder, stop_at=None, how=None, *, shape="epochs", every=2, invariant=False):
    """Three epochs of three steps. Each step and each epoch's end is a moment at which it may be stopped."""
    torch.manual_seed(0)
    network = wrapped(nn.Sequential(nn.Dropout(0.3), model()))
    optimizer, scaler = adam(network), torch.amp.GradScaler("cpu", growth_interval=2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    progress = {"moment": 0, "step": 0, "sum": 0.0, "best": 9.0, "epochs": []}
    data = DataLoader(
        Dataset(records(13), augmented()), batch_size=6 // world(), shuffle=True, num_workers=int(bool(how))
    )
    validation = prepare(DataLoader(Dataset(records(3), Sample())), uneven="free")

    def moment():
        progress["moment"] += 1
        if progress["moment"] == stop_at and how is None:
            raise Crash
        if progress["moment"] == stop_at and rank() == world() - 1:
            os.killpg(0, how)

    def take_step(batch):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(network.train()(batch["image"]), batch["label"])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        progress["step"] += 1
        progress["sum"] += float(loader.step_loss(loss))
        moment()

    @torch.no_grad()
    def validate(name):
        scores = [network.eval()(batch["image"]).abs().item() for batch in validation]
        scheduler.step()
        moment()
        progress["best"] = min(progress["best"], sum(validation.gather(scores)))
        progress["epochs"].append((name, round(progress["sum"], 9)))

    if how is not None:
        os.setpgrp()
    with prepare(data, network=network, invariant=invariant) as loader:
        parts = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "progress": progress}
        loader.resume(folder, every=every, parts=parts)
        first(loader)
        while shape == "counted" and progress["step"] < 8:
            for batch in loader:
                take_step(batch)
                if progress["step"] % 2 == 0:
                    validate(progress["step"])
                if progress["step"] == 8:
                    break
        for epoch in loader.epochs(3, start=0) if shape != "counted" else ():
            progress["sum"], steps = 0.0, progress["step"]
            for step in ahead(loader.steps(), 2) if shape == "prefetched" else ():
                with step:
                    take_step(step.batch)
            for batch in loader if shape == "epochs" else ():
                take_step(batch)
            assert progress["step"] > steps, "the epoch came back empty"
            validate(epoch)
    return weights(network), progress["epochs"], round(progress["best"], 9), scaler.get_scale()


def assert_same(found, expected):
    assert (gap(found[0], expected[0]) < 1e-9, found[1:]) == (True, expected[1:])


@pytest.mark.filterwarnings("error:epochwise")
@pytest.mark.parametrize(("shape", "every"), [("epochs", None), ("epochs", 2), ("prefetched", 1), ("counted", 1)])
def test_a_crash_at_any_moment(tmp_path, shape, every):
    expected = train(tmp_path / "whole", shape=shape, every=every)
    for stop_at in (1, 3, 4, 5, 7, 12) if every != 2 else (2, 6, 8, 11):
        with pytest.raises(Crash):
            train(tmp_path / str(stop_at), stop_at, shape=shape, every=every)
        assert_same(train(tmp_path / str(stop_at), shape=shape, every=every), expected)
    assert_same(train(tmp_path / "whole", shape=shape, every=every), expected)


@pytest.mark.parametrize(
    ("how", "stop_at", "ranks"),
    [(signal.SIGTERM, 5, 2), (signal.SIGINT, 4, 2), (signal.SIGKILL, 7, 2), (signal.SIGTERM, 3, 1)],
)
def test_a_signal_to_a_rank_and_its_workers_and_a_resume_on_other_ranks(tmp_path, how, stop_at, ranks):
    options = {"every": None, "invariant": True}
    stopped = run_ranks(ranks, train, tmp_path / "stopped", stop_at, how, may_fail=True, **options)
    assert not any(isinstance(each, tuple) for each in stopped)
    position = torch.load(tmp_path / "stopped/resume.pt")["place"]["position"]
    assert position["iteration"] == {5: 4, 4: 3, 7: 5, 3: 3}[stop_at]
    for found in run_ranks(3, train, tmp_path / "stopped", **options):
        assert_same(found, train(tmp_path / "whole", **options))


def train_with_early_fillers(folder, crash_at=None):
    """Rank 1 has one short batch, and then runs three fillers. Its masks in the next epoch show what those drew."""
    torch.manual_seed(0)
    network, progress = wrapped(nn.Sequential(nn.Dropout(0.3), model())), {"step": 0}
    optimizer = adam(network)
    data = DataLoader(Dataset(records(8)[7:] if rank() else records(7), Sample()), batch_size=2)
    with contextlib.suppress(Crash), prepare(data, network=network, presharded=True) as loader:
        loader.resume(folder, every=1, parts={"optimizer": optimizer, "progress": progress})
        for _ in loader.epochs(2):
            for batch in loader:
                if progress["step"] == crash_at:
                    torch.distributed.barrier()
                    raise Crash
                optimizer.zero_grad()
                nn.functional.mse_loss(network(batch["image"]), batch["label"]).backward()
                optimizer.step()
                progress["step"] += 1
    return weights(network)


def test_presharded_ranks_of_unlike_lengths_go_on_at_a_filler_and_draw_the_same_masks(tmp_path):
    run_ranks(2, train_with_early_fillers, tmp_path / "cut", 2, may_fail=True)
    found, expected = (run_ranks(2, train_with_early_fillers, tmp_path / name)[0] for name in ("cut", "whole"))
    assert gap(found, expected) == 0


def loop_over_range(folder, crash):
    loader = prepare(range(3))
    loader.resume(folder, every=1)
    for epoch in range(3):
        for step in loader.steps():
            with step:
                if (epoch, step.batch) == crash:
                    return


def test_a_loop_over_range_is_told_that_it_would_run_too_many_epochs(tmp_path):
    assert outcome(loop_over_range, tmp_path, (1, 1))[1] == []
    assert ["range(n) would run n more" in text for text in outcome(loop_over_range, tmp_path, None)[1]] == [True]


@pytest.mark.filterwarnings("ignore:epochwise")
def test_signals_are_given_back_when_the_epochs_are_over(tmp_path):
    before, loader = signal.getsignal(signal.SIGINT), prepare(range(2))
    loader.resume(tmp_path)
    inside = [signal.getsignal(signal.SIGINT) for _ in loader.epochs(1) for _ in loader]
    assert before not in inside
    assert signal.getsignal(signal.SIGINT) is before


SOURCES = {
    "map": lambda: Dataset(records(11), Sample()),
    "shards": lambda: Stream.from_shards([(0, 1), (1, 6), (6, 8), (8, 11)], lambda x: records(11)[slice(*x)], Sample()),
}


def infer(folder, source="map", stop=None, *, keeps_results=True):
    """`stop` is a signal, and after how many cases each rank sends it to itself."""
    loader, ids, metric = prepare(DataLoader(SOURCES[source]()), uneven="free"), [], MAEMetric(reduction="none")
    loader.resume(folder / "saves", every=2, parts={"metric": metric} | ({"ids": ids} if keeps_results else {}))
    metric.reset()
    for count, batch in enumerate(loader, 1):
        with open(folder / "log", "a") as file:
            file.write(f"{batch['id'].item()} ")
        metric(batch["label"], batch["label"] * 0)
        ids += plain(batch)
        if stop and count == stop[1][rank()]:
            os.kill(os.getpid(), stop[0])
    return loader.gather(ids), loader.gather(metric).aggregate().flatten(), loader.report["records"]


def cases_run(folder):
    return sorted(map(int, (folder / "log").read_text().split()))


@pytest.mark.parametrize(
    ("source", "number", "ranks", "most_twice"),
    [
        ("map", signal.SIGKILL, 2, 4),
        ("shards", signal.SIGKILL, 2, 4),
        ("map", signal.SIGTERM, 2, 0),
        ("map", signal.SIGKILL, 3, 4),
        ("shards", signal.SIGTERM, 1, 11),
    ],
)
def test_inference_loses_no_case(tmp_path, source, number, ranks, most_twice):
    run_ranks(2, infer, tmp_path, source, (number, (4, 1)), may_fail=True)
    assert 0 < len(cases_run(tmp_path)) <= 5
    for ids, scores, count in run_ranks(ranks, infer, tmp_path, source):
        assert (sorted(ids), count) == (list(range(11)), 11)
        assert scores.tolist() == pytest.approx([Sample()({"id": each})["label"].abs().item() for each in ids])
    ran = cases_run(tmp_path)
    assert (sorted(set(ran)), len(ran) - 11 <= most_twice) == (list(range(11)), True)
    assert sorted(run_ranks(ranks, infer, tmp_path, source)[0][0]) == list(range(11))
    assert cases_run(tmp_path) == ran, "a finished job runs no case again"


def test_results_that_were_not_saved_are_an_error(tmp_path):
    run_alone(infer, tmp_path, "map", (signal.SIGTERM, [3]), keeps_results=False, may_fail=True)
    with pytest.raises(EpochwiseError, match="name the list or the metric in parts="):
        infer(tmp_path, keeps_results=False)


def go_on_from_rank_0(source):
    def loader():
        return prepare(DataLoader(SOURCES[source]()), uneven="free", seed=0)

    first_start, done, states = loader(), [], [None]
    for count, batch in enumerate(first_start, 1):
        done += plain(batch)
        states = [first_start.state_dict()]
        if count == 4 - 3 * rank():
            break
    torch.distributed.broadcast_object_list(states)
    again = loader()
    again.load_state_dict(states[0])
    rest = flat(map(plain, again))
    return (done if rank() == 0 else []) + rest, outcome(again.gather, rest)[0]


@pytest.mark.parametrize("source", SOURCES)
def test_the_bare_state_of_one_free_rank_loses_no_case_of_another(source):
    results = run_ranks(2, go_on_from_rank_0, source)
    assert sorted(flat(ids for ids, _ in results)) == list(range(11))
    assert all("gather cannot cover" in error for _, error in results)


def train_with_more_state(folder, named):
    network, teacher = nn.Linear(2, 1), nn.Linear(2, 1)
    optimizer = torch.optim.Adam(network.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    loss_function = nn.BCEWithLogitsLoss(pos_weight=torch.ones(1))
    state = {"optimizer": optimizer, "scheduler": scheduler, "teacher": teacher}
    with prepare([{"image": torch.rand(2)} for _ in range(3)], network=network) as loader:
        loader.resume(folder, every=1, parts={name: state[name] for name in named})
        for _ in loader.epochs(2):
            for batch in loader:
                optimizer.zero_grad()
                loss_function(network(batch["image"]), torch.ones(1)).backward()
                optimizer.step()
                scheduler.step()
                teacher.load_state_dict(network.state_dict())


@pytest.mark.parametrize("forgotten", [None, "scheduler", "teacher"])
def test_state_that_changes_and_is_in_no_part_is_named(tmp_path, forgotten):
    _, texts = outcome(train_with_more_state, tmp_path, {"optimizer", "scheduler", "teacher"} - {forgotten})
    assert [f"would lack {forgotten!r}, which" in text for text in texts] == [True] * bool(forgotten)


def test_a_module_inside_a_dict_of_a_free_rank_stays_that_module(tmp_path):
    for _ in range(2):
        head = model()
        held = {"head": head, "seen": []}
        with prepare(range(3), uneven="free") as loader:
            loader.resume(tmp_path, every=1, parts={"held": held})
            for number in loader:
                held["seen"].append(number)
        assert held == {"head": head, "seen": [0, 1, 2]}


def go_through(folder, cases):
    with prepare(DataLoader(Dataset(cases))) as loader:
        loader.resume(folder)
        return [batch["id"].item() for _ in loader.epochs(1) for batch in loader]


@pytest.mark.filterwarnings("ignore:epochwise")
def test_a_finished_job_is_told_of(tmp_path, caplog):
    assert (go_through(tmp_path, records(4)), "is finished" in caplog.text) == ([0, 1, 2, 3], False)
    assert (go_through(tmp_path, records(8)[4:]), "is finished" in caplog.text) == ([], True)


class CountsLoads(nn.Linear):
    loads = 0

    def load_state_dict(self, state):
        self.loads += 1
        return super().load_state_dict(state)


def accumulate(folder, crash_at=None, *, steps_first=False):
    """Windows of two batches. With `steps_first`, a window's step comes just before the next one's backward pass.

    Without it, no save is made inside a window.
    """
    torch.manual_seed(0)
    network = CountsLoads(1, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.5)
    with prepare(range(6), network=network) as loader:
        loader.resume(folder, every=1, parts={"optimizer": optimizer})
        for number in loader:
            if number == crash_at:
                raise Crash
            if number % 2 == 0 and steps_first:
                optimizer.step()
            if number % 2 == 0:
                optimizer.zero_grad(set_to_none=False)
            network(torch.tensor([number + 1.0])).sum().backward()
            if number % 2 == 1 and not steps_first:
                optimizer.step()
    return weights(network), network.loads


@pytest.mark.parametrize(("crash_at", "steps_first", "gradients"), [(2, False, 0), (3, False, 0), (3, True, 2)])
def test_only_gradients_that_are_yet_to_be_applied_are_saved(tmp_path, crash_at, steps_first, gradients):
    with pytest.raises(Crash):
        accumulate(tmp_path / "stopped", crash_at, steps_first=steps_first)
    assert len(torch.load(tmp_path / "stopped/resume.pt")["parts"]["optimizer"]["gradients"]) == gradients
    found, loads = accumulate(tmp_path / "stopped", steps_first=steps_first)
    assert (gap(found, accumulate(tmp_path / "whole", steps_first=steps_first)[0]), loads) == (0, 1)
