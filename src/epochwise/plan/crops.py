"""How MONAI's random crops are planned. A crop only narrows the view of a volume."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from monai import transforms as T
from monai.utils import fall_back_tuple

from epochwise.formats.codec import Narrowed
from epochwise.plan.execute import voxels_of
from epochwise.plan.label_index import LabelIndex, Voxels
from epochwise.plan.sample import NO_KEY, Planning, Values, memory_of, real, settle
from epochwise.plan.volume import Unplannable, Volume, require, translation
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import plain, with_meta

_INDEX_KEYS = ("fg_indices_key", "bg_indices_key", "indices_key")
_LARGE = 2**18  # Bytes. Copying a smaller volume is quicker than reading its entry again.


def plan_crop(transform: Any, values: Values, planning: Planning) -> None:
    volumes = list(planning.volumes(transform, values).values())
    cropper = getattr(transform, "cropper", transform)
    require(all(each.size == volumes[0].size for each in volumes))
    cropper.randomize(volumes[0].size)
    for volume in volumes:
        volume.track(planning.tracks)
        _crop(volume, cropper, _drawn_window(cropper, volume))


def plan_samples(transform: Any, values: Values, planning: Planning) -> list[Values]:
    volumes = planning.volumes(transform, values)
    outer = transform if NO_KEY in values else transform.cropper
    require(type(outer.cropper) is T.RandSpatialCrop and outer.cropper.tracing)
    transform.randomize()
    samples = _samples(transform, values, outer.num_samples, planning)
    for key, volume in _by_key(transform, volumes, outer.num_samples, planning).items():
        if outer is not transform:
            outer.set_random_state(seed=int(transform.sub_seed))
        for number, sample in enumerate(samples):
            sample[key] = twin = volume.twin()
            outer.cropper.randomize(volume.size)
            _crop(twin, outer.cropper, _drawn_window(outer.cropper, twin))
            _number(twin, outer, {"patch_index": number})
    return samples


def plan_guided(transform: Any, values: Values, planning: Planning) -> list[Values]:
    """The crops whose centres are chosen by a label."""
    volumes = planning.volumes(transform, values)
    cropper = transform if NO_KEY in values else transform.cropper
    if cropper is transform:
        cropper.randomize(cropper.label, image=cropper.image)
    else:
        label, image = values.get(transform.label_key), values.get(transform.image_key)
        require(isinstance(label, Volume | torch.Tensor))
        lists = [values.pop(getattr(transform, name), None) for name in _INDEX_KEYS if hasattr(transform, name)]
        own = [getattr(cropper, name.removesuffix("_key")) for name in _INDEX_KEYS if hasattr(transform, name)]
        if all(each is None for each in (*lists, *own)):
            lists = indexed(transform, values, planning) or lists
        if any(given is None and kept is None for given, kept in zip(lists, own)):
            planning.load(None)
            label, image = _searchable(label), _searchable(image)
        cropper.randomize(label, *lists, image)
    samples = _samples(transform, values, cropper.num_samples, planning)
    for key, volume in _by_key(transform, volumes, cropper.num_samples, planning).items():
        size = fall_back_tuple(cropper.spatial_size, volume.size)
        for number, (sample, centre) in enumerate(zip(samples, cropper.centers)):
            sample[key] = twin = volume.twin()
            _crop(twin, "SpatialCrop", _around(centre, size))
            _number(twin, cropper, {"patch_index": number, "crop_center": centre})
    return samples


def _drawn_window(cropper: Any, volume: Volume) -> tuple[slice, ...]:
    if cropper.random_center:
        return cropper._slices
    return _around([each // 2 for each in volume.size], fall_back_tuple(cropper._size, volume.size))


def _around(centre: list[int], size: tuple[int, ...]) -> tuple[slice, ...]:
    starts = [max(middle - int(each) // 2, 0) for middle, each in zip(centre, size, strict=True)]
    return tuple(slice(start, start + int(each)) for start, each in zip(starts, size))


def _crop(volume: Volume, cropper: T.TraceableTransform | str, window: tuple[slice, ...]) -> None:
    edges = [each.indices(whole)[:2] for each, whole in zip(window, volume.size)]
    cropped = [edge for (start, stop), whole in zip(edges, volume.size) for edge in (start, whole - stop)]
    volume.trace(cropper, volume.size, {"cropped": cropped})
    volume.move(translation([each.start for each in window]))
    volume.crop(tuple(slice(*each) for each in edges))


def _number(volume: Volume, cropper: T.TraceableTransform, notes: dict[str, object]) -> None:
    volume.notes = (volume.notes or {}) | notes
    volume.wrap_trace(cropper)


def _by_key(transform: Any, volumes: dict[int, Volume], count: int, planning: Planning) -> dict[Hashable, Volume]:
    """The volumes, ready to be cropped several times."""
    for volume in volumes.values():
        volume.track(planning.tracks)
        if count > 1 and not volume.can_look_ahead:  # Otherwise each sample would do that work again.
            settle(volume)
    return {getattr(transform, "keys", [NO_KEY])[number]: volume for number, volume in volumes.items()}


def _samples(transform: Any, values: Values, count: int, planning: Planning) -> list[Values]:
    """The samples, each with a copy of its own of all that is not cropped."""
    samples = [dict(values) for _ in range(count)]
    others = [key for key in values if key not in getattr(transform, "keys", [NO_KEY])]
    memories = [memory_of(each) for each in values.values()] if others else []
    for key in others:
        value, is_apart = real(values[key]), memories.count(memory_of(values[key])) == 1
        is_large = isinstance(value, torch.Tensor) and plain(value).nbytes >= _LARGE
        is_mapped = is_large and is_apart and key in planning.unseen and getattr(values[key], "is_whole", True)
        for number, sample in enumerate(samples):
            sample[key] = _mapped_again(value, key, number, planning) if is_mapped else copy.deepcopy(value)
    planning.unseen.difference_update(others)
    return samples


def _mapped_again(value: Any, key: Hashable, number: int, planning: Planning) -> object:
    """A copy that costs nothing until it is written to. The first sample takes the record's own map."""
    if not number:
        return value
    again = planning.origin and planning.origin.read_again()
    stored = again.value if isinstance(again, Narrowed) else again
    twin = stored.get(key) if isinstance(stored, dict) else None
    if not isinstance(twin, torch.Tensor) or twin.dtype != value.dtype:  # The entry is gone, or holds it narrow.
        return copy.deepcopy(value)
    return with_meta(plain(twin), copy.deepcopy(with_meta(torch.empty(0, device="cpu"), value)))


def _searchable(value: object) -> object:
    if type(value) is not Volume:
        return value
    if value.operations:
        settle(value)
    twin = value.twin()
    twin.device = None
    return voxels_of(twin)


def indexed(transform: Any, values: Values, planning: Planning) -> Any:
    """The lists of voxels that the crop chooses its centres from, or None if MONAI must search the label itself."""
    cropper = transform.cropper
    keys = [transform.label_key, *([transform.image_key] if values.get(transform.image_key) is not None else [])]
    if planning.origin is None or not planning.unseen.issuperset(keys) or not is_on("label_index"):
        return None
    try:
        label, *image = (each if type(each) is Volume else Volume.of(each) for each in map(values.get, keys))
    except Unplannable:
        return None
    if not all(
        each.is_whole and each.size == label.size and each.source.flags.c_contiguous for each in (label, *image)
    ):
        return None
    if label.dtype == torch.float16 or (label.shape[0] == 1 and getattr(cropper, "num_classes", 2) is None):
        return None
    origin = planning.origin
    bright = _voxels(image[0], planning) if image else None
    index = LabelIndex(cropper, _voxels(label, planning), bright, torch.Size(label.shape))

    def count() -> bytes:
        origin.load()
        return index.count()

    lists = index.lists(origin.remember(f"{keys} {index.settings}", count))
    return lists if type(cropper) is T.RandCropByPosNegLabel else [lists]


def _voxels(volume: Volume, planning: Planning) -> Voxels:
    flat, dtype = volume.source.reshape(len(volume.source), -1), volume.dtype

    def between(start: int, stop: int) -> torch.Tensor:
        planning.load([part := flat[:, start:stop]])
        return torch.from_numpy(part).to(dtype)

    return between
