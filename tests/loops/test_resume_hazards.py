"""Loops that a resume could make wrong go on exactly, or are told."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from monai.data import DataLoader, Dataset
from torch import nn

from epochwise import EpochwiseError, prepare
from epochwise.loops.steps import FetchedStep
from support.shapes import ahead, for_ever
from support.toys import Sample, adam, gap, model, outcome, records, weights


class Crash(Exception):
    pass


def data():
    return DataLoader(Dataset(records(10), Sample()), batch_size=2)


def accumulate_in_an_inner_loop(folder, crash_at=None):
    network, progress = model(), {"step": 0}
    optimizer = adam(network)
    with prepare(data(), network=network) as loader:
        loader.resume(folder, every=1, parts={"optimizer": optimizer, "progress": progress})
        batches = for_ever(lambda: loader)
        while progress["step"] < 4:
            optimizer.zero_grad()
            for part in range(3):
                batch = next(batches)
                nn.functional.mse_loss(network(batch["image"]), batch["label"]).backward()
                if 3 * progress["step"] + part == crash_at:
                    raise Crash
            optimizer.step()
            progress["step"] += 1
    return weights(network)


@pytest.mark.filterwarnings("error:epochwise")
def test_a_save_waits_for_the_end_of_an_accumulation(tmp_path):
    expected = accumulate_in_an_inner_loop(tmp_path / "whole")
    for crash_at in range(12):
        with pytest.raises(Crash):
            accumulate_in_an_inner_loop(tmp_path / str(crash_at), crash_at)
        assert gap(accumulate_in_an_inner_loop(tmp_path / str(crash_at)), expected) < 1e-12


def infer(folder, wrap, crash_at=None):
    cases = DataLoader(torch.arange(6.0).view(6, 1, 1))
    with contextlib.suppress(Crash), prepare(cases, uneven="free") as loader:
        loader.resume(folder, every=1)
        for item in wrap(loader):
            model()[-1](torch.ones(5).double())
            if crash_at is not None and item == crash_at:
                raise Crash


def fetch_in_a_thread(loader):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(list, loader).result()


def test_a_thread_around_a_loader_that_saves_is_refused(tmp_path):
    assert "another thread takes those" in outcome(infer, tmp_path / "thread", fetch_in_a_thread)[0]


@pytest.mark.parametrize(
    ("wrap", "count"),
    [(iter, 0), (enumerate, 1), (lambda loader: enumerate(zip((each for each in loader), range(9))), 1)],
)
def test_an_index_that_starts_again_is_told_of(tmp_path, wrap, count):
    infer(tmp_path, iter, crash_at=2)
    said = outcome(infer, tmp_path, wrap)[1]
    assert ["goes on after 2 steps, but enumerate" in text for text in said] == [True] * count


def train_on_two(folder, saver, name):
    network = model()
    optimizer = adam(network)
    with prepare(data(), network=network) as one, prepare(data(), network=network) as other:
        saving, second = (one, other) if saver == 0 else (other, one)
        more = {name: second if name == "second" else None} if name else {}
        saving.resume(folder, every=1, parts={"optimizer": optimizer, **more})
        for pair in zip(one, other):
            optimizer.zero_grad()
            sum(network(batch["image"]).sum() for batch in pair).backward()
            optimizer.step()
    return "done"


@pytest.mark.parametrize(
    ("saver", "name", "text"),
    [(0, "second", "done"), (0, "other loaders", "done"), (0, None, "Add it to parts="), (1, "second", "comes first")],
)
def test_a_second_loader_that_would_not_go_on_is_an_error(tmp_path, saver, name, text):
    result, said = outcome(train_on_two, tmp_path, saver, name)
    assert (text in result, said) == (True, [])


def test_two_passes_in_one_counted_epoch_are_an_error(tmp_path):
    with prepare(range(2)) as loader, pytest.raises(EpochwiseError, match="has done so 2 times"):
        loader.resume(tmp_path, parts={"seen": (seen := [])})
        for _ in loader.epochs(2):
            seen.extend(each for _ in range(2) for each in loader)


def segment(folder, written, wrap=iter, crash_at=None, *, factor=1.0, named=None):
    """The results are in `written`, as they would be in files."""
    network = nn.Sequential(nn.Linear(1, 1, bias=False).requires_grad_(False))
    network[0].weight.fill_(factor)
    cases = DataLoader(torch.arange(6.0).view(6, 1))
    with (
        contextlib.suppress(Crash),
        prepare(cases, uneven="free", network=network if named == "network" else None) as loader,
    ):
        loader.resume(folder, every=1, parts={"network": network} if named == "part" else {})
        for each in wrap(loader):
            with each if isinstance(each, FetchedStep) else contextlib.nullcontext():
                case = each.batch if isinstance(each, FetchedStep) else each
                if case == crash_at:
                    raise Crash
                written.append(network(case).item())


@pytest.mark.parametrize("named", [None, "network"])
@pytest.mark.parametrize("depth", [1, 3, 9])
def test_inference_behind_a_prefetcher_loses_no_case(tmp_path, depth, named):
    written = []
    for crash_at in (4, None):
        _, said = outcome(segment, tmp_path / "plain", written, lambda x: ahead(x, depth), crash_at, named=named)
        assert ["loader.steps()" in text for text in said] == [True]
    assert written == [0, 1, 2, 3, 0, 1, 2, 3, 4, 5]
    written = []
    for crash_at in (4, None):
        assert outcome(segment, tmp_path, written, lambda x: ahead(x.steps(), depth), crash_at, named=named)[1] == []
    assert written == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("knows_network", [False, True])
def test_training_behind_a_prefetcher_is_an_error_before_any_save(tmp_path, knows_network):
    def train(wrap):
        network = model()
        optimizer = adam(network)
        with prepare(data(), network=network if knows_network else None) as loader:
            loader.resume(tmp_path, every=1, parts={"network": network, "optimizer": optimizer})
            for number, batch in enumerate(wrap(loader), 1):
                network(batch["image"]).sum().backward()
                if number % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()

    assert "loader.steps()" in outcome(train, lambda loader: ahead(loader, 1))[0]
    assert list(tmp_path.glob("*.pt")) == []
    assert outcome(train, iter) == (None, [])


@pytest.mark.parametrize("named", [None, "network", "part"])
@pytest.mark.parametrize("crash_at", [2, None])
def test_inference_with_other_weights_is_an_error_before_its_first_result(tmp_path, crash_at, named):
    written = []
    segment(tmp_path, written, crash_at=crash_at, named=named)
    with pytest.raises(EpochwiseError, match="Give the new weights another directory"):
        segment(tmp_path, written, factor=2.0, named=named)
    segment(tmp_path, written, named=named)
    assert written == [0, 1, 2, 3, 4, 5] + [5] * (crash_at is None and named is None)


def two_phases(second):
    loader = prepare(range(2))
    return [epoch for count in (2, second) for epoch in loader.epochs(count) if list(loader)]


def test_a_second_count_of_epochs_is_a_total():
    assert outcome(two_phases, 4) == ([1, 2, 3, 4], [])
    epochs, said = outcome(two_phases, 2)
    assert (epochs, ["For 2 more, call epochs(4)" in text for text in said]) == ([1, 2], [True])
