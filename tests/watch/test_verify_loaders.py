"""`epochwise verify` raises no false alarm for a right script with several loaders."""

import os

import pytest

from epochwise.watch.trial.launch import Launcher
from epochwise.watch.verify.command import Verification
from support.ranks import run_alone

SCRIPT = """
import sys, torch, epochwise
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(network.parameters(), 0.1)

def loader_of(count, size, **options):
    return epochwise.prepare(torch.utils.data.DataLoader(torch.rand(count, 3), size, True), **options)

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


def results(folder, way):
    os.chdir(folder)
    (folder / "job.py").write_text(SCRIPT)
    verification = Verification(Launcher(("job.py", way), folder / "scratch", 60, 1), 2, 3)
    return verification.failure, str(verification.repeat(is_fresh=False)), str(verification.ranks())


@pytest.mark.parametrize("way", ["in turn", "looks"])
def test_loaders_that_one_line_prepares_are_told_apart(tmp_path, way):
    failure, *verdicts = run_alone(results, tmp_path, way)
    assert failure is None and all(each.split()[1] == "same:" for each in verdicts), verdicts
