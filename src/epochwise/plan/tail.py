"""`Tail` runs a pipeline. It plans the transforms that the table knows, and gives all others real voxels."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import get_track_meta

from epochwise.formats.codec import Narrowed
from epochwise.plan import crops
from epochwise.plan.events import TransformPlanned
from epochwise.plan.intensity import writes_in_place
from epochwise.plan.loans import Loans, give_back
from epochwise.plan.narrow import narrowed, widened
from epochwise.plan.sample import NO_KEY, Planning, RecordOrigin, Values, array_of, memory_of, real, settle
from epochwise.plan.table import TABLE, Plan, knows, parts_of
from epochwise.plan.trial import is_faithful
from epochwise.plan.volume import Stage, Unplannable, Volume
from epochwise.utils.events import during
from epochwise.utils.pipeline import Leaf, is_deterministic, is_sequence, leaves, part, targets_accelerator
from epochwise.utils.shortcuts import is_on
from epochwise.utils.tensors import plain

_CROPS = (crops.plan_crop, crops.plan_samples, crops.plan_guided)
_ONLY_OWN_KEYS = (T.Lambdad, T.RandLambdad, T.AsDiscreted, T.DeleteItemsd, T.SqueezeDimd, T.RepeatChanneld)
_MODULES_OF_OWN_KEYS = ("monai.transforms.intensity.dictionary", "monai.transforms.spatial.dictionary")
_is_tracing = operator.attrgetter("tracing")


class Delivery(Enum):
    TENSORS = "The caller gets what MONAI would give it."
    PLANS = "The result may hold `Volume`s, because it goes straight into a batch."
    FOR_DEVICE = "So it is here, and the user has asked for a device, where noise may be drawn."


@dataclass(frozen=True)
class _TailStretch:
    """One transform that may be planned, or several in a row that are not."""

    run: Callable[[object], object]  # MONAI's own way
    keys: frozenset[Hashable] | None  # If it is known to touch no others.
    transform: Any = None
    plan: Plan | None = None
    stage: Stage = (0, "")
    maps_lists: bool = False
    traced: tuple[Any, ...] = ()  # the parts of the transform that leave traces


class Tail:
    """The deterministic start of a pipeline is always MONAI's own, so it gives the same with and without the cache."""

    def __init__(self, transform: object, start: int = 0) -> None:
        self.transform = transform
        self._start = start  # The leaves before this one have run already.
        self._read()

    def __reduce__(self) -> tuple[type, tuple[object, int]]:
        return Tail, (self.transform, self._start)

    def walked_parts(self) -> list[object]:
        return []  # Its owner holds the pipeline too, and where that is found decides the seeds.

    def compact(self, record: object) -> object:
        """The record as a cache should store it."""
        return narrowed(record, self._narrow_keys) if is_on("narrow_labels") else record

    def cropped_first(self, record: object) -> dict[Hashable, np.ndarray]:
        """The volumes of which the first transform needs only a part."""
        values = _values_of(record.value if isinstance(record, Narrowed) else record)
        keys = getattr(self._stretches[0].transform, "keys", [NO_KEY]) if self.crops_first else ()
        return {key: array for key in keys if (array := array_of(values.get(key))) is not None}

    def index(self, record: object, origin: RecordOrigin) -> None:
        """Have the origin remember what the first crop will ask about its label."""
        values = _values_of(self._planned_widening(record, origin) if isinstance(record, Narrowed) else record)
        if self.crops_first and getattr(crop := self._stretches[0].transform, "label_key", None) in values:
            crops.indexed(crop, values, Planning(origin, False, False, unseen=set(values)))

    def __call__(
        self,
        record: Any,
        origin: RecordOrigin | None = None,
        delivery: Delivery = Delivery.TENSORS,
        loans: Loans | None = None,
    ) -> object:
        """The record may be written to, but for the memory in `loans`."""
        if any(tuple(each.transforms) != held or each.lazy != lazy for each, held, lazy in self._sequences):
            self._read()
        planning = Planning(origin, get_track_meta(), delivery is Delivery.FOR_DEVICE, loans=loans or {})
        if isinstance(record, Narrowed):
            record = self._planned_widening(record, origin)
        served = _values_of(record) if origin is not None else {}
        planning.unseen = set(served)
        lasting = {each.memory if type(each) is Volume else memory_of(each) for each in served.values()}
        data = record  # `record` stays alive meanwhile, so no other volume can get the address of one of its own.
        planning.is_loaded = origin is None
        if not self.crops_first:  # The pipeline may have been changed since the record was read.
            planning.load(None)
        for stretch in self._stretches:
            data = self._planned(stretch, data, planning) if stretch.plan else _by_monai(stretch, data, planning)
            if not planning.is_loaded:
                planning.load(_views_in(data))
                planning.is_loaded = True
        if delivery is Delivery.TENSORS:
            return _with_volumes(_own(data, None, planning, apart=True), real)
        # Other memory may be written to before the batch is made, as by a reader that has one buffer.
        return _with_volumes(data, lambda volume: volume if volume.memory in lasting else _detached(volume))

    def _read(self) -> None:
        flat = leaves(self.transform)
        self._sequences = [(each, tuple(each.transforms), each.lazy) for each in _sequences_in(self.transform)]
        fixed = itertools.takewhile(lambda leaf: is_deterministic(leaf) and not _moves(leaf), flat)
        first = max(self._start, len(list(fixed))) if is_on("plan") else len(flat)
        planned = {number for number in range(first, len(flat)) if _can_plan(flat[number])}
        self._stretches = []
        for is_planned, group in itertools.groupby(range(self._start, len(flat)), planned.__contains__):
            numbers = list(group)
            if not is_planned:
                keys = [_own_keys(flat[number]) for number in numbers]
                union = None if None in keys else frozenset().union(*filter(None, keys))
                self._stretches.append(_TailStretch(part(self.transform, numbers[0], numbers[-1] + 1), union))
            for number in numbers if is_planned else ():
                leaf, kind = flat[number], type(flat[number].transform)
                self._stretches.append(
                    _TailStretch(
                        part(self.transform, number, number + 1),
                        _own_keys(leaf),
                        leaf.transform,
                        TABLE[kind].plan,
                        (number, kind.__name__),
                        leaf.context == (True, False) and not isinstance(leaf.transform, T.MultiSampleTrait),
                        tuple(each for each in parts_of(leaf.transform) if isinstance(each, T.TraceableTransform)),
                    )
                )
        self.crops_first = self._start in planned and self._stretches[0].plan in _CROPS
        later = flat[self._start + 1 :]
        self._narrow_keys = _keys_to_narrow(flat[self._start].transform, later) if self.crops_first else ()

    def _planned_widening(self, record: Narrowed, origin: RecordOrigin | None) -> Values:
        values = dict(record.value)
        for key, dtype in record.dtypes.items():
            try:
                if key not in self._narrow_keys:  # It was stored for another pipeline.
                    raise Unplannable
                values[key] = Volume.of(values[key], dtype)
            except Unplannable:
                if origin is not None:
                    origin.load([plain(values[key]).numpy()])
                values = widened(values, {key: dtype})
        return values

    def _planned(self, stretch: _TailStretch, data: Any, planning: Planning) -> object:
        transform, is_list = stretch.transform, type(data) is list
        if (is_list and not stretch.maps_lists) or not all(map(_is_tracing, stretch.traced)):
            return _by_monai(stretch, data, planning)
        assert stretch.plan is not None
        planning.stage = stretch.stage
        samples = [dict(each) if type(each) is dict else {NO_KEY: each} for each in (data if is_list else [data])]
        overlaps = is_list and writes_in_place(transform) and _detach_from_views(samples, stretch.keys)
        if overlaps:
            give_back(samples, stretch.keys, planning.loans)
        for number, values in enumerate(samples):
            views = {key: x.twin() for key, x in values.items() if _is_view(x, stretch.keys, key)} if overlaps else {}
            try:
                with during(TransformPlanned(transform)):
                    made = stretch.plan(transform, values, planning)
            except Unplannable:
                # MONAI may write into memory that the other samples still have to read.
                give_back(samples, stretch.keys, planning.loans)
                _detach_from_views(samples, stretch.keys)
                result = _by_monai(stretch, _data_of(values), planning)
                if not is_list:
                    return result
                samples[number] = result if type(result) is dict else {NO_KEY: result}
                continue
            except Exception as error:
                raise RuntimeError(f"applying transform {transform}") from error
            if made is not None:
                return list(map(_data_of, made))
            for key, view in views.items():
                _write_through(values[key], view)
        return list(map(_data_of, samples)) if is_list else _data_of(samples[0])


def _by_monai(stretch: _TailStretch, data: object, planning: Planning) -> object:
    planning.load(None)
    planning.unseen = set() if stretch.keys is None else planning.unseen - stretch.keys
    return stretch.run(_with_volumes(_own(data, stretch.keys, planning), real, stretch.keys))


def _own(data: Any, keys: frozenset[Hashable] | None, planning: Planning, *, apart: bool = False) -> object:
    """The data with nothing lent under these keys."""
    if not planning.loans:
        return data
    samples = list(map(_values_of, data if type(data) is list else [data]))
    give_back(samples, keys, planning.loans, apart=apart)
    return list(map(_data_of, samples)) if type(data) is list else _data_of(samples[0])


def _with_volumes(data: Any, change: Callable[[Volume], object], keys: frozenset[Hashable] | None = None) -> object:
    if type(data) is Volume:
        return change(data)
    if type(data) is list and any(type(each) in (dict, Volume) for each in data):
        changed = [_with_volumes(each, change, keys) for each in data]
        return data if all(new is old for new, old in zip(changed, data)) else changed
    if type(data) is dict:
        due = {
            key: change(each) for key, each in data.items() if type(each) is Volume and (keys is None or key in keys)
        }
        return data | due if due else data
    return data


def _views_in(data: object) -> Iterator[np.ndarray]:
    for sample in data if type(data) is list else [data]:
        yield from (array for each in _values_of(sample).values() if (array := array_of(each)) is not None)


def _values_of(data: object) -> Values:
    return data if type(data) is dict else {NO_KEY: data}


def _data_of(values: Values) -> object:
    return values.get(NO_KEY, values)


def _detached(volume: Volume) -> Volume:
    """The same plan on a copy of its source."""
    volume.source, volume.is_view = np.array(volume.source, order="C"), False
    return volume


def _is_view(value: object, keys: frozenset[Hashable] | None, key: Hashable) -> bool:
    return type(value) is Volume and value.is_view and value.dtype == torch.float32 and (keys is None or key in keys)


def _detach_from_views(samples: list[Values], keys: frozenset[Hashable] | None) -> bool:
    """If samples are still views of one volume, give each that is no view a source of its own. Whether any are."""
    values = [each for sample in samples for key, each in sample.items() if keys is None or key in keys]
    viewed = [memory for memory in map(memory_of, values) if memory is not None]
    for each in values:
        if type(each) is Volume and not each.is_view and each.memory in viewed:
            _detached(each).memory = 0
    return len(set(viewed)) < len(viewed)


def _write_through(volume: Volume, view: Volume) -> None:
    """Put the result where the input was, as MONAI does. The crops that overlap this one then start from that."""
    settle(volume)
    view.source[...] = volume.source
    volume.source, volume.memory = view.source, view.memory


def _sequences_in(transform: object) -> list[Any]:
    if not is_sequence(transform):
        return []
    return [transform, *(each for inner in transform.transforms for each in _sequences_in(inner))]


def _moves(leaf: Leaf) -> bool:
    return type(leaf.transform) in TABLE and targets_accelerator(leaf.transform)


def _can_plan(leaf: Leaf) -> bool:
    is_plain = not leaf.lazy and len(leaf.context) <= 2 and not any(leaf.context[1:])
    return is_plain and knows(leaf.transform) and is_faithful(type(leaf.transform))


def _own_keys(leaf: Leaf) -> frozenset[Hashable] | None:
    """The keys of a transform of MONAI's that is known to touch no others."""
    transform, kind = leaf.transform, type(leaf.transform)
    if not isinstance(transform, T.MapTransform) or isinstance(transform, T.MultiSampleTrait) or any(leaf.context[1:2]):
        return None
    names_others = any("key" in name and name not in ("keys", "allow_missing_keys") for name in vars(transform))
    is_known = kind in TABLE or kind in _ONLY_OWN_KEYS or (kind.__module__ in _MODULES_OF_OWN_KEYS and not names_others)
    is_as_built = not any(hasattr(kind, name) for name, each in vars(transform).items() if callable(each))
    is_literal = not any(getattr(transform, "use_re", ()))
    return frozenset(transform.keys) if is_known and is_as_built and is_literal else None


def _keys_to_narrow(crop: Any, later: list[Leaf]) -> tuple[Hashable, ...]:
    """The keys of the first crop that may be stored narrow.

    MONAI's samples share their voxels where they overlap, and widened samples do not. A later write would show the
    difference, so a key that may be written to stays wide.
    """
    keys = getattr(crop, "keys", ())
    if getattr(getattr(crop, "cropper", None), "num_samples", 1) == 1:
        return keys
    writers = [_own_keys(leaf) for leaf in later if not knows(leaf.transform) or writes_in_place(leaf.transform)]
    return tuple(key for key in keys if all(each is not None and key not in each for each in writers))
