"""How formats 2 and 3 chose whether presharded ranks share a seed. They did not store that choice, so it is made again.

It matters only for data that is whole under either choice, and whose used records do not show which was made.
"""

import os
import re
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from epochwise.order.seeds import derive
from epochwise.utils.code import closure_values, global_values, is_library, nested_code
from epochwise.utils.walk import reachable

_WORLD = re.compile(r"world|replicas|nproc|^(num_|n_)?ranks$", re.IGNORECASE)
_SAMPLED = 64

Evidence = tuple[list[int], list[str]]  # the places of the integers that equal the rank, and a sample of the records


def shared_one_seed(
    version: int,
    loader: object,
    rank: int,
    text: Callable[[object], str],
    exchange: Callable[[Evidence], list[Evidence]],
) -> bool:
    """Format 2 shared one if the code named the world size. Format 3 did unless the data was split beforehand."""
    things = list(
        reachable([loader, *(getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))])
    )
    functions = [function for thing in things for function in _functions_of(thing)]
    holders = [each for each in things if not isinstance(each, type | ModuleType)]
    if version == 2:
        codes = [code for function in functions for code in nested_code(function.__code__)]
        names = [name for code in codes for name in (*code.co_names, *code.co_freevars, *code.co_consts)]
        names += [name for holder in holders for name in getattr(holder, "__dict__", ())]
        return any(isinstance(name, str) and name.isidentifier() and _WORLD.search(name) for name in names)
    held = (each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in holders)
    values = [
        value
        for each in (*held, *map(global_values, functions), *map(closure_values, functions))
        for value in each.values()
    ]
    places = [place for place, number in enumerate(each for each in values if type(each) is int) if number == rank]
    lists = [each for each in values if isinstance(each, list | tuple | range) or _is_array(each)]
    everyone = exchange((places, _sample(max(lists, key=len, default=()), text)))
    holds_its_rank = bool(set(places).intersection(*(theirs for theirs, _ in everyone)))
    samples = [set(sample) for _, sample in everyone]
    return holds_its_rank or not all(samples) or len(set().union(*samples)) < sum(map(len, samples))


def _functions_of(thing: object) -> list[FunctionType]:
    own = (base for base in type(thing).__mro__ if not is_library(base.__module__))
    members = [thing, *(member for base in own for member in vars(base).values())]
    return [each for each in members if isinstance(each, FunctionType) and not is_library(each.__module__)]


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0


def _sample(records: Sequence[Any], text: Callable[[object], str]) -> list[str]:
    if len(records) < 4 and not all(isinstance(each, str | os.PathLike | dict) for each in records):
        return []
    fields = (each.values() if isinstance(each, dict) else [each] for each in records[:100_000])
    names = ([os.path.basename(x) if isinstance(x, str | os.PathLike) else x for x in each] for each in fields)
    return sorted(map(text, names), key=derive)[:_SAMPLED]
