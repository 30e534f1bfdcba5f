"""Runs the loader's `collate_fn`, and finds out which items its batch holds.

A function that leaves out bad items fails when it gets only bad ones. That happens more often on several ranks, whose
batches are smaller, so it must not end the job. Any other failure is an error. The error's text cannot tell the
two apart, so the function is observed.
"""

import dis
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from epochwise.loading.buffers import Buffers
from epochwise.loading.stacking import collate_into
from epochwise.utils import shortcuts
from epochwise.utils.batches import STACKING_COLLATES, leading_size, sample_rows, shapes_in


class Collator:
    def __init__(self, function: Callable[[Any], Any] | None, *, batched: bool) -> None:
        self._function = function
        self._batched = batched  # If not, each item is a whole batch.
        self._good_item: list[Any] = []  # one that the function has been seen to keep

    def collate(self, items: list[Any], buffers: Buffers) -> tuple[Any, Sequence[int]]:
        """The batch, and the item that each of its samples comes from."""
        function = self._function
        if not self._batched:
            data = items[0] if function is None else function(items[0])
            return data, [0] * leading_size(data)
        try:
            if function in STACKING_COLLATES and type(items) is list:
                return collate_into(buffers if shortcuts.is_on("batch_buffers") else None, function, items)
            data = items if function is None else function(items)
        except Exception as error:
            if all(item is None for item in items) or _returns_a_batch_of_nothing(error) or self._leaves_out(items):
                return None, ()
            raise
        rows = sample_rows(items, data)
        if type(items) is list and len(set(rows)) == sum(item is not None for item in items) > 0:
            self._good_item = [items[rows[0]]]
        return data, rows

    def _leaves_out(self, items: list[Any]) -> bool:
        """Whether a good item gives a batch of the same shapes with these items beside it as it does alone."""
        good = self._good_item
        if not good or self._function is None or type(items) is not list:
            return False
        try:
            alone = shapes_in(self._function(list(good)))
            together = shapes_in(self._function(good + items))
        except Exception:
            return False
        return bool(alone) and together == alone


def _returns_a_batch_of_nothing(error: BaseException) -> bool:
    """Whether the function was about to return what torch's or MONAI's collate function makes of an empty list."""
    stock = [each.__code__ for each in STACKING_COLLATES]
    entry = error.__traceback__ and error.__traceback__.tb_next  # The first frame is our own.
    while entry is not None and entry.tb_frame.f_code not in stock:
        if not _returns_next(entry.tb_frame, entry.tb_lasti):
            return False
        entry = entry.tb_next
    return entry is not None and _first_argument(entry.tb_frame) in ([], ())


def _returns_next(frame: FrameType, offset: int) -> bool:
    following = next((each for each in dis.get_instructions(frame.f_code) if each.offset > offset), None)
    return following is not None and following.opname == "RETURN_VALUE"


def _first_argument(frame: FrameType) -> Any:
    value = frame.f_locals.get(frame.f_code.co_varnames[0])
    return value if isinstance(value, list | tuple) else None
