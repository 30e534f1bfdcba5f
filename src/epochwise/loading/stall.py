"""What a run is waiting for, so that other threads can see when it is late."""

import contextlib
import threading
import time
from collections.abc import Iterator

from epochwise.loading.reader import BatchReader
from epochwise.utils.messages import EpochwiseError

_waits: dict[int, float] = {}  # by thread: since when it waits for a batch


def waits_for_data_since(thread: int) -> float | None:
    """When the thread began to wait for a batch, by `time.monotonic`, or None if it is not waiting."""
    return _waits.get(thread)


class Activity:
    def __init__(self) -> None:
        self.step_began: float | None = None
        self.awaited: tuple[BatchReader, float] | None = None  # whose batch is awaited, and since when
        self.timeout: EpochwiseError | None = None  # It is set once a wait has lasted longer than `abort_after`.

    @contextlib.contextmanager
    def loading(self, reader: BatchReader) -> Iterator[None]:
        """Wrap a wait for data. If the wait is aborted, `timeout` replaces whatever error that caused."""
        began = _waits[threading.get_ident()] = time.monotonic()
        self.awaited = reader, began
        try:
            yield
        except Exception:
            if self.timeout is None:
                raise
        finally:
            self.awaited = None
            _waits.pop(threading.get_ident(), None)
        if self.timeout is not None:
            raise self.timeout from None
