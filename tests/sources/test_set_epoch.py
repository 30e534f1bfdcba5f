"""epochwise calls `set_epoch` unless the script does, and then the script's number wins."""

import copy
import pickle

import pytest
import torch
from ignite.engine import Events
from monai.data import Dataset
from torch.utils import data as U

from epochwise import PipelineHandler, Stream, prepare
from support.ranks import rank, run_ranks
from support.toys import batches_of, echo, flat, outcome, plain, through_a_file, watch


class Epochal(U.Dataset):
    def __init__(self):
        self.heard = [0]  # No number changes when it is told 0.

    def set_epoch(self, epoch):
        self.heard.append(epoch)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.heard[-1]


class EpochalItems(U.IterableDataset):
    __init__, set_epoch = Epochal.__init__, Epochal.set_epoch

    def __iter__(self):
        return iter([self.heard[-1]] * 2)


class Passing(Epochal):
    def set_epoch(self, epoch):
        super().set_epoch(epoch)


@pytest.mark.parametrize("kind", [Epochal, Passing, EpochalItems])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("numbers", [[0, 1, 2, 3], [5, 5, 2]])
def test_a_dataset_hears_the_scripts_numbers_and_no_others(kind, workers, numbers):
    dataset, seen = kind(), []
    with prepare(U.DataLoader(dataset, 2, num_workers=workers, persistent_workers=workers > 0)) as loader:
        for epoch in numbers:
            dataset.set_epoch(epoch=epoch)
            seen += map(plain, loader)
    assert seen == [[each, each] for each in numbers]
    assert dataset.heard[1:] == numbers


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: U.Subset(each, [0, 1]), Stream])
@pytest.mark.parametrize("own", [False, True])
def test_an_engines_dataset_is_told_its_epoch_also_in_persistent_workers(wrap, own):
    dataset, engine = Epochal(), echo(PipelineHandler())
    if own:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: dataset.set_epoch(10 * engine.state.epoch))
    seen = watch(engine)
    engine.run(U.DataLoader(wrap(dataset), num_workers=2, persistent_workers=True), max_epochs=3)
    assert [flat(epoch) for epoch in seen] == [[epoch * (10 if own else 1)] * 2 for epoch in (1, 2, 3)]


class Scheduled(Dataset):
    def __init__(self):
        settings = self.settings = {}
        super().__init__([0], lambda _: settings["epoch"])

    def set_epoch(self, epoch):
        self.settings["epoch"] = epoch


def test_so_is_one_that_keeps_monais_own_way_of_loading():
    with prepare(U.DataLoader(Scheduled(), num_workers=1, persistent_workers=True)) as loader:
        assert [batch.item() for _ in range(3) for batch in loader] == [1, 2, 3]


class OutOfAll(Epochal):
    def set_epoch(self, epoch, total):
        self.heard.append(100 * epoch // total)


def test_a_method_that_needs_more_than_the_epoch_is_left_to_the_script():
    dataset, seen = OutOfAll(), []
    loader = prepare(U.DataLoader(dataset, 2))
    for epoch in range(3):
        seen += map(plain, loader)
        dataset.set_epoch(epoch + 1, 4)
    assert seen == [[0, 0], [25, 25], [50, 50]]


def test_a_copy_of_a_dataset_has_an_epoch_of_its_own():
    dataset = Epochal()
    loader = prepare(U.DataLoader(dataset, 2))
    for twin in (copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        twin.set_epoch(7)
        assert twin[0] == 7
    assert list(map(plain, loader)) == [[1, 1]]


def with_a_draw(number):
    return torch.tensor([number, torch.randint(10**6, ())])


def shuffling(**options):
    dataset = Dataset(range(12), with_a_draw)
    return prepare(U.DataLoader(dataset, 2, sampler=U.DistributedSampler(dataset, 1, 0)), seed=0, **options)


def epochs_of(numbers, **options):
    loader, epochs = shuffling(**options), []
    for epoch in numbers:
        loader.sampler.set_epoch(epoch)
        epochs.append(flat(map(plain, loader)))
    return epochs


def test_a_script_that_starts_at_a_later_epoch_gets_that_epochs_order_and_draws():
    whole = epochs_of([0, 1, 2, 3])
    assert epochs_of([2, 3]) == whole[2:]
    assert len({str([number for number, _ in epoch]) for epoch in whole}) == 4


def test_the_same_number_gives_the_same_order_with_new_draws():
    first, other, again = (list(zip(*epoch)) for epoch in epochs_of([3, 1, 3]))
    assert first[0] == again[0] != other[0]
    assert first[1] != again[1]


def test_a_presharded_sampler_gives_the_order_that_it_gives_without_epochwise():
    sampler, stock = U.DistributedSampler(range(12), 1, 0), []
    for epoch in (2, 7):
        sampler.set_epoch(epoch)
        stock.append(list(sampler))
    assert [[number for number, _ in epoch] for epoch in epochs_of([2, 7], presharded=True)] == stock


def test_a_pass_that_is_resumed_keeps_its_number():
    loader, whole, states = shuffling(), [], []
    loader.sampler.set_epoch(4)
    for batch in loader:
        whole.append(plain(batch))
        states.append(through_a_file(loader.state_dict()))
    resumed = shuffling()
    resumed.load_state_dict(states[1])
    resumed.sampler.set_epoch(0)
    assert list(map(plain, resumed)) == whole[2:]


def tell_each_rank_another_number():
    loader = prepare(U.DataLoader(Stream.from_shards(range(4), range)), network=torch.nn.Identity())
    loader.dataset.set_epoch(rank())
    return outcome(list, loader)[0]


def test_ranks_must_give_the_same_number():
    assert ["give set_epoch the same number" in each for each in run_ranks(2, tell_each_rank_another_number)] == [
        True
    ] * 2


class OwnLoop(U.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_it_reaches_a_loader_subclass_and_a_bare_streams_workers():
    sampler = U.DistributedSampler(range(2), 1, 0)
    batches = batches_of(OwnLoop(Epochal(), sampler=sampler), PipelineHandler(), epochs=2)
    assert (flat(map(plain, batches)), sampler.epoch) == ([1, 1, 2, 2], 2)
    stream, seen = Stream(lambda epoch: [epoch]), []
    loader = U.DataLoader(stream, num_workers=1, persistent_workers=True)
    for epoch in (0, 7):
        stream.set_epoch(epoch)
        seen += flat(map(plain, loader))
    assert seen == [0, 7]
