"""Looking through the user's objects always ends, and what is found there is not judged by its name."""

from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai import transforms as T
from torch.utils import data as U

from epochwise import PipelineHandler
from epochwise.sources.queues import require_index_matters
from epochwise.sources.survey import Survey
from epochwise.utils import walk
from support.ranks import run_alone
from support.toys import batches_of, echo, flat, outcome, plain, watch


class Ring(U.Dataset):
    def __init__(self):
        self.data = self.dataset = self

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index


class Inventive(Ring):
    def __init__(self):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Inventive())


class RingSampler(U.Sampler):
    def __init__(self):
        self.sampler = self

    def __iter__(self):
        return iter(range(3))


def run_odd_loaders():
    mock = MagicMock()
    mock.__len__.return_value = 3
    mock.__iter__.side_effect = lambda: iter(range(3))
    loaders = [mock, U.DataLoader(Ring()), U.DataLoader(Inventive()), U.DataLoader(range(3), sampler=RingSampler())]
    return [
        flat(torch.as_tensor(each).view(-1).tolist() for each in batches_of(data, PipelineHandler(), epochs=2))
        for data in loaders
    ]


def test_mocks_rings_and_objects_that_invent_attributes_run():
    assert run_alone(run_odd_loaders, seconds=30) == [[0, 1, 2] * 2] * 4


def test_a_record_may_hold_itself():
    record = {"id": 1}
    record["all"] = [record]
    assert list(walk.leaves_of(record)) == [1]
    assert walk.map_leaves(record, str)["id"] == "1"
    assert list(Survey.of([record]).fields) == ["['id']"]


def test_a_walk_that_cannot_end_stops_with_a_warning(monkeypatch):
    class Endless:
        @property
        def __dict__(self):
            return {"next": Endless()}

    monkeypatch.setattr(walk, "_MOST_THINGS", 100)
    with pytest.warns(UserWarning, match="more than 100 objects"):
        assert len(list(walk.reachable(Endless()))) == 100


class ByClass(Ring):
    def __init__(self):
        self.transforms = [None] * 70 + [T.RandShiftIntensity(1, prob=1)]

    def __getitem__(self, index):
        return self.transforms[-1](torch.zeros(1)).item()


def test_a_transform_deep_in_a_long_list_is_seeded():
    first, second = (flat(map(plain, batches_of(U.DataLoader(ByClass()), PipelineHandler(seed=1)))) for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


class Growing(Ring):
    def __init__(self):
        self.epoch, self.size, self.limit = 0, 0, 9

    def set_epoch(self, epoch):
        self.epoch = min(epoch, self.limit)

    def __getitem__(self, index):
        return self.epoch


class Passing(Growing):
    def set_epoch(self, epoch):
        super().set_epoch(epoch)


def epochs_heard(dataset, change):
    engine = echo(PipelineHandler())
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: change(engine.state.epoch))
    seen = watch(engine)
    engine.run(U.DataLoader(dataset), max_epochs=3)
    return [flat(epoch)[0] for epoch in seen]


def test_only_what_set_epoch_sets_shows_that_the_user_calls_it():
    growing, passing = Growing(), Passing()
    assert epochs_heard(growing, lambda epoch: setattr(growing, "limit", 9 + epoch)) == [1, 2, 3]
    assert epochs_heard(passing, lambda epoch: passing.set_epoch(epoch + 5)) == [1, 6, 7]


class Queue(Ring):
    def __init__(self):
        self.left = [3, 2, 1]

    def __getitem__(self, index):
        return self.left.pop()


class Drawing(Ring):
    def __getitem__(self, index):
        return next(iter([np.random.rand(), np.random.default_rng().random()])), np.random.default_rng().random()


def test_a_queue_is_refused_on_evidence_and_is_left_as_it_was():
    queue = Queue()
    assert "ignores the index" in outcome(require_index_matters, queue)[0]
    assert queue.left == [3, 2, 1]
    assert outcome(require_index_matters, Drawing()) == (None, [])
