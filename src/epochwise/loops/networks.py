"""The networks that an evaluation may run, if `prepare` got none. They must not wait for a rank with no batch."""

import itertools
import weakref
from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from epochwise.ranks.control import ControlGroup
from epochwise.utils.instances import instances_of

_named: "weakref.WeakValueDictionary[int, torch.nn.Module]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def remember(networks: Sequence[torch.nn.Module]) -> None:
    """All ranks name the same networks in the same order, so a number stands for one network on all of them."""
    for network in networks:
        if not any(each is network for each in _named.values()):
            _named[next(_numbers)] = network


def evaluated_networks(control: ControlGroup) -> tuple[torch.nn.Module, ...]:
    """All ranks call this together, and get replicas of the same networks."""
    named = dict(_named)
    everyone = control.exchange({number: _outline(network) for number, network in named.items()})
    # A network that the script has dropped may have been collected on some ranks only.
    common = [
        number for number in named if all(each.get(number) == everyone[control.rank][number] for each in everyone)
    ]
    return tuple(named[number] for number in common)


def unnamed_wrappers(control: ControlGroup) -> tuple[torch.nn.Module, ...]:
    """The DDP wrappers that exist, if all ranks have the same buffers in them. Else only DDP can pair them up."""
    wrappers = [each for each in instances_of(DistributedDataParallel) if "modules_buffers" in vars(each)]
    own = {repr([buffer.double().sum().item() for buffer in wrapper.buffers()]) for wrapper in wrappers}
    return tuple(wrappers) if all(each == own for each in control.exchange(own)) else ()


def _outline(network: torch.nn.Module) -> tuple[str, list[str]]:
    return type(network).__name__, [name for name, _ in network.named_buffers()]
