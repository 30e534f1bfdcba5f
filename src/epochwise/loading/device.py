"""Cuts a pipeline at its first transform for an accelerator.

The workers run the *head*, which comes before the cut. The training process runs the *tail*, which is the rest.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from monai.data import CacheDataset, Dataset, PersistentDataset

from epochwise.cache.dataset import own_copy
from epochwise.cache.keys.code import describe_record, describe_transform
from epochwise.cache.keys.describe import Undescribable, digest
from epochwise.cache.keys.drift import Drift
from epochwise.cache.transform import CachedTransform
from epochwise.plan.tail import Delivery, Tail
from epochwise.sources.held import Held
from epochwise.sources.indexed import is_plain, load_of
from epochwise.sources.load import Load, Loadable
from epochwise.sources.rewire import rewire
from epochwise.sources.seeding import RecordSeeder
from epochwise.utils.generators import GlobalState, device_states
from epochwise.utils.pipeline import Leaf, is_deterministic, leaves, part, safe_cut, targets_accelerator
from epochwise.utils.walk import leaves_of, replaced


@dataclass
class Pending:
    """A record that has been through the head."""

    tail: int
    value: object
    key: bytes | None  # set if the deterministic start of the tail may be kept on the device
    generators: list[object] | None


@dataclass
class _OnDevice:
    fixed: Callable[[object], object]  # the deterministic start of the tail
    rest: Callable[[object], object]
    whole: Tail
    configuration: str | None  # describes all transforms before `rest`, if they are all deterministic


class DeviceMemory:
    """This rank's deterministic results on the device. Like the shared cache, it stops admitting when full."""

    def __init__(self, max_bytes: int) -> None:
        self.values: dict[bytes, object] = {}
        self.keys: list[bytes] = []
        self._free = max_bytes

    def offer(self, key: bytes, value: object) -> None:
        size = sum(leaf.nbytes for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor))
        if size <= self._free:
            self._free -= size
            self.values[key] = _duplicate(value)
            self.keys.append(key)


class DeviceStage:
    """The tails of one dataset. Each worker has a copy, and uses it only to make `Pending` records."""

    def __init__(self, *, keep: bool) -> None:
        self.tails: list[_OnDevice] = []
        self.keys_on_device: set[bytes] = set()
        self.seeder: RecordSeeder | None = None
        self._keep = keep

    def cut(self, dataset: Loadable) -> Loadable | None:
        """The dataset with its tails taken off. None if a transform for the device is out of reach."""
        if targets_accelerator(rewire(dataset, lambda each: _split(each)[0], last_only=True)):
            return None
        return rewire(dataset, self._defer, last_only=True)

    def finish(self, item: object, seeder: RecordSeeder, memory: DeviceMemory | None, delivery: Delivery) -> object:
        if isinstance(item, tuple):  # ZipDataset splices the lists of its parts
            parts = [(each, self.finish(each, seeder, memory, delivery)) for each in item]
            spliced = (new if old is not new and isinstance(new, list | tuple) else [new] for old, new in parts)
            return tuple(each for group in spliced for each in group) if any(a is not b for a, b in parts) else item
        if not isinstance(item, Pending):
            return item
        tail = self.tails[item.tail]
        if item.generators is not None:
            seeder.resume(item.generators)
        if item.key is None or memory is None:
            return tail.whole(item.value, None, delivery)
        if item.key in memory.values:
            return tail.rest(_duplicate(memory.values[item.key]))
        generators, on_device = GlobalState.capture(), device_states()
        value = tail.fixed(item.value)
        if not generators.moved() and device_states() == on_device:
            memory.offer(item.key, value)
        return tail.rest(value)

    def _defer(self, dataset: Loadable) -> Loadable:
        head, transform, cut = _split(dataset)
        if transform is None:
            return dataset
        flat = leaves(transform)
        end, configuration = _deterministic_start(flat) if self._keep and isinstance(head, Load) else (0, None)
        fixed, rest, whole = part(transform, cut, end), part(transform, end), Tail(transform, cut)
        self.tails.append(_OnDevice(fixed, rest, whole, configuration if end > cut else None))
        return _Deferring(head, cast(Load, dataset), self, len(self.tails) - 1, cut)


class _Deferring:
    def __init__(self, head: Any, whole: Load, stage: DeviceStage, tail: int, cut: int) -> None:
        self.transform = whole.transform  # `ArrayDataset` looks for this attribute, to seed it for each record.
        self._head = head
        self._whole = whole
        self._stage = stage
        self._tail = tail
        self._cut = cut

    def walked_parts(self) -> list[object]:
        # The seeder walks the whole pipeline, so that each transform gets the seed that it would have without the cut.
        return [self._whole]

    def __len__(self) -> int:
        return len(self._whole)

    def __getitem__(self, index: object) -> Pending:
        value, key = self._kept(index) if self._stage.tails[self._tail].configuration else (self._head[index], None)
        seeder = self._stage.seeder
        return Pending(self._tail, value, key, seeder.capture() if seeder else None)

    def _kept(self, index: object) -> tuple[object, bytes | None]:
        head: Load = self._head
        if (cached := head.cached_for(index)) is None:
            return head[index], None
        record = own_copy(head.record(index))
        try:
            key = digest(f"{self._stage.tails[self._tail].configuration}{describe_record(record, lasting=False)}")
        except Undescribable:
            return head[index], None
        if key in self._stage.keys_on_device:
            return None, key
        started = cached.start(record)
        return cached.finish(started), key if started[1] == self._cut else None


def _split(dataset: Any) -> tuple[Loadable, Callable[..., object] | None, int]:
    """The dataset with only its head, its whole transform (None if it is not cut), and where the cut is."""
    if isinstance(dataset, Held):
        inner, transform, cut = _split(dataset.dataset)
        return dataset if transform is None else Held(inner), transform, cut
    load = load_of(dataset) if is_plain(dataset) else dataset
    stock = isinstance(load, Dataset) and all(
        getattr(type(load), name).__module__.startswith("monai.data.dataset") for name in ("__getitem__", "_transform")
    )
    if not (stock or isinstance(load, Load)) or load.transform is None:
        return dataset, None, 0
    flat = leaves(load.transform)
    first = next((index for index, leaf in enumerate(flat) if targets_accelerator(leaf.transform)), None)
    if first is None:
        return dataset, None, 0
    cut = safe_cut(flat, first)
    if isinstance(load, CacheDataset | PersistentDataset) and all(map(is_deterministic, flat[:cut])):
        return dataset, None, 0  # The dataset's own cache holds the results on the device already.
    head = part(load.transform, 0, cut)
    if isinstance(load, Load) and load.cached is not None:
        cached = CachedTransform(head, load.cached.cache, load.cached.track_meta)
        return replaced(load, transform=head, cached=cached), load.transform, cut
    return replaced(load, transform=head), load.transform, cut


def _deterministic_start(flat: list[Leaf]) -> tuple[int, str]:
    texts: list[str] = []
    for leaf in flat:
        try:
            if not is_deterministic(leaf):
                break
            texts.append(describe_transform((leaf.transform, leaf.lazy, leaf.context), Drift())[0])
        except Undescribable:
            break
    end = safe_cut(flat, len(texts))
    return end, "".join(texts[:end])


def _duplicate(value: object) -> object:
    """Copy a value, so that no transform or training step can change the one that is kept."""
    if isinstance(value, dict):
        return {key: _duplicate(item) for key, item in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
