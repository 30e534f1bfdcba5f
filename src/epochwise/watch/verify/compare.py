"""Finds the first difference between the notes of two runs. The first explains the later ones."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from epochwise.watch.verify.entries import LAST_LAYER, Autocast, Begun, Measured, Moment, OverTheBatch, Sample, Stage

T = TypeVar("T")

# The share by which a layer's output or a gradient may differ, if its sums are taken in another order.
_ROUNDING = {"float64": 1e-6, "float32": 1e-3, "tf32": 3e-2, "float16": 3e-2, "bfloat16": 1e-1}
_OF_DATA = 1e-4
_OF_THE_SAME_SUMS = 1e-5
_SPREADS = 4  # Kernels that are not deterministic may differ by this many times what they did between two runs.
_GROWTH = 4  # Rounding grows a little from layer to layer, while a fault comes at once.
_SWITCHES = 20  # DenseNet121 has needed up to half of this, in a step of one small image.
_FLOOR = 0.1  # A gradient that is 0 but for rounding is judged against this share of the largest one.


class Transcript:
    """The notes of one run, or of a killed run and its restart."""

    def __init__(self, notes: Iterable[object]) -> None:
        self.notes = list(notes)
        steps: dict[tuple[Moment, int, int], Begun] = {}
        values: defaultdict[Moment, defaultdict[int, list[Measured]]] = defaultdict(lambda: defaultdict(list))
        for each in self.notes:
            if isinstance(each, Begun):
                steps[each.moment, each.rank, each.number] = each
                if each.moment.trains:  # A step that runs again replaces what was noted of it.
                    values[each.moment][each.rank] = []
            elif isinstance(each, Measured):
                values[each.moment][each.rank].append(each)
        self.steps: dict[Moment, list[Begun]] = {}
        for step in steps.values():
            self.steps.setdefault(step.moment, []).append(step)
        self.values = {moment: [x for own in values[moment].values() for x in own] for moment in self.steps}

    def all(self, kind: type[T]) -> list[T]:
        return [each for each in self.notes if isinstance(each, kind)]

    def records(self, moment: Moment) -> dict[Sample, str]:
        return {sample: name for step in self.steps.get(moment, ()) for sample, name in step.records.items()}

    def updates(self, moment: Moment) -> bool:
        return any(each.stage is Stage.GRADIENT for each in self.values[moment])

    @property
    def precision(self) -> str:
        """The coarsest dtype in which a layer has computed."""
        used = {each.precision for each in self.all(Measured) if each.stage is Stage.OUTPUT}
        used |= {each.precision for each in self.all(Autocast)}
        return max(used & _ROUNDING.keys(), key=_ROUNDING.__getitem__, default="float32")


@dataclass(frozen=True)
class Difference:
    moment: Moment
    stage: Stage
    first: Measured | None = None
    other: Measured | None = None
    size: float = math.inf  # as a share of the value


class Comparison:
    """Compares a run with the first. `is_whole` says that it has run to its end, so that it may lack nothing."""

    def __init__(self, first: Transcript, other: Transcript, *, is_whole: bool, spread: float, splits: bool) -> None:
        self.first, self.other = first, other
        self.largest = 0.0  # of the differences that count as rounding
        self.compared = Counter[Stage]()
        self._is_whole = is_whole
        self._scales = _scales(first)
        rounding = _ROUNDING[first.precision]
        if splits and other.all(OverTheBatch):  # This is a fault, which a coarse dtype must not excuse.
            self._of_gradients = min(rounding, _ROUNDING["float32"])
        elif not splits and not any(each.on_gpu for each in first.all(Measured)):
            self._of_gradients = rounding = _OF_THE_SAME_SUMS
        else:
            self._of_gradients = max(rounding, _SPREADS * spread)
        self._of_outputs = max(rounding, _SPREADS * spread)
        self._splits = splits
        self._stages = set(Stage) - ({Stage.STATE} if splits else set())
        self.difference = next(filter(None, map(self._in, first.steps)), None)

    def _in(self, moment: Moment) -> Difference | None:
        if moment not in self.other.steps:
            return Difference(moment, Stage.STEPS) if self._is_whole else None
        # A look at an evaluation's first batch sees more records on more ranks.
        is_complete = moment.trains or any(each.is_last for each in self.first.steps[moment])
        if self._is_whole and is_complete and self.first.records(moment).keys() != self.other.records(moment).keys():
            return Difference(moment, Stage.RECORDS)
        theirs, drift = defaultdict(list), 0.0
        for each in self.other.values[moment]:
            theirs[each.stage, each.name, each.call, each.samples].append(each)
        for mine in self.first.values[moment]:
            for other in theirs[mine.stage, mine.name, mine.call, mine.samples] if mine.stage in self._stages else ():
                self.compared[mine.stage] += 1
                size = math.inf
                if mine.shape == other.shape:
                    size = _norm(mine.sketch - other.sketch) / (self._scales[mine.stage, mine.name] or 1)
                if not size <= self._allowed(other, drift):
                    return Difference(moment, mine.stage, mine, other, size)
                self.largest = max(self.largest, size)
                drift = max(drift, size) if mine.stage is Stage.OUTPUT else drift
        if self._is_whole and self.first.updates(moment) != self.other.updates(moment):
            return Difference(moment, Stage.GRADIENT)
        return None

    def _allowed(self, value: Measured, drift: float) -> float:
        """`drift` is how far rounding has moved the outputs in this step."""
        if value.stage is Stage.GRADIENT and value.kind != LAST_LAYER:
            # That share of the ReLUs has switched, and each changes the gradients before it by its whole part. A fault
            # in the loss shows in the last layer too, which no ReLU follows.
            return max(self._of_gradients, _SWITCHES * math.sqrt(drift))
        if self._splits and value.kind == "BatchNorm":  # As with such a loss, a coarse dtype is no excuse.
            return min(self._of_outputs, _ROUNDING["float32"])
        if (stage := value.stage) in (Stage.WEIGHTS, Stage.SETTING):
            return self._of_outputs / 100
        fixed = {Stage.BATCH: _OF_DATA, Stage.GRADIENT: self._of_gradients}
        return fixed.get(stage, max(self._of_outputs, _GROWTH * drift))


def _norm(sketch: np.ndarray) -> float:
    return math.sqrt(np.square(sketch).sum())


def _scales(first: Transcript) -> dict[tuple[Stage, str], float]:
    """The largest that each value gets, since it may be near 0 in one step by chance."""
    scales = defaultdict[tuple[Stage, str], float](float)
    for each in first.all(Measured):
        scales[each.stage, each.name] = max(scales[each.stage, each.name], _norm(each.sketch))
    for stage in (Stage.GRADIENT, Stage.BUFFERS):
        own = [key for key in scales if key[0] is stage]
        floor = _FLOOR * max((scales[key] for key in own), default=0)
        scales.update({key: max(scales[key], floor) for key in own})
    return scales
