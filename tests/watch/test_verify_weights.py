"""`epochwise verify` finds a gradient that has missed the weight of its uneven step."""

import os

from epochwise.watch.trial.launch import Launcher
from epochwise.watch.verify.command import Verification
from support.ranks import run_alone

SCRIPT = """
import torch, epochwise
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
named, unnamed = (DistributedDataParallel(torch.nn.Linear(3, 1)) for _ in range(2))
optimizer = torch.optim.SGD([*named.parameters(), *unnamed.parameters()], 0.1)
loader = epochwise.prepare(DataLoader(list(torch.randn(30, 3)), 4), network=named, reduction="mean")
for _ in range(2):
    for batch in loader:
        optimizer.zero_grad()
        ((named(batch) - 1).square() + (unnamed(batch) - 1).square()).mean().backward()
        optimizer.step()
"""


def verify(folder):
    os.chdir(folder)
    (folder / "job.py").write_text(SCRIPT)
    verification = Verification(Launcher(("job.py",), folder / "scratch", 60, 1), 2, 3)
    return verification.repeat(is_fresh=False), verification.ranks()


def test_a_network_that_is_not_named_is_found_in_the_uneven_step(tmp_path):
    repeat, ranks = run_alone(verify, tmp_path)
    assert (repeat.result, ranks.result) == ("same", "differs"), (repeat, ranks)
    assert "step 3 of epoch 2, the gradient" in ranks.summary
    assert "missing from network=, the batch may be a copy" in ranks.cause
