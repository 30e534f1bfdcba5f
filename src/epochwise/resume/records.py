"""Keeps the content of records out of a checkpoint: images, labels and names."""

from collections import deque, namedtuple
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ignite.handlers import EpochOutputStore
from ignite.metrics import EpochMetric
from monai.data import MetaTensor
from monai.handlers import ClassificationSaver, MetricsSaver

from epochwise.utils.tensors import plain

SAVERS = (MetricsSaver, ClassificationSaver)

_RECORD_KEYS = ("image", "label", "pred")
_DEEPEST = 8


def outline(value: Any, depth: int = 0) -> tuple[Any, ...]:
    """The types, keys and shapes of a batch, without its values."""
    return _outline(value, depth, None)


def outline_with_losses(output: Any, batch: Any) -> tuple[Any, ...]:
    """Like `outline` for a step's output, but it keeps single numbers, such as losses, that are not from the batch."""
    keys = {key for each in _within(batch) if isinstance(each, Mapping) for key in each}
    numbers = {number for number in map(_single_number, _within(batch)) if number is not None}
    return _outline(output, 0, (keys | set(_RECORD_KEYS), numbers))


def _outline(value: Any, depth: int, of_records: tuple[set[Any], set[Any]] | None) -> tuple[Any, ...]:
    """If `of_records` has the batch's keys and numbers, single numbers under other keys and values are kept."""
    number = _single_number(value) if of_records else None
    if of_records and number is not None and number not in of_records[1]:
        return "value", plain(value).detach().clone() if torch.is_tensor(value) else value
    if depth > _DEEPEST:
        return "value", None
    if isinstance(value, torch.Tensor):
        meta = outline(value.meta, depth + 1) if isinstance(value, MetaTensor) else None
        return "tensor", tuple(value.shape), value.dtype, value.device.type, meta
    if isinstance(value, np.ndarray | np.generic):
        return "array", value.shape, value.dtype.str
    if isinstance(value, Mapping):
        entries = [(key, each) for key, each in value.items() if isinstance(key, str | int)]
        kept = {key: None if of_records and key in of_records[0] else of_records for key, _ in entries}
        return "dict", {key: _outline(each, depth + 1, kept[key]) for key, each in entries}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        items = [_outline(each, depth + 1, of_records) for each in value]
        return "tuple" if isinstance(value, tuple) else "list", items
    for kind in (str, bool, int, float):
        if isinstance(value, kind):
            return "value", kind()
    if fields := _fields(value):
        return "named tuple" if isinstance(value, tuple) else "object", _outline(fields, depth + 1, of_records)
    return "value", None


def blank(described: tuple[Any, ...], devices: Mapping[str, torch.device]) -> Any:
    """Rebuild what `outline` has described, with zeros and empty strings for its values."""
    match described:
        case ("tensor", shape, dtype, device, meta):
            tensor = torch.zeros(shape, dtype=dtype, device=devices.get(device, "cpu"))
            return tensor if meta is None else _with_meta(tensor, blank(meta, devices))
        case ("array", shape, dtype):
            return np.zeros(shape, dtype)[()]
        case ("dict", entries):
            return {key: blank(each, devices) for key, each in entries.items()}
        case ("list" | "tuple" as kind, items):
            return (list if kind == "list" else tuple)(blank(each, devices) for each in items)
        case ("named tuple", fields):
            entries = blank(fields, devices)
            return namedtuple("Blank", entries, rename=True)(*entries.values())
        case ("object", fields):
            return SimpleNamespace(**blank(fields, devices))
    return described[1]


def _with_meta(tensor: torch.Tensor, meta: dict[str, Any]) -> MetaTensor:
    """A `MetaTensor` with blank metadata. Its affine is the identity, as one of zeros could not be inverted."""
    result = MetaTensor(tensor)
    affine = meta.get("affine")
    if torch.is_tensor(affine) and affine.ndim >= 2:
        result.is_batch = affine.ndim == 3
        meta["affine"] = affine + torch.eye(*affine.shape[-2:], dtype=affine.dtype, device=affine.device)
    result.meta = meta | {"space": result.meta["space"]}
    return result


class RecordContent:
    """The names and tensors of one step, by which a copy of them is recognised elsewhere."""

    def __init__(self, batch: Any, output: Any) -> None:
        self._texts = {each for each in _within(batch) if isinstance(each, str) and each}
        self._batch = [each for each in _within(batch) if torch.is_tensor(each)]
        outputs = [each for each in _within(output) if torch.is_tensor(each) and each.numel() > 1]
        self._tensors = [plain(each).detach() for each in (*self._batch, *outputs) if each.layout == torch.strided]

    def is_in(self, value: Any) -> bool:
        things = list(_within(value))
        keys = [key for each in things if isinstance(each, Mapping) for key in each]
        return any(map(self._is, (*things, *keys)))

    def _is(self, thing: Any) -> bool:
        if isinstance(thing, str):
            return thing in self._texts
        if any(thing is each for each in self._batch) or (isinstance(thing, MetaTensor) and thing.ndim > 1):
            return True
        is_numeric = isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf"
        tensor = torch.tensor(thing.copy()) if is_numeric else thing
        if not torch.is_tensor(tensor) or tensor.numel() <= 1 or tensor.layout != torch.strided:
            return False
        return any(_is_taken_from(plain(tensor).detach(), each) for each in self._tensors)


def _is_taken_from(tensor: torch.Tensor, whole: torch.Tensor) -> bool:
    """Whether it is a view of `whole`, or a copy of it or of one of its samples."""
    if tensor.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr():
        return True
    if whole.shape == tensor.shape:
        candidates: Any = [whole]
    elif whole.shape[1:] == tensor.shape:
        candidates = whole
    else:
        candidates = []
    return bool(tensor.any()) and any(torch.equal(each.to(tensor), tensor) for each in candidates)


def without_records(owner: Any, state: dict[str, Any]) -> dict[str, Any] | None:
    """The mid-epoch state of a metric or saver without the content of records, or None if nothing is left."""
    if isinstance(owner, SAVERS) and state["_filenames"]:
        return state | {"_filenames": [f"record {row} before the resume" for row in range(len(state["_filenames"]))]}
    if isinstance(owner, EpochMetric) and any(row.ndim > 2 for rows in state.values() for row in rows):
        return None  # These are whole masks or images, and not a score or a class for each record.
    return state


def collects_records(owner: Any) -> bool:
    """Whether a metric, saver or store keeps names or images. Only for a saver is that known before the first batch."""
    if isinstance(owner, MetricsSaver):
        return owner.metric_details is not None
    if isinstance(owner, EpochMetric):
        return any(batch.ndim > 2 for batch in (*owner._predictions[-1:], *owner._targets[-1:]))
    if isinstance(owner, EpochOutputStore):
        return not holds_numbers_only(getattr(owner, "data", [])[-1:])
    return isinstance(owner, ClassificationSaver)


def holds_numbers_only(value: Any) -> bool:
    leaves = (each for each in _within(value) if not isinstance(each, Mapping | list | tuple | None))
    return all(getattr(each, "ndim", 0) == 0 and not isinstance(each, str) for each in leaves)


def _single_number(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.item() if value.numel() == 1 and not value.is_meta else None
    return value if isinstance(value, int | float | np.number) else None


def _fields(value: Any) -> dict[str, Any]:
    if hasattr(value, "_asdict"):
        return value._asdict()
    held = {} if callable(value) else getattr(value, "__dict__", {})
    return {name: each for name, each in held.items() if not name.startswith("_")}


def _within(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value and all that it holds, with the texts in a tensor's metadata."""
    yield value
    if depth > _DEEPEST:
        return
    if isinstance(value, MetaTensor):
        yield from (each for each in _within(value.meta, depth + 1) if isinstance(each, str))
    elif isinstance(value, Mapping | list | tuple | set | deque):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _within(each, depth + 1)
