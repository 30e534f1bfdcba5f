"""A folder of entries that any number of processes read and write. It has no server and no owner."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import numpy as np

from epochwise.cache.store import janitor
from epochwise.cache.store.janitor import LOCKS, USER_COUNT, USERS
from epochwise.cache.store.locks import LockFile
from epochwise.cache.store.pack import Pack, Totals
from epochwise.cache.store.pages import drop_pages, map_privately, use_huge_pages
from epochwise.cache.store.usage import UseTimes, last_use, note_use
from epochwise.utils.messages import EpochwiseError

SMALL = 64 * 1024  # a smaller entry goes into the pack and is copied when read

# Bytes of the lock file: one for writing, a range for the processes that use the store, then one per key.
_WRITE, _CLAIMS = 0, 2**31
_ENTRY = re.compile(r"[0-9a-f]{32}\.(entry|part)")
_PACK = "pack"
_NOTE = b"note:"  # An entry begins otherwise.


class Store:
    """One process's connection to the folder."""

    def __init__(self, folder: str, *, in_memory: bool) -> None:
        self.folder = folder
        self._in_memory = in_memory  # A store in memory is removed when its last user leaves.
        self._user = USERS + secrets.randbelow(USER_COUNT)
        self._writing = threading.RLock()
        self._times = UseTimes(os.path.join(folder, "used"))
        self.refusal: OSError | None = None  # why the store is read-only, if it is
        self._locks: Any = None
        try:
            self._locks = self._join()
            self._pack = Pack(os.path.join(folder, _PACK))
        except OSError as error:
            if self._locks is not None:
                self._locks.close()
            if in_memory or not os.access(os.path.join(folder, _PACK), os.R_OK):
                raise
            self.refusal = error.with_traceback(None)
            self._locks = None
            self._pack = Pack(os.path.join(folder, _PACK), writable=False)

    def _join(self) -> LockFile:
        while True:  # Retry, because the last user may be removing the folder at this very moment.
            is_new = not os.path.lexists(self.folder)
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_joined:
                if self._in_memory:
                    _require_own(self.folder)
                locks = LockFile(os.path.join(self.folder, LOCKS))
                unless_joined.callback(locks.close)
                locks.acquire(self._user)
                if locks.is_current():
                    if is_new and self._in_memory:
                        _start_janitor(self.folder)
                    unless_joined.pop_all()
                    return locks

    def claim(self, key: bytes, *, wait: bool = True) -> AbstractContextManager[bool]:
        """Take the right to compute one entry, so that no other process does it at the same time."""
        return self._locks.holding(_CLAIMS + int.from_bytes(key[:5], "little"), wait=wait)

    def read(self, key: bytes) -> tuple[np.ndarray, os.stat_result | None] | None:
        """An entry's bytes, free to be written to, and the status of its file if it has one of its own."""
        payload = self._pack.find(key)
        if payload is not None:
            if not self._in_memory:
                self._times.note(key)
            return np.frombuffer(bytearray(payload), np.uint8), None
        path = self._path(key, "entry")
        try:
            status = os.stat(path)
            if not self._in_memory:
                note_use(path, status)
            return map_privately(path, status.st_size), status
        except (FileNotFoundError, RuntimeError, MemoryError):  # torch raises a `RuntimeError` for a missing file.
            return None

    def status(self, key: bytes) -> os.stat_result | None:
        try:
            return os.stat(self._path(key, "entry"))
        except FileNotFoundError:
            return None

    def drop_pages(self, key: bytes) -> None:
        drop_pages(self._path(key, "entry"))

    def write(self, key: bytes, pieces: Sequence[Any], admit: Callable[[int, int], None]) -> None:
        """Publish an entry whose claim the caller holds. `admit(used, size)` raises if there is no room."""
        size = sum(len(piece) for piece in pieces)
        with self._write_lock():
            self._remove(key, "part")  # left by a writer that was killed
            self._remove(key, "entry")  # one that was found to be damaged
            totals = self._totals()
            admit(totals.bytes, size)
            if size < SMALL:
                self._pack.append(key, b"".join(pieces))
                self._pack.set_totals(Totals(totals.entries + 1, totals.bytes + size))
                return
            file = self._reserve(key, size)
        try:
            with file:
                if self._in_memory:
                    use_huge_pages(file.fileno(), size)
                file.writelines(pieces)
            with self._write_lock(), contextlib.suppress(FileNotFoundError):  # the cache was cleared meanwhile
                os.replace(self._path(key, "part"), self._path(key, "entry"))
                totals = self._totals()
                self._pack.set_totals(Totals(totals.entries + 1, totals.bytes))
        except BaseException:
            with self._write_lock():
                self._remove(key, "part")
            raise

    def mark(self, key: bytes, text: bytes = b"") -> bool:
        """Store a small note that does not count in the totals. Returns False if it was there already."""
        with self._write_lock():
            if self.marked(key) is not None:
                return False
            # Write the totals first, because totals that are worked out from the files later would count the mark.
            self._pack.set_totals(self._totals())
            self._pack.append(key, text)
            return True

    def marked(self, key: bytes) -> bytes | None:
        return self._pack.find(key)

    def set_note(self, key: bytes, text: bytes) -> None:
        """Store a text that goes with an entry. Unlike a mark, it replaces the one before."""
        with self._write_lock():
            self._pack.set_totals(self._totals())
            self._pack.append(key, _NOTE + text)

    def note(self, key: bytes) -> bytes | None:
        if (found := self._pack.find(key)) is not None and not self._in_memory:
            self._times.note(key)
        return found and found.removeprefix(_NOTE)

    def totals(self) -> Totals:
        with contextlib.nullcontext() if self.refusal else self._write_lock():
            return self._totals()

    def clear(self) -> None:
        with self._write_lock():
            for name in self._entry_files():
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.folder, name))
            self._pack.clear()
            self._times.clear()

    def prune(self, before: float) -> None:
        """Remove the entries that have not been used since `before`, and the files that killed writers have left."""
        for name in self._entry_files():
            key, _, suffix = name.partition(".")
            with (
                self.claim(bytes.fromhex(key), wait=False) as free,
                self._write_lock(),
                contextlib.suppress(FileNotFoundError),
            ):
                if free and (suffix == "part" or last_use(os.path.join(self.folder, name)) < before):
                    self._remove(bytes.fromhex(key), suffix)
        with self._write_lock():
            self._prune_pack(before)

    def close(self) -> None:
        if self._locks is not None:
            if self._in_memory:
                _remove_if_unused(self._locks)
            self._locks.release(self._user)
            if self._in_memory:  # Another user may have left at the same moment.
                _remove_if_unused(self._locks)
        self.forget()

    def forget(self) -> None:
        """Close the files that a forked child has inherited.

        It holds none of the locks, and would share file offsets.
        """
        self._pack.close()
        if self._locks is not None:
            self._locks.close()

    def _prune_pack(self, before: float) -> None:
        """Empty the pack and fill it again in place, because readers take no lock. They see misses meanwhile."""
        latest = {key: (offset, size) for key, offset, size in reversed(list(self._pack.entries()))}
        # An entry that has never been read counts as used when the pack was last written.
        unknown = os.path.getmtime(os.path.join(self.folder, _PACK))
        now = time.time() - 1
        kept = {key: place for key, place in latest.items() if min(self._times.get(key) or unknown, now) >= before}
        if len(kept) == len(latest):
            return
        totals = self._totals()
        places = (place for key, place in latest.items() if key not in kept)
        gone = [size for offset, size in places if self._pack.read(offset, len(_NOTE)) != _NOTE]
        with tempfile.TemporaryFile(dir=self.folder) as spare:
            spare.writelines(self._pack.read(*place) for place in kept.values())
            spare.seek(0)
            self._pack.clear()
            for key, (_, size) in kept.items():
                self._pack.append(key, spare.read(size))
        self._pack.set_totals(Totals(max(totals.entries - len(gone), 0), max(totals.bytes - sum(gone), 0)))

    def _reserve(self, key: bytes, size: int) -> BinaryIO:
        """Create an entry's file at its full size, and add that to the totals.

        Whoever removes the file subtracts it.
        """
        totals = self._totals()
        file = open(self._path(key, "part"), "w+b", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
        try:
            file.truncate(size)
            self._pack.set_totals(Totals(totals.entries, totals.bytes + size))
        except BaseException:
            file.close()
            os.unlink(file.name)
            raise
        return file

    def _write_lock(self) -> AbstractContextManager[bool]:
        if self.refusal is not None:
            raise OSError(self.refusal.errno, f"The cache can only be read ({self.refusal.strerror})", self.folder)
        return self._locks.holding(_WRITE, threads=self._writing)

    def _totals(self) -> Totals:
        if (totals := self._pack.totals()) is not None:
            return totals
        sizes = [os.path.getsize(os.path.join(self.folder, name)) for name in self._entry_files()]
        return Totals(len(sizes), sum(sizes) + self._pack.payload_bytes())

    def _remove(self, key: bytes, suffix: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            path = self._path(key, suffix)
            size, totals = os.path.getsize(path), self._totals()
            os.unlink(path)
            self._pack.set_totals(Totals(totals.entries - (suffix == "entry"), max(totals.bytes - size, 0)))

    def _entry_files(self) -> list[str]:
        return [name for name in os.listdir(self.folder) if _ENTRY.fullmatch(name)]

    def _path(self, key: bytes, suffix: str) -> str:
        return f"{self.folder}{os.sep}{key.hex()}.{suffix}"


def remove_if_abandoned(folder: str) -> None:
    """Remove a store that no process uses. This process must not have it open."""
    with contextlib.suppress(OSError):
        locks = LockFile(os.path.join(folder, LOCKS))
        try:
            _remove_if_unused(locks)
        finally:
            locks.close()


def _remove_if_unused(locks: LockFile) -> None:
    if locks.acquire(USERS, USER_COUNT, wait=False) and locks.is_current():
        janitor.remove(os.path.dirname(locks.path))


def _start_janitor(folder: str) -> None:
    """Without one, the memory of a job that was killed stays taken until the next cache opens."""
    if hasattr(os, "fork") and sys.executable and not getattr(sys, "frozen", False):
        quiet = subprocess.DEVNULL
        command = [sys.executable, "-I", "-S", janitor.__file__, folder]
        with contextlib.suppress(OSError):
            subprocess.call(command, stdin=quiet, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)


def _require_own(folder: str) -> None:
    """Entries in memory may hold any class, so whoever can write them can run code."""
    status = os.lstat(folder)
    # A file system may map owners, so a new file shows who this user is there.
    with tempfile.TemporaryFile(dir=os.path.dirname(folder)) as new:
        is_own = os.fstat(new.fileno()).st_uid == status.st_uid
    if not is_own or os.path.islink(folder):
        raise EpochwiseError(
            f"A cache must be in a folder of your own, but {folder} is a link or belongs to another user. Start the "
            "job again, which picks another name, or use SharedCache(directory=...)."
        )
