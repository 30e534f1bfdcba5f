"""Runs the cached part of a pipeline under the `set_track_meta` that held when its dataset was built.

MONAI's `CacheDataset` fills as it is built, so scripts turn tracking off right afterwards. The shared cache fills
later, when the setting may have changed.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from monai.data import get_track_meta, set_track_meta


class _Flag:
    """MONAI has one flag for all threads. While it is changed, other threads that load records must wait."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changed = False
        self.pid = os.getpid()


_flag = _Flag()


def _own_flag() -> _Flag:
    global _flag
    if _flag.pid != os.getpid():  # A thread of the parent may have held the lock at the fork.
        _flag = _Flag()
    return _flag


def differs(wanted: bool | None) -> bool:
    """Whether running under `wanted` needs a change of the user's setting. None means that any setting will do."""
    return wanted is not None and (wanted != get_track_meta() or _own_flag().changed)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    with _own_flag().lock:
        yield


@contextmanager
def tracking(wanted: bool | None) -> Iterator[None]:
    if wanted is None or not differs(wanted):
        yield
        return
    flag = _own_flag()
    with flag.lock:
        before, was_changed = get_track_meta(), flag.changed
        flag.changed = True
        set_track_meta(wanted)
        try:
            yield
        finally:
            set_track_meta(before)
            flag.changed = was_changed
