"""`LMDBRecords`: an existing LMDB database as a sequence that is safe in any kind of worker."""

import itertools
import os
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import Dataset

from epochwise.utils.messages import EpochwiseError, brief, is_path, require_count, summary

_STRIDE = 4  # Without `keys=`, every fourth key is kept in memory, and the cursor steps from there to the others.
_CHUNK = 4096


class _Database:
    """The one open handle that LMDB allows a process for a path."""

    def __init__(self, path: str) -> None:
        lmdb = _import_lmdb()
        try:
            # Without locks there is no reader table: nothing is written, and no limit on readers applies.
            self.environment = lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False, readahead=False)
        except lmdb.Error as error:
            raise EpochwiseError(
                f"{path!r} cannot be opened as an LMDB database ({error}). Give the folder that holds data.mdb, or "
                "the database file, and close other handles on it in this process."
            ) from error
        self.pid = os.getpid()
        self.local = threading.local()

    @property
    def cursor(self) -> Any:
        """This thread's cursor."""
        try:
            return self.local.cursor
        except AttributeError:
            self.local.cursor = self.environment.begin().cursor()
            return self.local.cursor


_open: "weakref.WeakValueDictionary[tuple[int, int], _Database]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def _connect(path: str) -> _Database:
    file = os.path.join(path, "data.mdb") if os.path.isdir(path) else path
    if not os.path.exists(path):
        raise FileNotFoundError(f"There is no LMDB database at {path!r}.")
    status = os.stat(file if os.path.exists(file) else path)
    with _opening:
        database = _open.get((status.st_dev, status.st_ino))
        if database is not None and database.pid != os.getpid():
            # A handle that is inherited through a fork must not be used, and would block a new one.
            database.environment.close()
            database = None
        if database is None:
            database = _open[status.st_dev, status.st_ino] = _Database(path)
        return database


def _import_lmdb() -> Any:
    try:
        import lmdb
    except ImportError as error:
        raise ImportError("LMDBRecords needs the lmdb extra: pip install 'epochwise[lmdb]'.") from error
    return lmdb


class _PackedKeys:
    """Keys in two flat buffers. Forked workers share such buffers, but would gradually copy a Python list."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        chunks = []
        self._ends = array("Q", [0])
        iterator = iter(keys)
        while chunk := list(itertools.islice(iterator, _CHUNK)):
            self._ends.extend(itertools.accumulate(map(len, chunk), initial=self._ends.pop()))
            chunks.append(b"".join(chunk))
        self._bytes = b"".join(chunks)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __call__(self, index: int) -> bytes:
        return self._bytes[self._ends[index] : self._ends[index + 1]]


class LMDBRecords(Dataset):
    """The values of an existing LMDB database, as a map-style dataset or as the source of a `Stream`.

    It only reads, and takes no locks, so nothing may write to the database meanwhile.

    Args:
        path: The database's folder, or its file.
        decode: A function that turns a value's bytes into a record. `None` leaves the bytes as they are.
        keys: Which values to read, and in which order. It may be a list of keys, or a function from an index to a
            key, such as `lambda i: f"{i:08d}"`. `None` reads all values, in the order of their keys.
        exclude: Bookkeeping keys that are not records, such as `"__len__"`.
        length: How many records a `keys` function gives. `None` counts the entries that are not excluded.

    Example:
        records = epochwise.LMDBRecords("scans.lmdb", pickle.loads, exclude=["__len__"])
        first = records[0]
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        decode: Callable[[bytes], object] | None = None,
        *,
        keys: Iterable[bytes | str] | Callable[[int], bytes | str] | None = None,
        exclude: Iterable[bytes | str] | bytes | str = (),
        length: int | None = None,
    ) -> None:
        _import_lmdb()
        if decode is not None and not callable(decode):
            raise TypeError(f"decode must be a function of a value's bytes, or None, got {brief(decode)}.")
        if isinstance(keys, str | bytes):
            raise TypeError(f"keys must be a list of keys or a function of an index, got the single key {keys!r}.")
        if not is_path(path):
            raise TypeError(f"path must be the path of a database, got {brief(path)}.")
        if (
            keys is not None
            and not callable(keys)
            and not isinstance(keys, Iterable)
            and not hasattr(keys, "__getitem__")
        ):
            raise TypeError(f"keys must be a list of keys, a function of an index or None, got {brief(keys)}.")
        if not isinstance(exclude, Iterable):
            raise TypeError(f"exclude must be a key or a list of keys, got {brief(exclude)}.")
        require_count("length", length, 0, optional=True)
        if length is not None and not callable(keys):
            raise ValueError(f"length is only for a keys function, got length={length} with keys={brief(keys)}.")
        self.path = os.path.abspath(os.path.expanduser(path))
        self.decode = decode
        # This is a sorted dict, because a set's order differs by process and ranks compare what their datasets hold.
        self._exclude = dict.fromkeys(
            sorted(map(_as_bytes, [exclude] if isinstance(exclude, str | bytes) else exclude))
        )
        self._database: _Database | None = None
        environment = self._connected().environment
        excluded = sum(self._connected().cursor.set_key(key) for key in self._exclude)
        self._length: int = environment.stat()["entries"] - excluded if length is None else length
        self._key_of: Callable[[int], bytes | str] | None = None
        self._anchors = _PackedKeys(())
        if callable(keys):
            self._key_of = keys
        elif keys is not None:
            self._key_of = listed = _PackedKeys(key for key in map(_as_bytes, keys) if key not in self._exclude)
            self._length = len(listed)
        else:
            every_key = environment.begin().cursor().iternext(values=False)
            kept = itertools.filterfalse(self._exclude.__contains__, every_key) if excluded else every_key
            self._anchors = _PackedKeys(itertools.islice(kept, 0, None, _STRIDE))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        # A read takes LMDB about a microsecond, so this path avoids calls.
        position = index + self._length if index < 0 else index
        if not 0 <= position < self._length:
            raise IndexError(f"{self.path!r} has {self._length} records, got index {index}.")
        database = self._database
        cursor = (database if database is not None and database.pid == os.getpid() else self._connected()).cursor
        key: bytes | str
        if self._key_of is None:
            key, steps = self._anchors(position // _STRIDE), position % _STRIDE
        else:
            key, steps = self._key_of(position), 0
        if not cursor.set_key(key if type(key) is bytes else _as_bytes(key)):
            raise KeyError(
                f"The LMDB database {self.path!r} has no key {_as_bytes(key)!r} (record {position}). Check keys=, "
                "and list bookkeeping keys in exclude=."
            )
        while steps:
            cursor.next()
            if not self._exclude or cursor.key() not in self._exclude:
                steps -= 1
        try:
            return cursor.value() if self.decode is None else self.decode(cursor.value())
        except Exception as error:
            raise self._undecodable(cursor.key(), error) from error

    def __iter__(self) -> Iterator[Any]:
        if self._key_of is not None:
            return map(self.__getitem__, range(self._length))
        database = self._connected()
        cursor = database.environment.begin().cursor()
        if self._exclude:
            return self._decoded(cursor, (value for key, value in cursor if key not in self._exclude))
        values = cursor.iternext(keys=False)
        return values if self.decode is None else self._decoded(cursor, values)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_database": None}

    def __repr__(self) -> str:
        return f"LMDBRecords({self.path!r})"

    def _decoded(self, cursor: Any, values: Iterator[bytes]) -> Iterator[object]:
        decode = self.decode or bytes
        for value in values:
            try:
                record = decode(value)
            except Exception as error:
                raise self._undecodable(cursor.key(), error) from error
            yield record

    def _undecodable(self, key: bytes, error: Exception) -> EpochwiseError:
        return EpochwiseError(f"decode failed on key {key!r} of the LMDB database {self.path!r}. {summary(error)}")

    def _connected(self) -> _Database:
        if self._database is None or self._database.pid != os.getpid():
            self._database = _connect(self.path)
        return self._database


def _as_bytes(key: bytes | str) -> bytes:
    if not isinstance(key, str | bytes):
        raise TypeError(f"An LMDB key must be bytes or a string, got {brief(key)}.")
    return key.encode() if isinstance(key, str) else key
