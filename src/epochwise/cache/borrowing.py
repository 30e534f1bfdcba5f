"""A record out of a `CacheDataset`'s own list, with metadata of its own, but without a copy of its volumes."""

import copy
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch.utils.weak import WeakIdKeyDictionary

from epochwise.cache.store.handle import Handle
from epochwise.plan.volume import require
from epochwise.utils.tensors import plain, times_written, with_meta

_CHEAP = 2**16  # bytes
_FIXED = (str, int, float, bytes, type(None), Enum, PurePath, torch.dtype, torch.device, torch.Size)
_FIXED_IN_NUMPY = (np.dtype, np.number, np.bool_)


@dataclass
class _Note:
    """What is known of a cached volume. It holds until torch has seen a write into that volume."""

    writes: int
    read_again: Callable[[], torch.Tensor | None] | None  # gives its voxels on a copy-on-write map of their own
    name: str = field(default_factory=lambda: secrets.token_hex(8))


_notes = WeakIdKeyDictionary()


def note(volume: torch.Tensor, read_again: Callable[[], torch.Tensor | None] | None = None) -> None:
    _notes[volume] = _Note(times_written(plain(volume)), read_again)


def name_volumes(entries: Iterable[object]) -> None:
    """Give each volume a name, which forked workers inherit. Under it, they share what they have found out about it."""
    for entry in entries:
        for volume in _volumes_in(entry):
            if _note_of(volume) is None:
                note(volume)


def _note_of(volume: torch.Tensor) -> _Note | None:
    found = _notes.get(volume)
    return found if found is not None and found.writes == times_written(plain(volume)) else None


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor in the CPU's memory."""
    if type(value) not in (torch.Tensor, MetaTensor):
        return False
    values = plain(value)
    is_special = values.requires_grad or values.is_quantized or values.is_nested
    return values.is_cpu and values.layout == torch.strided and not is_special and 0 not in values.stride()


def _volumes_in(entry: Any) -> list[torch.Tensor]:
    dense: Iterable[Any] = filter(is_dense, entry.values() if type(entry) is dict else [entry])
    return [each for each in dense if (values := plain(each)).ndim > 2 or values.nbytes >= _CHEAP]


class Borrowed:
    """The `RecordOrigin` of its `record`. It raises `Unplannable` if the dataset's own way is the quicker one."""

    def __init__(self, entry: object, facts: Handle | None, *, copies: bool) -> None:
        self._entry = entry
        self._facts = facts
        self._copies = copies  # whether the dataset itself would copy all of the entry
        self._twins: dict[int, Any] = {}
        self.loans: dict[int, torch.UntypedStorage] = {}
        volumes = _volumes_in(entry)
        self._notes = list(map(_note_of, volumes))
        for volume, known in zip(volumes, self._notes):
            voxels = known.read_again() if known and known.read_again else None
            if voxels is None:
                voxels = plain(volume).detach()
                self.loans[voxels.untyped_storage().data_ptr()] = voxels.untyped_storage()
            self._twins[id(volume)] = self._dressed(voxels, volume)
        # A volume that is also held further down gets a copy there, because the plan does not look so deep.
        lent, self._twins = self._twins, {}
        values = entry if type(entry) is dict else {None: entry}
        record = {key: lent[id(each)] if id(each) in lent else self._copy(each) for key, each in values.items()}
        self.record = record if values is entry else record[None]

    def remember(self, fact: str, work_out: Callable[[], bytes]) -> bytes:
        names = [each.name for each in self._notes if each is not None]
        if self._facts is None or len(names) < len(self._notes):
            return work_out()
        return self._facts.remember(f"{names} {fact}", work_out)

    def read_again(self) -> object:
        again = Borrowed(self._entry, self._facts, copies=self._copies)
        return None if again.loans else again.record

    def load(self, views: Iterable[np.ndarray] | None = None) -> None:
        """All of it is in memory."""

    def _copy(self, value: Any) -> object:
        """As `deepcopy`, which would take longer over a header than the plan takes over its crops."""
        kind = type(value)
        if kind is np.ndarray and value.nbytes < _CHEAP and not value.dtype.hasobject:
            return value.copy("K")
        if isinstance(value, (_FIXED, _FIXED_IN_NUMPY)):
            return value
        if kind is tuple:
            return tuple(map(self._copy, value))
        if id(value) in self._twins:
            return self._twins[id(value)]
        twin: Any
        if kind is dict:
            twin = self._twins[id(value)] = {}
            twin.update({key: self._copy(each) for key, each in value.items()})
        elif kind is list:
            twin = self._twins[id(value)] = []
            twin.extend(map(self._copy, value))
        elif is_dense(value) and plain(value).nbytes < _CHEAP:
            twin = self._twins[id(value)] = self._dressed(plain(value).clone(), value)
        else:
            require(self._copies)
            twin = copy.deepcopy(value, self._twins)
        return twin

    def _dressed(self, voxels: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        result = with_meta(voxels, like)
        if result is not voxels:
            vars(result).update({name: self._copy(each) for name, each in vars(like).items()})
        return result
