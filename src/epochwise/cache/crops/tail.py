"""The part of a pipeline after the cache, with a stand-in for each transform that has a shortcut."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from monai import config
from monai import transforms as T

from epochwise.cache.crops.augmentation import AUGMENTATIONS, Augmentation
from epochwise.cache.crops.deferred import Deferred, computed
from epochwise.cache.crops.first_crop import Entry, FirstCrop, Served, current, identity, is_known_crop
from epochwise.cache.crops.masks import NORMALIZATIONS, Normalization
from epochwise.cache.crops.narrow import narrowed, widened
from epochwise.cache.crops.stand_in import StandIn, is_stock
from epochwise.formats.codec import Narrowed
from epochwise.utils.pipeline import Leaf, is_sequence, leaves
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import plain
from epochwise.utils.walk import reachable, replaced

# Transforms that return their volumes as they are or as new ones, and that work on no key but their own.
_ONLY_READING = (*AUGMENTATIONS, T.EnsureTyped, T.ToTensord, T.CastToTyped, T.RandAffined, T.SpatialPadd)
_ONLY_OWN_KEYS = (T.Lambdad, T.NormalizeIntensityd, T.ScaleIntensityd, T.ScaleIntensityRanged, T.RandAdjustContrastd)


class Tail:
    def __init__(self, transform: Callable[[object], object]) -> None:
        flat = leaves(transform)
        before = list(itertools.takewhile(_is_monais_own, flat))
        crop = next((leaf for leaf in before if is_known_crop(leaf.transform)), None)
        if crop is not None and sum(leaf.transform is crop.transform for leaf in flat) > 1:
            crop = None
        is_next = crop is not None and crop is flat[0] and not crop.lazy and "applies pending" not in crop.context
        self._narrow_keys = _keys_to_narrow(flat[0].transform, flat[1:]) if is_next else ()
        steps = [
            FirstCrop(leaf.transform, is_first=is_next) if leaf is crop else _stand_in_for(leaf.transform)
            for leaf in flat
        ]
        for number, step in enumerate(steps):
            if isinstance(step, StandIn):
                step.may_wait = _waiting_rule(steps[number + 1 :], self._narrow_keys)
        self._has_stand_ins = any(isinstance(step, StandIn) for step in steps)
        self._run = _with(transform, iter(steps)) if self._has_stand_ins else transform

    def compact(self, record: object) -> object:
        return narrowed(record, self._narrow_keys) if is_on("narrow_labels") else record

    def __call__(self, record: Any, entry: Entry | None, *, for_stacking: bool) -> object:
        """Run the tail on a record. `entry` is None for a record that did not come out of the cache.

        The result may hold deferred volumes only `for_stacking`.
        """
        record, dtypes = (record.value, record.dtypes) if isinstance(record, Narrowed) else (record, {})
        # With the shortcut off, a stored entry may still be narrow, and is widened here.
        narrow_keys = self._narrow_keys if is_on("narrow_labels") else ()
        if others := {key: dtype for key, dtype in dtypes.items() if key not in narrow_keys}:
            record = widened(record, others)
            dtypes = {key: dtypes[key] for key in dtypes if key not in others}
        if not self._has_stand_ins:
            return self._run(record)
        volumes = {key: identity(each) for key, each in record.items()} if type(record) is dict else {}
        served = Served(volumes, dtypes, entry)
        outer = getattr(current, "served", None)
        current.served = served
        try:
            result = self._run(record)  # `record` stays alive meanwhile, so no other volume can get its addresses.
        finally:
            current.served = outer
        # Only volumes on the entry's own map may stay deferred. Any other memory may be written to before the batch is
        # stacked, as by a reader that has one buffer.
        own_map = {found[0] for found in volumes.values() if found} if for_stacking and entry else set()
        return computed(result, lambda _, volume: _start_of_memory(volume.source) in own_map)


def _stand_in_for(transform: object) -> object:
    if config.USE_META_DICT:  # Then each transform reads the metadata of all keys.
        return transform
    if is_stock(transform, AUGMENTATIONS):
        return Augmentation(transform)
    return Normalization(transform) if is_stock(transform, NORMALIZATIONS) else transform


def _keys_to_narrow(crop: Any, later: list[Leaf]) -> tuple[Hashable, ...]:
    """The keys of the crop that may be stored narrow.

    MONAI's samples share their voxels where they overlap, and widened samples do not. A later write would show the
    difference, so a key that may be written to stays wide.
    """
    if getattr(crop.cropper, "num_samples", 1) == 1:
        return crop.keys
    return tuple(key for key in crop.keys if not any(_may_write(leaf, key) for leaf in later))


def _may_write(leaf: Leaf, key: Hashable) -> bool:
    transform = leaf.transform
    if type(transform) in (*_ONLY_READING, *_ONLY_OWN_KEYS) and key not in transform.keys:
        return False
    return not (type(transform) in _ONLY_READING and _is_monais_own(leaf))


def _waiting_rule(later: list[object], narrow_keys: tuple[Hashable, ...]) -> Callable[[Hashable, Deferred], bool]:
    """Whether a volume may stay deferred until the next augmentation, or until the end."""
    steps = itertools.takewhile(lambda step: not isinstance(step, Augmentation), later)
    between = [step.transform if isinstance(step, StandIn) else step for step in steps]
    if not between:
        return lambda key, volume: True
    # The transforms in between may write into another volume. Only a narrow volume is sure to share no memory with it.
    untouched = [key for key in narrow_keys if all(_leaves_alone(each, key) for each in between)]
    return lambda key, volume: key in untouched and volume.is_narrow and not config.USE_META_DICT


def _start_of_memory(volume: torch.Tensor) -> int:
    return plain(volume).untyped_storage().data_ptr()


def _leaves_alone(transform: Any, key: Hashable) -> bool:
    return type(transform) in _ONLY_OWN_KEYS and key not in transform.keys


def _is_monais_own(leaf: Leaf) -> bool:
    """Whether the leaf runs only MONAI's code. Other code might write to a volume unseen, or need its real dtype."""
    if isinstance(leaf.transform, T.Lambda | T.Lambdad | T.Compose) or hasattr(leaf.transform, "name"):
        return False
    homes = (getattr(each, "__module__", None) or "" for each in reachable(leaf.transform) if callable(each))
    is_stock = type(leaf.transform).__module__.startswith("monai.transforms.")
    return is_stock and all(home.partition(".")[0] in ("monai", "torch", "numpy", "builtins") for home in homes)


def _with(transform: Any, steps: Iterator[object]) -> Any:
    """The pipeline with `steps` in the places of its leaves."""
    if is_sequence(transform):
        return replaced(transform, transforms=tuple(_with(each, steps) for each in transform.transforms))
    return next(steps)
