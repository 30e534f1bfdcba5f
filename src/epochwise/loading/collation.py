"""Runs the loader's `collate_fn`, and finds out which items its batch holds.

A function that leaves out bad items fails when it gets only bad ones. That happens more often on several ranks, whose
batches are smaller, so it must not end the job. Any other failure is an error. The error's text cannot tell the two
apart, so the function is called again with a good item added. Until a good item has come, a failure on an empty list is
skipped with a warning, and judged later.
"""

import dis
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from epochwise.loading.buffers import Buffers
from epochwise.loading.stacking import collate_into
from epochwise.utils import shortcuts
from epochwise.utils.batches import STACKING_COLLATES, leading_size, sample_rows, shapes_in
from epochwise.utils.messages import EpochwiseError, summary, warn


class Collator:
    def __init__(self, function: Callable[[Any], Any] | None, *, batched: bool) -> None:
        self._function = function
        self._batched = batched  # If not, each item is a whole batch.
        self._good_item: list[Any] = []  # an item that the function has been seen to keep
        # The first batch that was skipped before it could be judged, and its error.
        self._doubted: tuple[list[Any], Exception] | None = None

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
            if all(item is None for item in items) or _returns_a_batch_of_nothing(error):
                return None, ()
            leaves_out = self._leaves_out(items)
            if leaves_out is None and _failed_on_an_empty_list(error):
                self._doubted = self._doubted or (items, error)
                warn(
                    "collate_fn failed on an empty list, so it is taken to have left out every item of a batch. If it "
                    "has not, those records are lost. Let it return None when no item is left."
                )
            elif not leaves_out:
                raise
            return None, ()
        rows = sample_rows(items, data)
        if type(items) is list and len(set(rows)) == sum(item is not None for item in items) > 0:
            self._good_item = [items[rows[0]]]
            self._judge_the_doubted()
        return data, rows

    def _judge_the_doubted(self) -> None:
        doubted, self._doubted = self._doubted, None
        if doubted is not None and self._leaves_out(doubted[0]) is False:
            raise EpochwiseError(
                f"It has failed on an earlier batch, whose items it does not leave out. {summary(doubted[1])}"
            ) from doubted[1]

    def _leaves_out(self, items: list[Any]) -> bool | None:
        """Whether the function leaves out all of these items, or None if that is unknown.

        It does if adding them to a good item does not change the shapes of the batch.
        """
        good = self._good_item
        if not good or self._function is None or type(items) is not list:
            return None
        try:
            alone = shapes_in(self._function(list(good)))
        except Exception:
            return None
        try:
            return shapes_in(self._function(good + items)) == alone if alone else None
        except Exception:
            return False


def _failed_on_an_empty_list(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    batches = (frame.f_locals.get("batch") for frame in frames if "collate" in frame.f_code.co_name)
    is_from_stack_or_cat = "non-empty" in str(error)
    return is_from_stack_or_cat or any(isinstance(batch, list | tuple) and not batch for batch in batches)


def _returns_a_batch_of_nothing(error: BaseException) -> bool:
    """Whether the function was about to return what torch's or MONAI's collate function makes of an empty list."""
    stock = [each.__code__ for each in STACKING_COLLATES]
    # The first frame is that of `Collator.collate`, so it is skipped.
    entry = error.__traceback__ and error.__traceback__.tb_next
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
