"""Finds the networks that an evaluation may run when `prepare` was given none.

Their syncing must be turned off, or they would wait for a rank that has run out of batches.
"""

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
    """Number the networks. All ranks name the same ones in the same order, so a number means the same on each."""
    for network in networks:
        if not any(each is network for each in _named.values()):
            _named[next(_numbers)] = network


def evaluated_networks(control: ControlGroup) -> tuple[torch.nn.Module, ...]:
    """The remembered networks that exist on every rank. This is a collective."""
    named = dict(_named)
    everyone = control.exchange({number: _outline(network) for number, network in named.items()})
    # A network that the script has dropped may have been collected on some ranks only.
    common = [
        number for number in named if all(each.get(number) == everyone[control.rank][number] for each in everyone)
    ]
    return tuple(named[number] for number in common)


def unnamed_wrappers(control: ControlGroup) -> tuple[torch.nn.Module, ...]:
    """All DDP wrappers in the process, if their buffers are the same on all ranks.

    If the buffers differ, none is returned, because only DDP knows which wrappers of two ranks belong together.
    """
    wrappers = [each for each in instances_of(DistributedDataParallel) if "modules_buffers" in vars(each)]
    own = {repr([buffer.double().sum().item() for buffer in wrapper.buffers()]) for wrapper in wrappers}
    return tuple(wrappers) if all(each == own for each in control.exchange(own)) else ()


def _outline(network: torch.nn.Module) -> tuple[str, list[str]]:
    return type(network).__name__, [name for name, _ in network.named_buffers()]
