"""One sample on its way through the plan. Each of its values is a `Volume`, or is as MONAI would hold it."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from monai import transforms as T

from epochwise.plan.execute import voxels_of
from epochwise.plan.volume import Stage, Unplannable, Volume, require
from epochwise.utils.tensors import plain

NO_KEY = object()  # the key of the one value of a sample that is no dict

Values = dict[Hashable, Any]


class RecordOrigin(Protocol):
    """The cache entry that a record has come from."""

    def remember(self, fact: str, work_out: Callable[[], bytes]) -> bytes:
        """A fact about the record, worked out once per machine."""

    def read_again(self) -> object:
        """The record on a copy-on-write map of its own, or None if it has been removed."""

    def load(self, views: Iterable[np.ndarray] | None = None) -> None:
        """Read and check these parts of the volumes that `Tail.cropped_first` names, or all. They are unsafe before."""


@dataclass
class Planning:
    """What the transforms need to know while one record is planned."""

    origin: RecordOrigin | None
    tracks: bool  # `get_track_meta()`
    seeds_noise: bool  # whether the executor may draw noise
    stage: Stage = (0, "")
    # The keys under which no code of MONAI's or of the user's has yet seen the value that the cache has served.
    unseen: set[Hashable] = field(default_factory=set)
    loans: Mapping[int, torch.UntypedStorage] = field(default_factory=dict)  # by address, what nothing may write to
    is_loaded: bool = True  # If not, voxels of the record may only be looked at after `load`.

    def load(self, views: Iterable[np.ndarray] | None) -> None:
        if not self.is_loaded and self.origin is not None:
            self.origin.load(views)

    def volumes(self, transform: Any, values: Values) -> dict[int, Volume]:
        """The volumes that a transform works on, by the number of their key. Their types are as yet unchanged."""
        if not isinstance(transform, T.MapTransform):
            require(NO_KEY in values)
            return {0: self.volume(values, NO_KEY)}
        keys = transform.keys
        found = {number: self.volume(values, key) for number, key in enumerate(keys) if key in values}
        require(found and (len(found) == len(keys) or transform.allow_missing_keys) and len(set(keys)) == len(keys))
        return found

    def volume(self, values: Values, key: Hashable) -> Volume:
        value = values[key]
        if type(value) is not Volume:
            require(not isinstance(value, np.ndarray))  # MONAI makes a tensor of it, and the next transform plans that.
            value = Volume.of(value)
            # What a transform does under one key could show under another that has the same memory.
            require(not any(memory_of(each) == value.memory for name, each in values.items() if name != key))
            values[key] = value
        value.stage = self.stage
        return value


def memory_of(value: object) -> int | None:
    if type(value) is Volume:
        return value.memory if value.is_view else None
    if isinstance(value, torch.Tensor) and (values := plain(value)).layout == torch.strided:
        return values.untyped_storage().data_ptr()
    return None


def array_of(value: object) -> np.ndarray | None:
    """The voxels that a plan reads, or would read if the value had one."""
    try:
        return (value if type(value) is Volume else Volume.of(value)).source
    except Unplannable:
        return None


def real(value: object) -> object:
    """The value as MONAI would hold it."""
    return value.dressed(voxels_of(value)) if type(value) is Volume else value


def settle(volume: Volume) -> None:
    """Do all that is due, and go on from the result. It stays on the CPU until it is needed on its device."""
    device, volume.device, volume.is_view = volume.device, None, False
    voxels = voxels_of(volume)
    volume.source, volume.loads_as, volume.operations = voxels.numpy(), volume.dtype, []
    volume.device, volume.memory, volume.is_view = device, voxels.untyped_storage().data_ptr(), device is None
