"""Looks at what another thread is running."""

import gc
import operator
import sys
import traceback
from pathlib import Path
from types import FrameType

from epochwise.utils.code import is_library_file

_OWN_FOLDER = str(Path(__file__).parents[1])
_call = operator.methodcaller("__call__")


def frame_of(thread: int) -> FrameType | None:
    """The thread's innermost frame, or None if it has ended.

    Python 3.11 before 3.11.9 can deadlock if it collects garbage inside `sys._current_frames`, so the collector is
    paused. The three calls run inside one `map`, where no other thread and no fork can come between them.
    """
    if not gc.isenabled():
        return sys._current_frames().get(thread)
    # The frames include this function's own. In a variable they would form a cycle, and keep other threads' batches.
    return list(map(_call, (gc.disable, sys._current_frames, gc.enable)))[1].get(thread)


def stack_of(thread: int) -> str:
    frame = frame_of(thread)
    return "".join(traceback.format_stack(frame, limit=20)) if frame else ""


def users_line(frame: FrameType) -> str:
    """The innermost line of a stack that belongs to no library."""
    stack = traceback.extract_stack(frame)
    users = [each for each in stack if not (is_library_file(each.filename) or each.filename.startswith(_OWN_FOLDER))]
    entry = (users or stack)[-1]
    return f"{entry.filename}:{entry.lineno}" + (f" ({entry.line})" if entry.line else "")
