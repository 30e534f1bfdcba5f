"""Counts how often the host would wait for a real device."""

import contextlib
import ctypes
import traceback
from collections import Counter
from pathlib import Path

from support.standin.library import native


@contextlib.contextmanager
def host_waits():
    """Gives a counter of the waits inside the block, by the line that caused each and the reason."""
    waits = Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def note(reason):
        callers = [each for each in traceback.extract_stack()[:-1] if "/torch/" not in each.filename]
        line = f"{Path(callers[-1].filename).name}:{callers[-1].lineno}" if callers else "autograd"
        waits[f"{line}, {reason.decode()}"] += 1

    native.standin_on_wait(note)
    try:
        yield waits
    finally:
        native.standin_on_wait(None)


def kernels_launched():
    """How many operators have run on the devices so far."""
    return native.standin_kernels_launched()
