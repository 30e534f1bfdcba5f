"""`epochwise verify` on scripts with several networks or several loaders."""

import os

import pytest

from epochwise.watch.trial.launch import Launcher
from epochwise.watch.verify.command import Verification
from support.ranks import run_alone

START = """
import sys, torch, epochwise
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
"""
TWO_NETWORKS = """
named, unnamed = (DistributedDataParallel(torch.nn.Linear(3, 1)) for _ in range(2))
optimizer = torch.optim.SGD([*named.parameters(), *unnamed.parameters()], 0.1)
loader = epochwise.prepare(DataLoader(list(torch.randn(30, 3)), 4), network=named, reduction="mean")
for _ in range(2):
    for batch in loader:
        optimizer.zero_grad()
        ((named(batch) - 1).square() + (unnamed(batch) - 1).square()).mean().backward()
        optimizer.step()
"""
ONE_LINE = """
network = DistributedDataParallel(torch.nn.Conv1d(1, 1, 1))
optimizer = torch.optim.SGD(network.parameters(), 0.1)

def prepared(data, batch_size, **options):
    return epochwise.prepare(DataLoader(data, batch_size), network=network, **options)

training = prepared(list(torch.randn(30, 1, 3)), 4)
validation = prepared([torch.randn(1, size) for size in range(3, 8)], 1, uneven="free")
for _ in range(2):
    for batch in training:
        optimizer.zero_grad()
        (network(batch) - 1).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        validation.gather([network(batch).mean().item() for batch in validation])
"""
FOUR_LOADERS = """
network = DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(network.parameters(), 0.1)

def loader_of(count, size, **options):
    return epochwise.prepare(DataLoader(torch.rand(count, 3), size, True), **options)

training, other = loader_of(100, 4, network=network), loader_of(60, 8, network=network)
tests = [loader_of(count, size, uneven="free") for count, size in ((30, 1), (40, 3))]
for epoch in range(3):
    for loader in (training, other) if "in turn" in sys.argv else (training,):
        for batch in loader:
            if "looks" in sys.argv:
                next(iter(other))
            optimizer.zero_grad()
            network(batch).square().mean().backward()
            optimizer.step()
    for loader in tests:
        loader.gather([each.item() for batch in loader for each in network.module(batch)])
"""


def verify(folder, script, *arguments):
    os.chdir(folder)
    (folder / "job.py").write_text(START + script)
    verification = Verification(Launcher(("job.py", *arguments), folder / "scratch", 60, 1), 2, 3)
    assert verification.failure is None
    return verification.repeat(is_fresh=False), verification.ranks()


def test_a_network_that_is_not_named_is_found_in_the_uneven_step(tmp_path):
    repeat, ranks = run_alone(verify, tmp_path, TWO_NETWORKS)
    assert (repeat.result, ranks.result) == ("same", "differs"), (repeat, ranks)
    assert "step 3 of epoch 2, the gradient" in ranks.summary
    assert "missing from network=, the batch may be a copy" in ranks.cause


def test_a_validation_keeps_its_batch_size_if_one_line_prepares_both_loaders(tmp_path):
    assert [each.result for each in run_alone(verify, tmp_path, ONE_LINE)] == ["same", "same"]


@pytest.mark.parametrize("way", ["in turn", "looks"])
def test_loaders_that_one_line_prepares_are_told_apart(tmp_path, way):
    verdicts = run_alone(verify, tmp_path, FOUR_LOADERS, way)
    assert [each.result for each in verdicts] == ["same", "same"], verdicts
