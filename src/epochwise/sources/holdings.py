"""What can be told about a dataset of an unknown class without loading from it."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from epochwise.cache.keys.describe import digest
from epochwise.sources.survey import Survey
from epochwise.utils.code import closure_values, functions_of, global_values, mentions
from epochwise.utils.generators import GENERATOR_TYPES
from epochwise.utils.walk import defines

_SAMPLED = 64
_PLAIN = (str, bytes, int, float, range, slice, np.generic, os.PathLike)
_NO_DATA = (*GENERATOR_TYPES, ModuleType, logging.Logger, type(None))
_RANK = re.compile(r"^(get_|local_|global_)?rank$", re.IGNORECASE)


class Holdings(NamedTuple):
    state: bytes | None  # A digest of all the data that the dataset holds, or None if its code asks for the rank.
    records: bytes | None  # A digest of its lists that have an entry for each record, or None if it has no such list.


def holdings_of(dataset: Any) -> Holdings:
    functions = [each for each in functions_of(dataset) if each.__name__ != "__init__"]
    roots = [dataset, *(value for each in functions for value in (global_values(each) | closure_values(each)).values())]
    samples = [pair for root in roots for pair in _samples_of(root, 0, set())]
    lists = "".join(text for length, text in samples if length == len(dataset))
    state = None if any(mentions(each, _RANK) for each in functions) else digest("".join(text for _, text in samples))
    return Holdings(state, digest(lists) if lists else None)


def _samples_of(value: Any, depth: int, seen: set[int]) -> Iterator[tuple[int | None, str]]:
    """Yield (length, text of a sample) for each list or array in `value`, and (None, text) for each plain value."""
    if isinstance(value, _PLAIN):
        # A dataset may keep its process id to notice a fork. That differs by rank, but is not data.
        yield None, "pid" if type(value) is int and value == os.getpid() else repr(value)
    elif id(value) in seen or depth > 4 or callable(value) or isinstance(value, _NO_DATA):
        return
    elif isinstance(value, np.ndarray | torch.Tensor):
        yield len(value) if value.ndim else None, repr(Survey.of([value]).start()) if value.ndim else repr(value)
    elif defines(value, "iloc"):
        yield len(value), value.iloc[:: len(value) // _SAMPLED + 1].to_csv()
    elif isinstance(value, list | tuple | set | frozenset | Mapping):
        seen.add(id(value))
        items = value.items() if isinstance(value, Mapping) else value
        sample = list(islice(items, 0, None, len(value) // _SAMPLED + 1))
        parts = [each for item in sample for each in _samples_of(item, depth + 1, seen)]
        folder = os.path.commonprefix([text for _, text in parts if "/" in text]).rpartition("/")[0]  # noqa: RUF071
        # The common folder is kept apart, because it may differ by machine.
        yield len(value), "".join(text.removeprefix(folder) for _, text in parts)
        yield None, folder
        yield from (pair for pair in parts if pair[0] is not None and len(value) <= _SAMPLED)
    else:
        seen.add(id(value))
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        for name in (*getattr(value, "__dict__", ()), *slots):
            yield from _samples_of(getattr(value, name, None) if name[:2] != "__" else None, depth + 1, seen)
