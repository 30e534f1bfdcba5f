"""The networks that the user has named to any engine or loader, for an evaluation that names none.

Their syncing must be turned off, or they would wait for a rank that has run out of batches.
"""

import itertools
import weakref
from collections.abc import Sequence

import torch

from epochwise.ranks.control import ControlGroup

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


def _outline(network: torch.nn.Module) -> tuple[str, list[str]]:
    return type(network).__name__, [name for name, _ in network.named_buffers()]
