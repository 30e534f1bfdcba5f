"""`loader.gather`: collects the values of all ranks, in the order of their records."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.metrics import Cumulative

from epochwise.order.steps import in_record_order
from epochwise.ranks.control import ControlGroup
from epochwise.utils.messages import EpochwiseError

Seen = list[tuple[int, Sequence[int]]]  # for each step that a rank has run: its number, and the batch's `rows`


def gather(values: Any, seen: Seen, control: ControlGroup) -> Any:
    if not isinstance(values, Cumulative):
        return _in_order(list(values), seen, control)
    rows = _in_order(list(zip(*values._buffers or ())), seen, control)
    # Mark the metric as synced, so that `aggregate` does not gather again. This rank's own rows stay as they are.
    values._synced_tensors = [torch.stack(column) for column in zip(*rows)] or None
    values._synced = True
    return values


def _in_order(values: list[Any], seen: Seen, control: ControlGroup) -> list[Any]:
    samples = [(step, row) for step, rows in seen for row in rows]
    records = list(dict.fromkeys(samples))
    everyone = control.exchange(
        (samples if len(values) == len(samples) else records, values), "in gather", any_class=True
    )
    for rank, (places, theirs) in enumerate(everyone):
        if len(places) != len(theirs):
            raise EpochwiseError(
                f"gather takes one value for each record of this epoch, but {control.name([rank])} has had "
                f"{len(places)} records and gives {len(theirs)} values. Leave out steps in which loader.filler is "
                "true, and reset a metric before each epoch. With resume, name the list or the metric in parts=."
            )
    order = in_record_order([places for places, _ in everyone])
    return [everyone[rank][1][index] for rank, index in order]
