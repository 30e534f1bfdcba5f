"""Where MONAI's and Ignite's metrics and savers keep what they have seen, so that ranks can pool it."""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ignite.metrics import EpochMetric, Metric
from ignite.metrics.precision import _BasePrecisionRecall
from monai.handlers import ClassificationSaver, IgniteMetricHandler, MetricsSaver
from monai.metrics import Cumulative

from epochwise.order.steps import in_record_order
from epochwise.utils.messages import EpochwiseError, brief
from epochwise.utils.walk import leaves_of

Attributes = dict[str, Any]  # of a user's metric or saver

_DATA = (int, float, str, set, type(None), torch.Tensor, np.ndarray, np.generic)
_NO_STATE = (Metric, torch.device, torch.dtype, logging.Logger)
_REDUCE: dict[str, Callable[[Any, Any], Any]] = {
    "SUM": lambda a, b: a + b,
    "PRODUCT": lambda a, b: a * b,
    "MIN": lambda a, b: torch.minimum(a, b) if isinstance(a, torch.Tensor) else min(a, b),
    "MAX": lambda a, b: torch.maximum(a, b) if isinstance(a, torch.Tensor) else max(a, b),
}


class MetricPool:
    """Reads and writes the state of one metric or saver. `holder` is the object whose attributes hold that state."""

    def __init__(self, owner: Any) -> None:
        self.owner = self.holder = owner
        self.order: Mapping[int, int] = {}  # the place of each record, if that is not its number

    def note_step(self, step: int, rows: Sequence[int]) -> None:
        """Called after each step that this rank has run on records of its own. `rows` is as in `Batch`."""

    def own(self) -> object:
        raise NotImplementedError

    def pooled(self, parts: list[Any]) -> Attributes:
        """The attributes that `holder` would have in one process, from the `own()` of each rank that had records."""
        raise NotImplementedError

    def joined(self, parts: list[Any], stale: Collection[int]) -> object:
        """The `own()` of one rank that has had the records of all but the stale ones, or None if that is unknown."""
        return None if stale else self.pooled(parts)

    def take(self, state: Attributes) -> None:
        """Continue from a state that `pooled` has returned."""
        vars(self.holder).update(state)
        self.note_step(-1, [0])

    def take_own(self, own: object) -> None:
        """Continue from a state that `own` has returned on this rank."""
        vars(self.holder).update(self.pooled([own]))


class Rows(MetricPool):
    """State that consists of lists with one row for each sample.

    Pooling sorts the rows into the order of the records.
    """

    def __init__(self, owner: object, names: tuple[str, ...]) -> None:
        super().__init__(owner)
        self._names = names
        self._places: list[tuple[int, int]] = []  # (step, record of this rank) of each row

    def lists(self) -> list[list[Any]]:
        return [getattr(self.holder, name) for name in self._names]

    def count(self) -> int:
        return len(lists[0]) if (lists := self.lists()) else 0

    def note_step(self, step: int, rows: Sequence[int]) -> None:
        new = self.count() - len(self._places)
        self._places += [(step, rows[row * len(rows) // new]) for row in range(new)]

    def own(self) -> object:
        self.note_step(2**62, [0])
        return self._places, self.lists()

    def take_own(self, own: Any) -> None:
        super().take_own(own)
        places = [(step, record) for step, record in own[0]]
        self._places = [places[row] for _, row in in_record_order([places])]

    def joined(self, parts: list[Any], stale: Collection[int]) -> object:
        kept = [(at, lists, row) for places, lists in parts for row, at in enumerate(places) if at[1] not in stale]
        width = max(len(lists) for _, lists in parts)
        return [at for at, _, _ in kept], [[lists[column][row] for _, lists, row in kept] for column in range(width)]

    def merged(self, parts: list[Any]) -> list[list[object]]:
        order = in_record_order([[(step, self.order.get(at, at)) for step, at in places] for places, _ in parts])
        width = max(len(lists) for _, lists in parts)
        return [[parts[rank][1][column][row] for rank, row in order] for column in range(width)]

    def pooled(self, parts: list[Any]) -> Attributes:
        return dict(zip(self._names, self.merged(parts)))


class BatchRows(Rows):
    """The rows of Ignite's `EpochMetric`.

    It keeps a tensor per batch, which is split as batches depend on the layout.
    """

    def __init__(self, owner: EpochMetric) -> None:
        super().__init__(owner, ("_predictions", "_targets"))
        self._batches = self._samples = 0

    def lists(self) -> list[list[Any]]:
        return [[row for batch in batches for row in batch.split(1)] for batches in super().lists()]

    def count(self) -> int:
        batches = super().lists()[0]
        self._samples += sum(map(len, batches[self._batches :]))
        self._batches = len(batches)
        return self._samples


class CumulativeRows(Rows):
    def __init__(self, owner: IgniteMetricHandler) -> None:
        super().__init__(owner, ())
        self.holder = owner.metric_fn

    def lists(self) -> list[list[Any]]:
        return self.holder._buffers or []

    def pooled(self, parts: list[Any]) -> Attributes:
        # Make the metric read the new buffers. `compute` marks it as synced again, so later calls gather nothing.
        self.holder._synced = False
        return {"_buffers": self.merged(parts) or None}


class Sums(MetricPool):
    """State that Ignite would all-reduce.

    Its flags are pooled too, because a rank that had no batch knows neither the shapes nor the kind of task.
    """

    def __init__(self, owner: Metric, attributes: tuple[str, ...]) -> None:
        super().__init__(owner)
        pairs = (each.partition(":") for each in attributes)
        self._operations = {name: operation or "SUM" for name, _, operation in pairs}
        if isinstance(owner, _BasePrecisionRecall):
            self._operations["_weight"] = "SUM"

    def own(self) -> object:
        flags = {name: value for name, value in vars(self.owner).items() if isinstance(value, bool | str | int)}
        return flags | {name: getattr(self.owner, name) for name in self._operations}

    def pooled(self, parts: list[Any]) -> Attributes:
        totals = {
            name: functools.reduce(_REDUCE[operation], (part[name] for part in parts))
            for name, operation in self._operations.items()
        }
        device = self.owner._device
        return parts[0] | {name: each.to(device) if torch.is_tensor(each) else each for name, each in totals.items()}


def pool_of(owner: object) -> MetricPool | None:
    """The pool for a metric or saver, or None if it is unknown. A custom `compute` may keep its state anywhere."""
    if isinstance(owner, MetricsSaver):
        return Rows(owner, ("_filenames",))
    if isinstance(owner, ClassificationSaver):
        return Rows(owner, ("_filenames", "_outputs"))
    if not isinstance(owner, Metric) or not type(owner).compute.__module__.startswith(("ignite.", "monai.")):
        return None
    if isinstance(owner, IgniteMetricHandler):
        return CumulativeRows(owner) if isinstance(owner.metric_fn, Cumulative) else None
    if isinstance(owner, EpochMetric):
        return BatchRows(owner)
    attributes = _reduced_attributes(owner)
    return Sums(owner, attributes) if attributes else None


def state_of_metric(metric: Metric) -> Attributes:
    """All the data that an unknown metric holds. Another object is an error, unless its class declares its state."""
    held = {name: each for name, each in vars(metric).items() if not (callable(each) or isinstance(each, _NO_STATE))}
    state = {name: each for name, each in held.items() if all(isinstance(leaf, _DATA) for leaf in leaves_of(each))}
    declared = metric._state_dict_all_req_keys
    if lost := [name for name in held if name not in state and (name in declared or not declared)]:
        raise EpochwiseError(
            f"A checkpoint must hold all that a metric has seen, but {type(metric).__name__}.{lost[0]} is "
            f"{brief(held[lost[0]])}, which is no plain data. If that is not state, list the attributes that are in "
            "the class's _state_dict_all_req_keys, as Ignite's own metrics do."
        )
    return state


def _reduced_attributes(metric: Metric) -> tuple[str, ...]:
    """The arguments of the `sync_all_reduce` decorator on its `compute`."""
    return inspect.getclosurevars(type(metric).compute).nonlocals.get("attrs", ())


def is_best_metric_check(handler: object) -> bool:
    return getattr(handler, "__name__", "") == "_compare_metrics"
