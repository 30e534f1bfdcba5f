"""`Handle`, which implements a `SharedCache`. It can be pickled, forked and shared between threads."""

import contextlib
import errno
import functools
import json
import os
import secrets
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from epochwise.cache.keys.describe import digest
from epochwise.cache.keys.files import stamp
from epochwise.cache.keys.opened import pass_on
from epochwise.cache.store import connections
from epochwise.cache.store.budget import Budget, OverBudget, available_memory, room_for_all
from epochwise.cache.store.folder import Store
from epochwise.cache.store.pages import read_only_on_demand, seems_present
from epochwise.cache.store.parts import Ledger, PartReader
from epochwise.formats.codec import IN_BLOCKS, Damaged, Unstorable, block_count, decode, encode, head_of, is_in_blocks
from epochwise.utils.distributed import has_group
from epochwise.utils.messages import Once, is_collecting, warn

FORMAT = 1  # a directory keeps each format in a folder of its own
ABSENT = object()
_HEADER_BYTES = 28  # They hold an entry's size and, on disk, its checksum.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

Spare = Callable[[object], Mapping[Hashable, np.ndarray]]  # the arrays of a value that need not be read at once

_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


class StoredEntry(NamedTuple):
    """One writing of an entry. After a `clear`, the same key may have another."""

    key: bytes
    edition: tuple[object, ...]


class Computed(NamedTuple):
    value: object
    key: bytes | None  # what to store it under, or None if it is not to be stored
    opened: Mapping[str, str]  # the stamp of each file that was read for it, and that its key does not cover


class Counts(threading.local):
    """This thread's hits and misses in all caches. A loader reads them before and after a batch."""

    hits = 0
    misses = 0
    served: StoredEntry | None = None  # where the latest value came from, if it came out of a store
    reader: PartReader | None = None  # what reads the arrays that were spared in that value, until it is taken


counts = Counts()


class Handle:
    """Finds the job's store, and reads and fills it."""

    _full_at: int | None  # The bytes that the store held when it refused an entry.

    def __init__(self, max_bytes: int | None, directory: str | None, types: tuple[type, ...], version: object) -> None:
        self.version = "" if version is None else f" version {version!r}"
        self.max_bytes = max_bytes
        self.directory = directory
        self.types = types
        self.expected: dict[bytes, int] = {}  # the number of records of each dataset that it serves
        self._name = secrets.token_hex(8)  # the same in this handle's copies in workers
        self._token: str | None = None
        self._provisional_in: int | None = None  # the process that chose the token before it had a group
        self._set_up()
        if directory is not None:
            self._check_directory()

    def __getstate__(self) -> dict[str, object]:
        self.join_job()
        shared = ("max_bytes", "directory", "types", "version", "expected", "_name", "_token", "_provisional_in")
        return {name: getattr(self, name) for name in shared}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._set_up()

    def __deepcopy__(self, memo: dict[int, object]) -> "Handle":
        return self

    @property
    def full(self) -> bool:
        """Whether the store refuses entries. It does until it has shrunk, as after `epochwise cache clear`."""
        full_at = self._full_at
        if full_at and (held := self._bytes_held()) is not None and held < full_at:
            self._full_at = None
        return self._full_at is not None

    def clear(self) -> None:
        self.data().clear()
        self._full_at = None
        self._once = Once()

    def close(self) -> None:
        connections.disconnect(self._user)
        self._token = None
        self._full_at = None

    def fetch(
        self,
        key: bytes,
        compute: Callable[[], Computed] | None,
        *,
        wait: bool = True,
        compact: Callable[[object], object] = lambda value: value,
        spare: Spare | None = None,
        opens_files: bool = True,
    ) -> object:
        """The entry. This process computes it, unless another has done so or is doing so.

        Without `compute`, a miss gives `ABSENT`. So does, without `wait`, an entry that another process is computing.
        What is stored, and read back, is `compact(value)`. If `counts.reader` is then set, it must load what is used of
        the arrays that `spare` names.
        Unless `compute` `opens_files` that the key does not cover, no note about those is looked for.
        """
        counts.served = None
        store = self._usable_store()
        value = ABSENT if store is None else (self._look_up if opens_files else self._read)(store, key, spare)
        if value is ABSENT:
            if compute is None:
                return ABSENT
            if store is not None and store.refusal is not None and store.refusal.errno in _NO_LOCKS:
                self._give_up_on(store.refusal)
            if store is None or self.full or store.refusal is not None:
                self._count(hit=False)
                value = compute().value
                counts.served = None
                return value
            with store.claim(key, wait=wait) as claimed:
                if not claimed:
                    return ABSENT
                if (value := self._look_up(store, key)) is ABSENT:
                    self._count(hit=False)
                    value, final_key, opened = compute()
                    counts.served = None  # the transform may have read another cache
                    return value if final_key is None else self._write(store, final_key, value, compact, opened)
        self._count(hit=True)
        return value

    def peek(self, entry: StoredEntry, spare: Spare | None = None) -> object:
        """The entry again, or None if it has gone. It counts as no hit, and what is spared must not be used."""
        store = self._usable_store()
        value = ABSENT if store is None else self._read(store, entry.key, spare)
        counts.reader = None
        return value if value is not ABSENT and counts.served == entry else None

    def mark(self, fact: str) -> bool:
        """Tell the job's other processes on this machine a fact. False if it was known."""
        try:
            return self._job().mark(digest(fact))
        except OSError:
            return True

    def remember(self, fact: str, work_out: Callable[[], bytes]) -> bytes:
        """A small fact, which the job's processes on this machine work out once and then share."""
        key, known = digest(f"{self.directory} {fact}"), None
        with contextlib.suppress(OSError):
            if (known := self._job().marked(key)) is None:
                self._job().mark(key, known := work_out())
        return work_out() if known is None else known

    def keep(self, fact: str, work_out: Callable[[], bytes]) -> bytes:
        """As `remember`, for a fact about an entry. On disk it lasts as the entry does, which saves reading that."""
        if self.directory is None:
            return self.remember(fact, work_out)
        key = digest(fact)
        with contextlib.suppress(OSError):
            if (note := self.data().note(key)) and note[:4] == _checksum(key + note[4:]):
                return note[4:]
        known = self.remember(fact, work_out)
        with contextlib.suppress(OSError):
            self.data().set_note(key, _checksum(key + known) + known)
        return known

    def distrust(self, pipeline: str) -> None:
        """Note with the entries that some are stale. A later job might check one that is not, and use them all."""
        with contextlib.suppress(OSError):
            self.data().set_note(digest(f"stale {pipeline}"), b"")

    def is_distrusted(self, pipeline: str) -> bool:
        return self.data().note(digest(f"stale {pipeline}")) is not None

    def knows(self, fact: str) -> bool:
        try:
            return self._job().marked(digest(fact)) is not None
        except OSError:
            return False

    def warn_once(self, text: str) -> None:
        """Warn once for this handle and its copies, as each epoch may have new workers.

        An engine drops repeats itself.
        """
        if is_collecting() or (self._once.first(text) and self.mark(self._name + text)):
            warn(text)

    def join_job(self) -> None:
        """Settle which store is the job's, and hold it open. Workers inherit the choice."""
        with contextlib.suppress(OSError):
            self._job()

    def _set_up(self) -> None:
        self._user = secrets.token_hex(8)
        self.hits = self.misses = 0
        self._full_at = None
        self._once = Once()
        self._budget: Budget | None = None
        budget = self.max_bytes if self.directory is None else None
        self._job_folder = functools.cache(lambda token: connections.job_folder(token, budget))  # Each read asks.
        weakref.finalize(self, connections.disconnect, self._user).atexit = False
        _handles.add(self)
        connections.before_each_fork(_join_all)

    def _check_directory(self) -> None:
        try:
            store = self.data()
            if store.refusal is None:
                # A file system may map owners, so a new file shows who this user is there.
                with tempfile.TemporaryFile(dir=store.folder) as new:
                    if os.fstat(new.fileno()).st_uid != os.stat(store.folder).st_uid:
                        raise PermissionError(f"{store.folder} belongs to another user")
                with contextlib.suppress(OSError):  # The file system may have no modes.
                    os.chmod(store.folder, 0o700)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise ValueError(
                f"directory must be a folder that you can write to, got {self.directory!r} ({error})."
            ) from error
        except OSError:
            return  # A full disk is no reason to stop, and the first read warns of it.

    def _job(self) -> Store:
        if self._token is None or (self._provisional_in == os.getpid() and has_group()):
            old = self._token
            self._token, agreed = connections.job_token()
            self._provisional_in = None if agreed or has_group() else os.getpid()
            if old not in (None, self._token):
                connections.disconnect(self._user, only=self._job_folder(old))
        return connections.connect(self._job_folder(self._token), self._user, in_memory=True)

    def data(self) -> Store:
        if self.directory is None:
            return self._job()
        return connections.connect(
            os.path.join(self.directory, f"epochwise-format-{FORMAT}"), self._user, in_memory=False
        )

    def _usable_store(self) -> Store | None:
        if self.directory is None and not connections.has_memory():
            remedy = "To turn it on, pass SharedCache(directory=...) a folder or RAM disk that may hold your data"
            self._give_up(f"this system has no /dev/shm. {remedy}", "off")
            return None
        try:
            return self.data()
        except OSError as error:
            self._give_up_on(error)
            return None

    def _look_up(self, store: Store, key: bytes, spare: Spare | None = None) -> object:
        pass_on(stamps := _files_of(store, key))
        return self._read(store, _with_files(key, stamps), spare)

    def _read(self, store: Store, key: bytes, spare: Spare | None = None) -> object:
        found = store.read(key)
        if found is None:
            return ABSENT
        entry, status = found
        verify = self.directory is not None and (status is None or not self.knows(_verified(key, status)))
        reader = self._reader(store, key, entry, status, verify=verify) if spare and status else None
        try:
            if spare is None or reader is None:
                value = decode(entry, self._allowed_types, verify=verify)
            else:
                reader.load([head_of(entry)])
                value = decode(entry, self._allowed_types)
                reader.load_all_but(spare(value).values())
        except Damaged:
            self.warn_once(f"The cache in {store.folder} holds a damaged entry. It is computed again.")
            return ABSENT
        if verify and status is not None and reader is None:
            self.mark(_verified(key, status))
        counts.served = StoredEntry(key, (entry[:_HEADER_BYTES].tobytes(), status and status.st_mtime_ns))
        counts.reader = reader
        return value

    def _reader(
        self, store: Store, key: bytes, entry: np.ndarray, status: os.stat_result, *, verify: bool
    ) -> PartReader | None:
        """What reads the entry in parts, or None if it is to be read as a whole."""
        if self.directory is None or entry.size < IN_BLOCKS or (not verify and seems_present(entry)):
            return None
        read_only_on_demand(entry)
        if is_in_blocks(entry):
            folder = None
            with contextlib.suppress(OSError):
                folder = self._job().folder
            ledger = Ledger(folder, key, digest(_verified(key, status)), block_count(entry)) if verify else None
            reader = PartReader(entry, ledger)
            if not reader.stays_in_memory or store.totals().bytes > (available_memory() or 0):
                return reader
            # The whole cache fits in memory. Linux keeps a file that is read in one go on larger pages than one that
            # is read in parts, and those halve the time of each later hit.
            if not seems_present(entry):
                store.drop_pages(key)
        read_only_on_demand(entry, is_so=False)
        return None

    def _write(
        self, store: Store, key: bytes, value: object, compact: Callable[[object], object], opened: Mapping[str, str]
    ) -> object:
        self._budget = self._budget or Budget(store.folder, self.max_bytes, in_memory=self.directory is None)
        known = _files_of(store, key)
        files, notes_key = known | dict(opened), _notes_key(key)
        key = _with_files(key, files)
        try:
            pieces = encode(compact(value), self._allowed_types, in_blocks=self.directory is not None)
            store.write(key, pieces, self._budget.admit)
            if files.keys() != known.keys():
                store.set_note(notes_key, json.dumps(list(files)).encode())
        except Unstorable as reason:
            self.warn_once(f"A result is not cached: {reason}.")
            return value
        except OverBudget as reason:
            figures = room_for_all(store.totals(), sum(map(len, pieces)), sum(self.expected.values()))
            self._give_up(f"{reason}" if self.directory else f"{reason}. {figures}")
            return value
        except OSError as error:
            self._give_up_on(error)
            return value
        if self.directory is not None and (status := store.status(key)) is not None:
            self.mark(_verified(key, status))
        # Read the entry back, so that a miss returns what a hit would and the private copy is freed.
        stored = self._read(store, key)
        return value if stored is ABSENT else stored

    @property
    def _allowed_types(self) -> tuple[type, ...] | None:
        return None if self.directory is None else self.types

    def _give_up_on(self, error: OSError) -> None:
        remedy = "or choose another SharedCache(directory=...)"
        if error.errno in _NO_LOCKS:
            self._give_up(f"its file system has no locks ({error.strerror}). Mount it with them, {remedy}", "off")
        else:
            self._give_up(f"writing failed ({error.strerror}). Free some space, {remedy}")

    def _give_up(self, reason: str, state: str = "full") -> None:
        self._full_at = self._bytes_held() or 0
        if self._once.first("full") and self.mark(self._name + "full"):
            warn(f"The cache is {state}, so further records are loaded uncached: {reason}.")

    def _bytes_held(self) -> int | None:
        if self.directory is None and not connections.has_memory():
            return None
        try:
            return self.data().totals().bytes
        except OSError:
            return None

    def _count(self, *, hit: bool) -> None:
        if hit:
            self.hits += 1
            counts.hits += 1
        else:
            self.misses += 1
            counts.misses += 1


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _notes_key(key: bytes) -> bytes:
    return key[::-1]


def _files_of(store: Store, key: bytes) -> dict[str, str]:
    """The files that the transforms have opened for this key before, each with the stamp that it has now."""
    if not (note := store.note(_notes_key(key))):
        return {}
    try:
        return {path: stamp(path) for path in json.loads(note)}
    except (ValueError, TypeError):  # The note is damaged, so the entry is computed again.
        return {}


def _with_files(key: bytes, stamps: Mapping[str, str]) -> bytes:
    return digest(f"{key.hex()}{sorted(stamps.items())}") if stamps else key


def _verified(key: bytes, status: os.stat_result) -> str:
    return f"verified {key.hex()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _join_all() -> None:
    for handle in list(_handles):
        handle.join_job()
