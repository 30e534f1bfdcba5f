"""`step_records` names a step's records, and `replay` gives the batch that the step really had."""

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.transforms import Compose
from monai.utils import first
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from epochwise import EpochwiseError, PipelineHandler, Stream, prepare
from support.ranks import rank, run_ranks, world
from support.toys import Log, Numbers, augmented, echo, interleaved, logged, model, records, through_a_file, wrapped


class ByEpoch(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item | {"image": item["image"] + self.epoch}


def loader_for(kind, **options):
    dataset, size = (ByEpoch if kind == "set_epoch" else Dataset)(records(9), augmented()), 4 // world()
    if kind == "stream":
        data = DataLoader(Stream(records(9), augmented(), shuffle=4), batch_size=size)
    elif kind == "batch sampler":
        data = DataLoader(dataset, batch_sampler=BatchSampler(RandomSampler(dataset), 2, False))
    elif kind == "sampler":
        data = DataLoader(dataset, batch_size=size, sampler=DistributedSampler(dataset, world(), rank()))
    elif kind == "presharded":
        data = DataLoader(Dataset(records(9)[rank() :: 2], augmented()), batch_size=2, shuffle=True)
    else:
        data = DataLoader(dataset, batch_size=size, shuffle=True, num_workers=int(kind == "workers"))
    more = {"epoch_length": 2} if kind == "length" else {"presharded": kind == "presharded"}
    return prepare(data, network=wrapped(model()), **more, **options)


def contents(batch):
    return [] if batch is None else list(zip(batch["id"].tolist(), batch["image"].tolist()))


def run(kind, *, replays=False):
    torch.manual_seed(5)
    loader, seen = loader_for(kind), {}
    if kind == "look":
        first(loader)
    for epoch in (1, 2, 3):
        if kind == "sampler":
            loader.sampler.set_epoch(epoch**2)
        for step, batch in enumerate(loader, 1):
            seen[epoch, step] = [] if loader.filler else contents(batch)
            assert [loader.dataset.data[at]["id"] if kind == "presharded" else at for at in loader.step_records] == [
                number for number, _ in seen[epoch, step]
            ]
            if replays:
                assert contents(loader.replay(1, 1)) == seen[1, 1]
    assert {key: contents(loader.replay(*key)) for key in seen} == seen
    return seen, through_a_file(loader.state_dict()), torch.rand(1).item()


@pytest.mark.parametrize(
    "kind", ["plain", "workers", "stream", "batch sampler", "sampler", "set_epoch", "length", "look"]
)
def test_each_step_comes_again_and_the_job_does_not_notice(kind):
    seen, state, draw = run(kind)
    if kind != "workers":
        assert run(kind, replays=True)[::2] == (seen, draw)
    torch.manual_seed(6)
    again = loader_for(kind)
    again.load_state_dict(state)
    assert {key: contents(again.replay(*key)) for key in seen} == seen
    assert again.state_dict() == state


def test_one_process_gets_the_batch_of_all_ranks():
    by_rank = [seen for seen, *_ in run_ranks(2, run, "plain")]
    alone = loader_for("plain", seed=5)
    assert by_rank[1][2, 3] == []  # It was a filler.
    for key in by_rank[0]:
        assert [contents(alone.replay(*key))] == interleaved([[each[key]] for each in by_rank])
    run_ranks(2, run, "presharded")


def test_only_that_steps_records_are_loaded(tmp_path):
    data = DataLoader(Dataset(records(40), Compose([Log(tmp_path / "log")])), batch_size=2, num_workers=2)
    assert prepare(data, seed=0).replay(7, 5)["id"].tolist() == logged(tmp_path / "log") == [8, 9]


def test_an_engine_shows_its_records_and_a_loader_replays_them():
    engine, seen = echo(PipelineHandler(seed=3)), []
    engine.add_event_handler(
        Events.ITERATION_STARTED, lambda: seen.append((engine.state.step_records, engine.state.batch))
    )
    data = DataLoader(Dataset(records(5), augmented()), batch_size=3, shuffle=True)
    engine.run(data, max_epochs=2)
    assert [indices for indices, _ in seen] == [batch["id"].tolist() for _, batch in seen]
    assert contents(prepare(data, seed=3).replay(2, 1)) == contents(seen[2][1])


def test_what_cannot_be_replayed_is_an_error():
    loader = prepare(DataLoader(Numbers(4)), seed=0)
    for call in (lambda: loader.replay(1, 1), lambda: [loader.step_records for _ in loader]):
        with pytest.raises(EpochwiseError, match="needs data with an index"):
            call()
    with pytest.raises(EpochwiseError, match="Call resume or load_state_dict first"):
        loader_for("sampler", seed=0).replay(1, 1)
    for epoch, step in ((0, 1), (1, 0), (1, 4)):
        with pytest.raises(ValueError, match="must be"):
            loader_for("plain", seed=0).replay(epoch, step)


def replay_without_a_seed():
    with pytest.raises(EpochwiseError, match="needs the job's seed"):
        loader_for("plain").replay(1, 1)


def test_ranks_that_have_not_agreed_on_a_seed_are_refused():
    run_ranks(2, replay_without_a_seed)
