"""Sees how a tar file ends under a shard's reader.

Python's `tarfile` treats a stream that stops at or inside a header as the end of the archive, without any error.
"""

import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_MOST_EVENTS = 100_000  # Profiling slows a reader down, so it stops if no tar file has turned up by then.
_PROPER_END = "EOFHeaderError"  # `tarfile` raises this internally at the block of zeros that ends an archive.


class TarEnd:
    """How the first tar file that one reader opens has ended."""

    def __init__(self) -> None:
        self.is_whole: bool | None = None  # None if there is no tar file, or if it was not read to its end.
        self._events = 0

    @contextmanager
    def looking(self) -> Iterator[None]:
        """Notice a tar file that this thread reads from inside the block."""
        if sys.getprofile() is not None:  # A profiler of the user's must go on working.
            yield
            return
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _notice(self, frame: FrameType, event: str, result: object) -> None:
        self._events += 1
        found = event == "return" and frame.f_code is tarfile.TarFile.next.__code__ and result is not None
        if found:
            archive = frame.f_locals["self"]
            archive.tarinfo = _Headers(archive.tarinfo, self)
        if found or self._events > _MOST_EVENTS:
            sys.setprofile(None)


class _Headers:
    """Replaces the class with which one archive parses its headers, to see its errors. Members keep their class."""

    def __init__(self, parser: Any, end: TarEnd) -> None:
        self._parser = parser
        self._end = end

    def fromtarfile(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        try:
            member = self._parser.fromtarfile(archive)
        except tarfile.HeaderError as error:
            # With `ignore_zeros`, an archive reads on past its proper end until the stream is empty.
            self._end.is_whole = self._end.is_whole or type(error).__name__ == _PROPER_END
            raise
        self._end.is_whole = None
        return member

    def __call__(self, *args: Any, **kwargs: Any) -> tarfile.TarInfo:
        return self._parser(*args, **kwargs)
