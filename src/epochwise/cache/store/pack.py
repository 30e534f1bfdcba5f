"""One file for all small entries, so that each costs its bytes and not a page and an inode.

    totals | table of chain heads | record | record | ...

A record points to the one before it in its chain. It is published by writing its offset into the table,
after all of its bytes, so readers need no lock and a killed writer leaves nothing that can be reached.
Plain reads and writes are used, not a map: on a full file system they fail with an error, not SIGBUS.
"""

import os
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import NamedTuple

_TOTALS = struct.Struct("<qq")
_CHECK = struct.Struct("<I")
_OFFSET = struct.Struct("<Q")
_RECORD = struct.Struct("<Q16sI")  # the record before, key, size
_CHAINS = 2**17
_TABLE_START = 64
_TABLE_END = _TABLE_START + _CHAINS * _OFFSET.size


class Totals(NamedTuple):
    """What a whole store holds, in this file and beside it."""

    entries: int
    bytes: int


class Pack:
    """Callers hold the store's write lock for `append`, `set_totals` and `clear`."""

    def __init__(self, path: str, *, writable: bool = True) -> None:
        flags = (os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY) | getattr(os, "O_BINARY", 0)
        self._file = open(os.open(path, flags, 0o600), "r+b" if writable else "rb", buffering=0)  # noqa: SIM115
        self._seeking = threading.Lock()

    def find(self, key: bytes) -> bytes | None:
        for found, offset, size in self._chain(self._head(key)):
            if found == key:
                payload = self._read(offset, size)
                # Check the key again, because the file may have been emptied and filled again meanwhile.
                return payload if self._read(offset - _CHECK.size - 20, 16) == key else None
        return None

    def append(self, key: bytes, payload: bytes) -> None:
        offset = max(self.size(), _TABLE_END)
        self._write(offset, _checked(_RECORD.pack(self._head(key), key, len(payload))) + payload)
        self._write(_slot(key), _OFFSET.pack(offset))

    def entries(self) -> Iterator[tuple[bytes, int, int]]:
        """Each key with the offset and size of its payload. Of two records with one key, the later comes first."""
        table = self._read(_TABLE_START, _TABLE_END - _TABLE_START).ljust(_TABLE_END - _TABLE_START, b"\0")
        for (head,) in _OFFSET.iter_unpack(table):
            yield from self._chain(head if head < 2**48 else 0)

    def read(self, offset: int, size: int) -> bytes:
        return self._read(offset, size)

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def payload_bytes(self) -> int:
        return max(self.size() - _TABLE_END, 0)

    def totals(self) -> Totals | None:
        """The totals, or None if they were never written or are damaged."""
        fields = self._read_checked(0, _TOTALS)
        return Totals(*fields) if fields else None

    def set_totals(self, totals: Totals) -> None:
        self._write(0, _checked(_TOTALS.pack(*totals)))

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()

    def _chain(self, offset: int) -> Iterator[tuple[bytes, int, int]]:
        while offset >= _TABLE_END and (fields := self._read_checked(offset, _RECORD)):
            before, key, size = fields
            yield key, offset + _RECORD.size + _CHECK.size, size
            offset = before if before < offset else 0

    def _head(self, key: bytes) -> int:
        offset = int.from_bytes(self._read(_slot(key), _OFFSET.size), "little")
        return offset if offset < 2**48 else 0  # a damaged table must not make `seek` fail

    def _read_checked(self, offset: int, layout: struct.Struct) -> tuple | None:
        data = self._read(offset, layout.size + _CHECK.size)
        return layout.unpack_from(data) if data == _checked(data[: layout.size]) and len(data) > layout.size else None

    def _read(self, offset: int, size: int) -> bytes:
        with self._seeking:
            try:
                self._file.seek(offset)
            except OSError:  # beyond what the file system can hold
                return b""
            return self._file.read(size)

    def _write(self, offset: int, data: bytes) -> None:
        with self._seeking:
            self._file.seek(offset)
            while data:
                data = data[self._file.write(data) :]


def _slot(key: bytes) -> int:
    return _TABLE_START + int.from_bytes(key[:4], "little") % _CHAINS * _OFFSET.size


def _checked(data: bytes) -> bytes:
    return data + _CHECK.pack(zlib.crc32(data))
