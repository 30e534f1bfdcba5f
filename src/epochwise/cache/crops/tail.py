"""The part of a pipeline behind the cache, with the shortcuts for its first crop."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from monai import transforms as T
from monai.data import MetaTensor

from epochwise.cache.crops.label_index import LabelIndex, Voxels
from epochwise.cache.crops.narrow import NarrowSample, narrowed, widened
from epochwise.cache.crops.views import ViewCropper
from epochwise.cache.pipeline import Leaf, is_sequence, leaves
from epochwise.utils.codec import Narrowed
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import plain, times_written
from epochwise.utils.walk import leaves_of, reachable, replaced

Remember = Callable[[str, Callable[[], bytes]], bytes]  # a fact about the cached record, worked out once per machine

_GUIDED: dict[type, type] = {
    T.RandCropByPosNegLabeld: T.RandCropByPosNegLabel,
    T.RandCropByLabelClassesd: T.RandCropByLabelClasses,
}
_PLAIN = (T.RandSpatialCropd, T.RandSpatialCropSamplesd)
_INDEX_KEYS = ("fg_indices_key", "bg_indices_key", "indices_key")
_COUNTABLE = (torch.float32, torch.float64, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool)


class _Served(NamedTuple):
    """The cached record that is on its way to the crop."""

    volumes: dict[Hashable, tuple[Any, ...]]  # what `_identity` gave for each
    dtypes: dict[Hashable, torch.dtype]  # of those that are still narrow
    kept: dict[Hashable, torch.dtype]  # those of them that may stay so
    remember: Remember | None


_current = threading.local()


class Tail:
    def __init__(self, transform: Any) -> None:
        flat = leaves(transform)
        before = list(itertools.takewhile(_is_monais_own, flat))
        crop = next((leaf for leaf in before if _is_known(leaf.transform)), None)
        once = crop is not None and sum(leaf.transform is crop.transform for leaf in flat) == 1
        self._crop = crop.transform if crop and once else None
        is_next = crop is not None and crop is flat[0] and not crop.lazy and "applies pending" not in crop.context
        self._narrow_keys = self._crop.keys if self._crop and is_next else ()
        later = [leaf.transform for leaf in flat[1:]]
        self._untouched = [key for key in self._narrow_keys if all(_leaves_alone(each, key) for each in later)]
        self._run = _with(transform, self._crop, _Crop(self._crop)) if self._crop else transform

    def compact(self, record: object) -> Any:
        return narrowed(record, self._narrow_keys) if is_on("narrow_labels") else record

    def __call__(self, record: Any, remember: Remember | None, *, keep_narrow: bool) -> Any:
        """`remember` is None for a record that did not come out of the cache."""
        record, dtypes = (record.value, record.dtypes) if isinstance(record, Narrowed) else (record, {})
        narrow_keys = self._narrow_keys if is_on("narrow_labels") else ()  # A stored entry may be narrow anyway.
        if others := {key: dtype for key, dtype in dtypes.items() if key not in narrow_keys}:
            record, dtypes = widened(record, others), {key: dtypes[key] for key in dtypes if key not in others}
        if self._crop is None:
            return self._run(record)
        volumes = {key: _identity(each) for key, each in record.items()} if type(record) is dict else {}
        kept = {key: dtypes[key] for key in self._untouched if keep_narrow and key in dtypes}
        _current.served = _Served(volumes, dtypes, kept, remember)
        try:
            result = self._run(record)  # `record` stays alive meanwhile, so no other volume gets its addresses
        finally:
            _current.served = None
        return _each(result, functools.partial(_marked, kept)) if kept else result


class _Crop(T.LazyTrait):
    """Takes the crop's place in the pipeline."""

    def __init__(self, crop: Any) -> None:
        self._crop = crop

    lazy = property(lambda self: self._crop.lazy)
    requires_current_data = property(lambda self: self._crop.requires_current_data)

    def __repr__(self) -> str:
        return repr(self._crop)

    def __call__(self, record: Any, lazy: bool | None = None) -> Any:
        crop, served = self._crop, _current.served
        dtypes = served.dtypes
        lists = self._lists(record, served) if type(crop) in _GUIDED and is_on("label_index") else None
        if (type(crop) in _GUIDED and lists is None) or (crop.lazy if lazy is None else lazy):
            record, dtypes = widened(record, dtypes) if dtypes else record, {}
        if lists is not None:
            names = [name for name in _INDEX_KEYS if hasattr(crop, name)]
            record = record | dict(zip(names, lists if len(names) == 2 else [lists]))
            cropper = ViewCropper(crop.cropper) if is_on("crop_views") else crop.cropper
            crop = replaced(crop, cropper=cropper, **{name: name for name in names})
        result = crop(record, lazy=lazy)
        dtypes = {key: dtype for key, dtype in dtypes.items() if key not in served.kept}
        return _each(result, lambda sample: widened(sample, dtypes)) if dtypes else result

    def _lists(self, record: Any, served: _Served) -> Any:
        """None where MONAI must search for itself."""
        crop, cropper = self._crop, self._crop.cropper
        given = [getattr(crop, name, None) for name in _INDEX_KEYS]
        given += [getattr(cropper, name, None) for name in ("fg_indices", "bg_indices", "indices")]
        if served.remember is None or type(record) is not dict or any(each is not None for each in given):
            return None
        keys = [crop.label_key, *([crop.image_key] if record.get(crop.image_key) is not None else [])]
        if any(not served.volumes.get(key) or _identity(record.get(key)) != served.volumes[key] for key in keys):
            return None
        shapes = [served.volumes[key][1] for key in keys]
        if len({shape[1:] for shape in shapes}) > 1 or (
            shapes[0][0] == 1 and getattr(cropper, "num_classes", 2) is None
        ):
            return None
        label, *image = (_voxels(record[key], served.dtypes.get(key)) for key in keys)
        index = LabelIndex(cropper, label, image[0] if image else None, shapes[0])
        return index.lists(served.remember(f"{keys} {index.settings}", index.count))


def _each(result: object, change: Callable[[Any], Any]) -> Any:
    return list(map(change, result)) if isinstance(result, list) else change(result)


def _marked(dtypes: dict[Hashable, torch.dtype], sample: dict[Hashable, Any]) -> NarrowSample:
    marked = NarrowSample(sample)
    marked.dtypes = dtypes
    return marked


def _leaves_alone(transform: Any, key: Hashable) -> bool:
    """MONAI's intensity transforms touch only the keys that their settings hold."""
    if type(transform).__module__ != "monai.transforms.intensity.dictionary":
        return False
    settings = leaves_of(list(vars(transform).values()))
    return key not in transform.keys and not any(type(each) is type(key) and each == key for each in settings)


def _voxels(volume: torch.Tensor, dtype: torch.dtype | None) -> Voxels:
    flat = plain(volume).flatten(1)
    return lambda start, stop: flat[:, start:stop].to(dtype or flat.dtype)


def _identity(volume: Any) -> tuple[object, ...]:
    """Equal for the same voxels, if nothing but torch may have written to them. Empty for what cannot be indexed."""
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


def _is_monais_own(leaf: Leaf) -> bool:
    """Whether it runs no code but MONAI's, which might write to a volume unseen or need its real dtype."""
    if isinstance(leaf.transform, T.Lambda | T.Lambdad | T.Compose) or hasattr(leaf.transform, "name"):
        return False
    homes = (getattr(each, "__module__", None) or "" for each in reachable(leaf.transform) if callable(each))
    is_stock = type(leaf.transform).__module__.startswith("monai.transforms.")
    return is_stock and all(home.partition(".")[0] in ("monai", "torch", "numpy", "builtins") for home in homes)


def _is_known(crop: object) -> bool:
    stock = type(crop) in _PLAIN or _GUIDED.get(type(crop)) is type(getattr(crop, "cropper", None))
    return stock and not any(callable(each) and name != "cropper" for name, each in vars(crop).items())


def _with(transform: Any, old: object, new: object) -> Any:
    if is_sequence(transform):
        return replaced(transform, transforms=tuple(_with(each, old, new) for each in transform.transforms))
    return new if transform is old else transform
