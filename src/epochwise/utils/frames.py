"""Looks at what another thread is running."""

import gc
import operator
import sys
from types import FrameType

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
