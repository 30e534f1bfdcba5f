"""Observers only report: without any of them, a job gives the same batches, weights, generators and checkpoints."""

import itertools

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset
from monai.utils import set_determinism
from torch import nn

from epochwise import PipelineHandler, ResumeHandler, prepare
from epochwise.utils import events
from support.ranks import rank, run_ranks, world
from support.toys import adam, augmented, model, outcome, plain, records, trainer_for, weights, wrapped


def data():
    return DataLoader(Dataset(records(14), augmented()), batch_size=4 // world(), shuffle=True, num_workers=1)


def loop(folder, batches):
    """It forgets its scheduler, and draws from a global generator, so that observers have something to say."""
    network = wrapped(nn.Sequential(nn.Dropout(0.3), model(norm=True)))
    optimizer = adam(network)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for stop_after in (6, None):
        with prepare(data(), network=network, invariant=True, cache=True) as loader:
            loader.resume(folder, every=2, parts={"optimizer": optimizer})
            for batch in itertools.islice((each for _ in loader.epochs(3) for each in loader), stop_after):
                batches.append((plain(batch), batch["image"].sum().item()))
                optimizer.zero_grad()
                (network(batch["image"]).square().mean() * torch.rand(())).backward()
                optimizer.step()
                scheduler.step()
    return weights(network)


def engine(folder, batches):
    for epochs in (1, 3):
        trainer = trainer_for(data(), PipelineHandler(cache=True), ResumeHandler(folder, every=3), epochs=epochs)
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda each: batches.append(plain(each.state.batch)))
        trainer.run()
    return weights(trainer.network)


def run(job, folder, is_observed):
    if not is_observed:
        events._observers.clear()
    set_determinism(3)
    torch.set_printoptions(17, threshold=10**6)
    batches = []
    result, said = outcome(job, folder, batches)
    saved = repr(torch.load(folder / "resume.pt") | {"id": None}) if rank() == 0 else None
    return (result.tolist(), batches, torch.get_rng_state().tolist(), saved), said


@pytest.mark.parametrize("job", [loop, engine])
@pytest.mark.parametrize("ranks", [1, 2])
def test_results_are_the_same_with_all_observers_off(tmp_path, job, ranks):
    observed, alone = (run_ranks(ranks, run, job, tmp_path / str(each), each) for each in (True, False))
    assert [results for results, _ in observed] == [results for results, _ in alone]
    assert bool(observed[0][1]) == (job is loop)
    assert not any(said for _, said in alone)


def test_an_observer_that_fails_does_not_stop_the_job(monkeypatch, caplog):
    failing = {kind: [lambda event: 1 / 0] for kind in events._observers}
    monkeypatch.setattr(events, "_observers", events._observers | failing)
    assert list(prepare([1, 2])) == [1, 2]
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()
