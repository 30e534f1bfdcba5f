"""Loops that a resume could make wrong go on exactly, or are told."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from monai.data import DataLoader, Dataset
from torch import nn

from epochwise import prepare
from support.shapes import for_ever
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


def train_on_two(folder, saver, is_other_saved):
    network = model()
    optimizer = adam(network)
    with prepare(data(), network=network) as one, prepare(data(), network=network) as other:
        saving, second = (one, other) if saver == 0 else (other, one)
        saving.resume(folder, every=1, parts={"optimizer": optimizer, "second": second if is_other_saved else None})
        for pair in zip(one, other):
            optimizer.zero_grad()
            sum(network(batch["image"]).sum() for batch in pair).backward()
            optimizer.step()


@pytest.mark.parametrize(
    ("saver", "is_other_saved", "texts"), [(0, True, []), (0, False, ["Add it to parts="]), (1, True, ["comes first"])]
)
def test_a_second_loader_that_would_not_go_on_is_named(tmp_path, saver, is_other_saved, texts):
    result, said = outcome(train_on_two, tmp_path, saver, is_other_saved)
    assert result is None
    assert [text in each for text, each in zip(texts, said, strict=True)] == [True] * len(texts)


def two_phases(second):
    loader = prepare(range(2))
    return [epoch for count in (2, second) for epoch in loader.epochs(count) if list(loader)]


def test_a_second_count_of_epochs_is_a_total():
    assert outcome(two_phases, 4) == ([1, 2, 3, 4], [])
    epochs, said = outcome(two_phases, 2)
    assert (epochs, ["For 2 more, call epochs(4)" in text for text in said]) == ([1, 2], [True])
