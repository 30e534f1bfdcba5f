"""Fetching a batch moves no position and starts no effect. Running its step does both."""

import itertools
import logging
import time

import pytest
import torch
from monai.data import DataLoader, Dataset, ThreadBuffer
from monai.utils import first
from torch import nn

from epochwise import EpochwiseError, Stream, prepare
from support.ranks import rank, run_ranks, world
from support.shapes import ahead, for_ever
from support.toys import Sample, augmented, flat, gap, model, outcome, plain, records, weights, wrapped


def numbers(count=10, **options):
    return prepare(DataLoader(range(count), batch_size=2 // world(), shuffle=True), seed=1, **options)


def run(steps):
    batches = []
    for step in steps:
        with step:
            batches += [] if step.filler else [plain(step.batch)]
    return batches


def test_the_state_counts_just_the_steps_that_were_begun():
    loader = numbers()
    before = loader.state_dict()
    steps = list(loader.steps())
    assert loader.state_dict() == before
    for number, step in enumerate(steps[:-1], 1):
        with step:
            inside = loader.state_dict()
        resumed = numbers()
        resumed.load_state_dict(inside)
        assert inside == loader.state_dict()
        assert list(map(plain, resumed)) == [plain(each.batch) for each in steps[number:]]


def test_steps_that_are_fetched_and_dropped_leave_no_trace():
    loader = numbers()
    next(loader.steps())
    assert [(epoch, run(loader.steps())) for epoch in loader.epochs(1, start=0)] == [(0, list(map(plain, numbers())))]


def test_a_step_of_an_epoch_that_has_ended_cannot_run():
    loader = numbers()
    old = list(loader.steps())
    run(old[:2])
    assert sorted(flat(run(loader.steps()))) == list(range(10))
    with pytest.raises(EpochwiseError, match="the epoch of step 3 has ended"):
        run(old[2:])


def test_steps_that_were_fetched_before_an_error_still_run():
    loader = prepare(DataLoader(Dataset(range(9), lambda number: 6 // (6 - number))))
    steps, fetched = loader.steps(), []
    with pytest.raises(EpochwiseError, match="Loading record 6"):
        fetched.extend(steps)
    assert run(fetched[:-1]) == [[1], [1], [1], [2], [3]]


def train_with_dropout(prefetch):
    torch.manual_seed(0)
    network = wrapped(nn.Sequential(nn.Dropout(0.5), model()))
    optimizer = torch.optim.SGD(network.parameters(), 0.05)
    data = DataLoader(Dataset(records(31), augmented()), batch_size=2 // world(), shuffle=True)
    with prepare(data, network=network, invariant=True) as loader:
        for _ in loader.epochs(2):
            for step in ThreadBuffer(loader.steps(), 3) if prefetch else loader.steps():
                with step:
                    optimizer.zero_grad()
                    time.sleep(0.002)  # The other thread would load meanwhile, with the global generators seeded.
                    network(step.batch["image"]).square().mean().backward()
                    optimizer.step()
    return weights(network)


@pytest.mark.filterwarnings("error:epochwise")
def test_a_thread_that_loads_does_not_disturb_the_draws_of_a_step():
    expected = train_with_dropout(prefetch=False)
    for found in (train_with_dropout(prefetch=True), *run_ranks(2, train_with_dropout, True)):
        assert gap(found, expected) < 1e-9


@pytest.mark.parametrize("epoch_of", [lambda loader: loader.steps(), lambda loader: loader])
def test_a_step_may_wait_for_the_prefetcher_of_another_loader(epoch_of):
    validation, counts = numbers(uneven="free"), []
    for step in ThreadBuffer(numbers(4).steps()):
        with step:
            fetched = ThreadBuffer(epoch_of(validation))
            counts.append(len(list(fetched) if fetched.src is validation else run(fetched)))
    assert counts == [5, 5]


def test_one_rank_is_told_of_a_prefetcher_if_its_dropout_depends_on_the_step():
    network = nn.Sequential(nn.Dropout(), nn.Linear(3, 1))
    batches = ahead(prepare(DataLoader(torch.ones(6, 3), batch_size=2), network=network, invariant=True))
    with pytest.raises(EpochwiseError, match="outside any step"):
        [network(batch).sum().backward() for batch in batches]


def close_while_a_thread_opens_the_next_epoch():
    counts = []
    for _ in range(6):
        network = wrapped(model())
        with prepare(DataLoader(Dataset(records(7), Sample())), network=network) as loader:
            steps = iter(ThreadBuffer(for_ever(loader.steps), 2))
            for step in itertools.islice(steps, 6):
                with step:
                    network(step.batch["image"]).sum().backward()
        counts.append(loader.report["steps"])
        steps.close()
    return counts


def test_a_loader_can_be_closed_while_a_thread_opens_the_next_epoch():
    assert run_ranks(2, close_while_a_thread_opens_the_next_epoch, seconds=120) == [[2] * 6] * 2


def break_at_step_2(prefetch, who):
    with numbers(40, network=model()) as loader:
        for number, step in enumerate(prefetch(loader.steps()), 1):
            with step:
                pass
            if number == 2 and rank() in who:
                break
        return number, loader.gather(flat(run(prefetch(loader.steps()))))


def break_in_each_way():
    cases = [(iter, [1]), (ahead, [0, 1]), (lambda steps: ThreadBuffer(steps, 3), [0, 1]), (ahead, [1])]
    return [outcome(break_at_step_2, *case)[0] for case in cases]


def test_one_rank_may_break_alone_unless_the_others_have_fetched_ahead():
    for *fine, alone in run_ranks(2, break_in_each_way):
        assert [(number, sorted(ids)) for number, ids in fine] == [(2, list(range(40)))] * 3
        assert "break on all ranks" in alone


def fixed_epochs(data):
    loader = prepare(DataLoader(Stream(data()), batch_size=2 // world()), network=model(), epoch_length=2)
    return [loader.gather(flat(run(ahead(loader.steps())))) for _ in range(3)]


def fixed_epochs_of_each():
    return fixed_epochs(lambda: range(7)), fixed_epochs(itertools.count)


def test_a_pass_goes_on_across_epochs_of_a_fixed_length():
    expected = [[0, 1, 2, 3], [4, 5, 6], [0, 1, 2, 3]], [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert [fixed_epochs_of_each(), *run_ranks(2, fixed_epochs_of_each)] == [expected] * 3


def test_a_look_is_no_epoch_and_spoils_no_resume():
    loader, expected = numbers(), numbers()
    assert plain(first(loader)) != plain(first(loader))
    orders = [list(map(plain, loader)) for _ in loader.epochs(2)]
    assert orders == [list(map(plain, expected)) for _ in range(2)]
    loader = numbers()
    states = [loader.state_dict() for _ in loader]
    loader.load_state_dict(states[1])
    assert plain(first(loader)) == plain(first(loader)) == orders[0][2]
    assert [list(map(plain, loader)) for _ in loader.epochs(2)] == [orders[0][2:], orders[1]]


def leave_early(loader):
    for _ in itertools.islice(loader, 2):
        pass


def save_behind_a_prefetcher():
    network = model()
    loader = prepare(DataLoader(Dataset(records(4), Sample())), network=network)
    for batch in ahead(loader):
        network(batch["image"]).sum().backward()
        loader.state_dict()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: (leave_early(loader := numbers()), loader.state_dict(), loader.state_dict()), "counts as ended"),
        (lambda: (leave_early(loader := numbers()), loader.epochs(3)), "epochs(3) leaves out 1"),
        (lambda: first(prepare(iter(range(9)))), "the next epoch lacks it"),
        (save_behind_a_prefetcher, "a resume would leave them out"),
    ],
)
def test_what_would_come_out_short_is_said_once(job, message):
    assert [message in text for text in outcome(job)[1]] == [True]


def test_a_slow_epoch_names_its_loader_and_only_what_would_help(caplog):
    data = DataLoader(
        Stream(range(3), lambda number: time.sleep(0.4) or number), num_workers=1, persistent_workers=True
    )
    with caplog.at_level(logging.WARNING, "epochwise"):
        outcome(list, prepare(data, cache=True))
    assert "the loader prepared at test_fetching.py" in caplog.text
    assert "Things to try: more num_workers than 1. `epochwise profile`" in caplog.text
