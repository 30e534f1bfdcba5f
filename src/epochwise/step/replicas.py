"""Checks that the ranks' copies of a network have not drifted apart, as they do without DDP."""

import math
from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from epochwise.ranks.control import ControlGroup
from epochwise.step.sharding import fsdp_modules, unknown_wrapper
from epochwise.step.weights import modules_of
from epochwise.utils.messages import EpochwiseError, warn


def compare_replicas(networks: Sequence[torch.nn.Module], control: ControlGroup) -> None:
    everyone = control.exchange([_checksums(network) for network in networks])
    for network, sums in zip(networks, zip(*everyone)):
        if odd_ones := [rank for rank, each in enumerate(sums) if not all(map(_same, each, sums[0]))]:
            ranks = f"{control.name([0])} and {control.name(odd_ones)}"
            found = f"The replicas of {type(network).__name__} differ between {ranks}"
            # A wrapper may have been told to leave some parameters to each rank.
            if modules_of([network], DistributedDataParallel) or fsdp_modules([network]) or unknown_wrapper([network]):
                warn(f"{found}. Unless you intend that, some of its gradients are not averaged.")
            else:
                raise EpochwiseError(
                    f"{found}, so each has learned from its own records only. Wrap it in DistributedDataParallel, or "
                    "average its gradients before each step. To train a model on each rank, pass local=True."
                )


@torch.no_grad()
def _checksums(network: torch.nn.Module) -> list[float]:
    # The exact type leaves out sharded and lazy parameters, which cannot be compared.
    trained = [each for each in network.parameters() if each.requires_grad and type(each) is torch.nn.Parameter]
    return [each.abs().sum().item() for each in trained if not each.is_meta]


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5) or not math.isfinite(first + second)
