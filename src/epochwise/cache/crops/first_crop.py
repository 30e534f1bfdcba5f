"""Stands in for the first crop after the cached part, and gives it what is known about the cached record."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch
from monai import transforms as T
from monai.data import MetaTensor

from epochwise.cache.crops.deferred import Deferred, Record
from epochwise.cache.crops.label_index import LabelIndex, Voxels
from epochwise.cache.crops.narrow import widened
from epochwise.cache.crops.stand_in import StandIn
from epochwise.cache.crops.views import ViewCropper
from epochwise.formats.codec import Narrowed
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import plain, times_written, with_meta, without_voxels
from epochwise.utils.walk import replaced

_GUIDED: dict[type, type] = {
    T.RandCropByPosNegLabeld: T.RandCropByPosNegLabel,
    T.RandCropByLabelClassesd: T.RandCropByLabelClasses,
}
_PLAIN = (T.RandSpatialCropd, T.RandSpatialCropSamplesd)
_INDEX_KEYS = ("fg_indices_key", "bg_indices_key", "indices_key")
_COUNTABLE = (torch.float32, torch.float64, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool)
_LARGE = 2**18  # Bytes. Copying a smaller volume is quicker than reading its entry again.


class Entry(Protocol):
    """The cache entry that a record has come from."""

    def remember(self, fact: str, work_out: Callable[[], bytes]) -> bytes:
        """A fact about the record, worked out once per machine."""

    def read_again(self) -> object:
        """The record on a copy-on-write map of its own, or None if it has been removed."""


class Served(NamedTuple):
    """The record that is on its way to the crop."""

    volumes: dict[Hashable, tuple[Any, ...]]  # the `identity` of each volume as it left the cache
    dtypes: dict[Hashable, torch.dtype]  # the true dtypes of the volumes that are still narrow
    entry: Entry | None


current = threading.local()  # `current.served` is the `Served` of the record that this thread is working on


class FirstCrop(StandIn):
    def __init__(self, crop: T.MapTransform, *, is_first: bool) -> None:
        super().__init__(crop)
        self._is_first = is_first  # whether the crop comes directly after the cached part

    def run(self, record: Any, lazy: bool) -> object:
        crop, served = self.transform, current.served
        dtypes = served.dtypes
        lists = self._lists(record, served) if type(crop) in _GUIDED and is_on("label_index") else None
        searches = type(crop) in _GUIDED and lists is None
        if searches or lazy:
            if dtypes:
                record = widened(record, dtypes)
            dtypes = {}
        uncropped = {} if searches else self._uncropped(record, served)
        if uncropped:
            record = record | {key: without_voxels(each) for key, each in uncropped.items()}
        if lists is not None:
            names = [name for name in _INDEX_KEYS if hasattr(crop, name)]
            record = record | dict(zip(names, lists if len(names) == 2 else [lists]))
            crop = replaced(crop, **{name: name for name in names})
        if (lists is not None or type(crop.cropper) is T.RandSpatialCrop) and is_on("crop_views"):
            crop = replaced(crop, cropper=ViewCropper(crop.cropper))
        result = crop(record, lazy=lazy)
        for number, sample in enumerate(result if isinstance(result, list) else [result]):
            sample.update({key: Deferred(sample[key], dtype) for key, dtype in dtypes.items()})
            if uncropped:
                # The record is on a map of its own, so the first sample can have its volumes.
                takes_them = number == 0 and _are_apart(uncropped, served)
                copies = uncropped if takes_them else _copies(uncropped, served.entry)
                sample.update({key: with_meta(plain(copies[key]), sample[key]) for key in uncropped if key in sample})
        return result

    def _uncropped(self, record: Record, served: Served) -> dict[Hashable, torch.Tensor]:
        """The large volumes of which MONAI would give each sample a whole copy."""
        crop = self.transform
        if served.entry is None or not self._is_first or type(crop) is T.RandSpatialCropd or not is_on("remapping"):
            return {}
        whole = [key for key, found in served.volumes.items() if found and key not in crop.keys]
        return {key: record[key] for key in whole if plain(record[key]).nbytes >= _LARGE}

    def _lists(self, record: Record, served: Served) -> Any:
        """The lists of voxels that the crop chooses its centres from, or None if MONAI must search the label itself."""
        crop, cropper = self.transform, self.transform.cropper
        given = [getattr(crop, name, None) for name in _INDEX_KEYS]
        given += [getattr(cropper, name, None) for name in ("fg_indices", "bg_indices", "indices")]
        if served.entry is None or type(record) is not dict or any(each is not None for each in given):
            return None
        keys = [crop.label_key, *([crop.image_key] if record.get(crop.image_key) is not None else [])]
        if any(not served.volumes.get(key) or identity(record.get(key)) != served.volumes[key] for key in keys):
            return None
        shapes = [served.volumes[key][1] for key in keys]
        if len({shape[1:] for shape in shapes}) > 1 or (
            shapes[0][0] == 1 and getattr(cropper, "num_classes", 2) is None
        ):
            return None
        label, *image = (_voxels(record[key], served.dtypes.get(key)) for key in keys)
        index = LabelIndex(cropper, label, image[0] if image else None, shapes[0])
        return index.lists(served.entry.remember(f"{keys} {index.settings}", index.count))


def _are_apart(volumes: dict[Hashable, torch.Tensor], served: Served) -> bool:
    """Whether none of these volumes is also under another key."""
    addresses = [found[0] for found in served.volumes.values() if found]
    return all(addresses.count(served.volumes[key][0]) == 1 for key in volumes)


def _copies(volumes: dict[Hashable, torch.Tensor], entry: Entry) -> dict[Hashable, torch.Tensor]:
    """Copy the volumes by mapping their entry again, which costs nothing until a copy is written to."""
    again = entry.read_again()
    stored = again.value if isinstance(again, Narrowed) else again
    copies: dict[Hashable, torch.Tensor] = {}
    for key, volume in volumes.items():
        twin: Any = stored.get(key) if isinstance(stored, dict) else None
        # The entry may be gone, or hold this volume narrow. And two keys for one volume need a copy each.
        fits = isinstance(twin, torch.Tensor) and identity(twin)[1:3] == identity(volume)[1:3]
        is_taken = fits and any(each.data_ptr() == plain(twin).data_ptr() for each in copies.values())
        copies[key] = plain(twin) if fits and not is_taken else plain(volume).clone()
    return copies


def _voxels(volume: torch.Tensor, dtype: torch.dtype | None) -> Voxels:
    flat = plain(volume).flatten(1)
    return lambda start, stop: flat[:, start:stop].to(dtype or flat.dtype)


def identity(volume: Any) -> tuple[object, ...]:
    """A value that stays equal while the voxels do, if only torch writes to them. Empty if the volume is unsuitable."""
    if type(volume) not in (torch.Tensor, MetaTensor) or getattr(volume, "pending_operations", None):
        return ()
    values = plain(volume)
    if values.dtype not in _COUNTABLE or values.layout != torch.strided or values.ndim < 2 or values.requires_grad:
        return ()
    usable = values.is_cpu and values.numel() and values.is_contiguous() and not values.is_inference()
    if not usable:
        return ()
    # A transform that writes through numpy returns the same address in a new storage, with a count of writes of 0.
    return values.data_ptr(), values.shape, values.dtype, times_written(values), values.untyped_storage()._cdata


def is_known_crop(crop: object) -> bool:
    stock = type(crop) in _PLAIN or _GUIDED.get(type(crop)) is type(getattr(crop, "cropper", None))
    return stock and not any(callable(each) and name != "cropper" for name, each in vars(crop).items())
