"""Warns if the ranks' copies of a network have drifted apart, as they do without DDP."""

import math
from collections.abc import Sequence

import torch

from epochwise.ranks.control import ControlGroup
from epochwise.utils.messages import warn


def compare_replicas(networks: Sequence[torch.nn.Module], control: ControlGroup) -> None:
    everyone = control.exchange([_checksums(network) for network in networks])
    for network, sums in zip(networks, zip(*everyone)):
        if odd_ones := [rank for rank, each in enumerate(sums) if not all(map(_same, each, sums[0]))]:
            warn(
                f"The replicas of {type(network).__name__} differ between {control.name([0])} and "
                f"{control.name(odd_ones)}, so each has learned from its own records only. Wrap it in "
                "torch.nn.parallel.DistributedDataParallel, or average its gradients before each step."
            )


@torch.no_grad()
def _checksums(network: torch.nn.Module) -> list[float]:
    # The exact type leaves out sharded and lazy parameters, which cannot be compared.
    trained = [each for each in network.parameters() if each.requires_grad and type(each) is torch.nn.Parameter]
    return [each.abs().sum().item() for each in trained if not each.is_meta]


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5) or not math.isfinite(first + second)
