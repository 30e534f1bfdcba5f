"""Whether ranks hold the same data, judged from items that may carry random augmentation.

Each field of the items is followed on its own. Augmentation changes only some fields, and differently each time.
Different data changes all fields that identify a record, and in the same way each time.
"""

import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.order.seeds import derive

FIRST = 8  # the number of items whose fields are kept one by one
_ENOUGH = 4  # a field with this many distinct values in a row is taken to identify records
_DEEPEST = 32
_WEIGHTS = np.random.RandomState(0).uniform(-1, 1, 2048)


class Verdict(Enum):
    SAME = "same"
    DIFFERENT = "different"
    LIKELY_SAME = "something that varies is the same on all ranks"
    UNKNOWN = "nothing is"


@dataclass
class _Field:
    kind: str  # "name", "number", "array", or "hidden" if its value cannot be read
    first: list[int] = field(default_factory=list)
    unordered: int = 0
    ordered: int = 0

    @property
    def identifies(self) -> bool:
        return len(set(self.first)) == len(self.first) >= _ENOUGH


@dataclass
class Survey:
    """Checksums of each field of the items that one rank has seen."""

    fields: dict[str, _Field] = field(default_factory=dict)
    count: int = 0
    complete: bool = False  # whether it covers the whole pass

    @classmethod
    def of(cls, items: Iterable[object], count: int = FIRST) -> "Survey":
        survey = cls()
        for item in islice(items, count):
            survey.add(item)
        return survey

    def add(self, item: object) -> None:
        for path, kind, text in _fields(item, "", on_device=self.count < FIRST):
            entry = self.fields.setdefault(path, _Field(kind))
            value = derive(text)
            if self.count < FIRST:
                entry.first.append(value)
            entry.unordered += value
            entry.ordered += value * (self.count + 1)
        self.count += 1

    def absorb(self, other: "Survey") -> None:
        """Add another worker's items."""
        for path, theirs in other.fields.items():
            entry = self.fields.setdefault(path, _Field(theirs.kind))
            entry.first = (entry.first + theirs.first)[:FIRST]
            entry.unordered += theirs.unordered
            entry.ordered += theirs.ordered + theirs.unordered * self.count
        self.count += other.count

    def start(self, count: int = FIRST) -> dict[str, list[int]]:
        return {path: entry.first[:count] for path, entry in self.fields.items()}


def differing(surveys: list[Survey]) -> list[str]:
    """The fields in which ranks differ."""
    count = min(each.count for each in surveys)
    complete = all(each.complete for each in surveys)

    def view(survey: Survey, path: str) -> object:
        entry = survey.fields.get(path, _Field(""))
        return entry.ordered if complete else entry.first[:count]

    return [path for path in surveys[0].fields if any(view(each, path) != view(surveys[0], path) for each in surveys)]


def judge(surveys: list[Survey], repeats: list[Survey] | None = None, *, strict: bool = False) -> Verdict:
    """Judge whether the ranks have the same data. `repeats` has each rank's second survey of the same items.

    With `strict`, any difference that repeats counts. Otherwise it may be augmentation that is seeded by rank.
    """
    fields, odd = surveys[0].fields, differing(surveys)
    agreeing = [entry for path, entry in fields.items() if path not in odd and len(set(entry.first)) > 1]
    if not odd:
        blind = not agreeing and any(entry.kind == "hidden" for entry in fields.values())
        return Verdict.UNKNOWN if blind else Verdict.SAME
    # A number that agrees proves nothing, because it may just count the items.
    if not strict and any(entry.identifies and entry.kind != "number" for entry in agreeing):
        return Verdict.SAME
    for path in odd:
        entries = [each.fields.get(path, _Field("")) for each in surveys]
        reordered = surveys[0].complete and len({entry.unordered for entry in entries}) == 1
        if all(entry.identifies for entry in entries) and (reordered or entries[0].kind == "name"):
            return Verdict.DIFFERENT
    pairs = [(one.start(), other.start()) for one, other in zip(surveys, repeats or ())]
    firm = [fields[path] for path in odd if pairs and all(one.get(path) == other.get(path) for one, other in pairs)]
    # A constant that differs between ranks may be the rank's number.
    firm = [entry for entry in firm if strict or len(set(entry.first)) > 1]
    if firm and (strict or not agreeing or any(entry.identifies and entry.kind == "number" for entry in firm)):
        return Verdict.DIFFERENT
    return Verdict.LIKELY_SAME if agreeing and not firm else Verdict.UNKNOWN


def _fields(
    value: object, path: str, *, on_device: bool, outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, str, str]]:
    if id(value) in outer or len(outer) > _DEEPEST:
        return
    parts: Iterable[tuple[object, object]] = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple) and not all(isinstance(each, str) for each in value):
        parts = enumerate(value[:32])
    elif is_dataclass(value) and hasattr(value, "__dict__"):
        parts = vars(value).items()
    elif isinstance(value, str | PurePath):
        yield path, "name", str(value)
        yield f"{path} (file)", "name", os.path.basename(value)  # the folder may differ by machine
    elif isinstance(value, numbers.Number):
        yield path, "number", repr(value)
    elif isinstance(value, torch.Tensor) and value.is_meta:
        yield path, "hidden", str(value.shape)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        if value.is_cpu or on_device:  # reading a GPU's memory makes the host wait for it
            flat = value.as_subclass(torch.Tensor).detach().reshape(-1)
            sample = flat[:: _stride(len(flat))].cpu()
            yield path, *_array(value.shape, (sample.real if sample.is_complex() else sample).double().numpy())
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield path, *_array(value.shape, value.flat[:: _stride(value.size)].astype(float))
    else:
        yield path, "name" if isinstance(value, list | tuple) else "array", Fingerprinter().text(value)
    for name, part in parts:
        yield from _fields(part, f"{path}[{name!r}]", on_device=on_device, outer=(*outer, id(value)))


def _stride(size: int) -> int:
    return size // 1024 | 1  # The stride is odd, so that the sample does not stay in one column of an image.


def _array(shape: Any, sample: np.ndarray) -> tuple[str, str]:
    sample = np.nan_to_num(sample[: len(_WEIGHTS)])
    # Only whole numbers are compared exactly, because machines may differ in the last digits of others.
    whole = bool((sample == sample.round()).all())
    checksum = (sample * _WEIGHTS[: len(sample)]).sum()
    return "number" if sample.size == 1 else "array", f"{tuple(shape)} {checksum:.{15 if whole else 5}g}"
