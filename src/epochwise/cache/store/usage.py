"""When each entry on disk was last used. File systems are often mounted without access times, so reads leave marks."""

import contextlib
import os
import time
from typing import IO, Any

_HOUR = 3600
_SLOTS = 2**20


def note_use(path: str, status: os.stat_result) -> None:
    """Set the file's access time, but at most once an hour, as that is a write. Its modification time stays."""
    if time.time() - status.st_atime > _HOUR:
        with contextlib.suppress(OSError):  # a folder that can only be read
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))


def last_use(path: str) -> float:
    status = os.stat(path)
    return max(status.st_atime, status.st_mtime)


class UseTimes:
    """The hour in which each entry of the pack was last read. Keys that share a slot keep each other from pruning."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._hour = 0
        self._noted = set[int]()

    def note(self, key: bytes) -> None:
        if (hour := int(time.time() // _HOUR)) != self._hour:
            self._hour = hour
            self._noted = set()
        if (slot := _slot(key)) not in self._noted:
            self._noted.add(slot)
            with contextlib.suppress(OSError), self._opened(os.O_WRONLY | os.O_CREAT, "wb") as file:
                file.seek(slot)
                file.write(hour.to_bytes(4, "little"))

    def get(self, key: bytes) -> float | None:
        """The end of the hour in which the entry was last read, or None if it never was."""
        with contextlib.suppress(OSError), self._opened(os.O_RDONLY, "rb") as file:
            file.seek(_slot(key))
            hour = int.from_bytes(file.read(4), "little")
            return (hour + 1) * _HOUR if hour else None
        return None

    def clear(self) -> None:
        self._noted = set()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)

    def _opened(self, flags: int, mode: str) -> IO[Any]:
        return open(os.open(self._path, flags | getattr(os, "O_BINARY", 0), 0o600), mode)


def _slot(key: bytes) -> int:
    return int.from_bytes(key[4:8], "little") % _SLOTS * 4
