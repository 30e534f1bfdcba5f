"""Reads one shard to its real end. It reopens the shard after a failure, and notices if the shard ends early."""

import functools
import tarfile
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.utils.messages import EpochwiseError, brief, summary, warn

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_opening = threading.local()  # It has the `TarEnd` of the shard that this thread is opening.


@dataclass(frozen=True)
class Expected:
    """What is known of a shard's size. 0 means unknown."""

    counted: int = 0  # An earlier pass of this very stream has given that many records.
    stated: int = 0  # From `sizes=`, which may be a rough figure.
    saved: int = 0  # From the position, which may be that of other shards.


class TarEnd:
    """How the first tar file that one reader opens has ended.

    Python's `tarfile` treats a stream that stops at or inside a header as the end of the archive, without any error.
    """

    def __init__(self) -> None:
        self.is_whole: bool | None = None  # None if there is no tar file, or if it was not read to its end.

    @contextmanager
    def looking(self) -> Iterator[None]:
        """Notice a tar file that this thread reads from inside the block."""
        _hear_tar_headers()
        _opening.end = self
        try:
            yield
        finally:
            _opening.end = None


@functools.cache
def _hear_tar_headers() -> None:
    """Wrap the function that reads a tar header, which does what it did. Nothing else shows why an archive ends."""
    read = vars(tarfile.TarInfo)["fromtarfile"].__func__

    @functools.wraps(read)
    def fromtarfile(kind: type, archive: tarfile.TarFile) -> tarfile.TarInfo:
        end = vars(archive).get("epochwise_end")
        try:
            member = read(kind, archive)
        except tarfile.HeaderError as error:
            if end is not None:  # With `ignore_zeros`, an archive reads on past the block of zeros that ends it.
                end.is_whole = end.is_whole or isinstance(error, vars(tarfile)["EOFHeaderError"])
            raise
        if end is not None:
            end.is_whole = None
        elif getattr(_opening, "end", None) is not None:
            vars(archive)["epochwise_end"], _opening.end = _opening.end, None
        return member

    tarfile.TarInfo.fromtarfile = classmethod(fromtarfile)  # type: ignore[assignment, method-assign]


class _Reordered(EpochwiseError):
    """The shard has changed its order, so another try cannot help."""


class _Given:
    """A fingerprint of each record that a shard has given, to notice that it comes in another order the next time."""

    def __init__(self, shard: object) -> None:
        self._shard = shard
        self._fingerprinter = Fingerprinter()
        self._prints = array("q")
        self._displaced = Counter[int]()  # records given before that this reading has not skipped yet
        self._has_warned = False

    def note(self, position: int, record: object) -> None:
        """Call it for each record of each reading, before the record is handed on."""
        found = self._print_of(record)
        if position == 0:
            self._displaced.clear()
        if position == len(self._prints):
            if self._displaced[found] > 0:
                raise _Reordered(
                    f"A shard must give its records in the same order each time, but {brief(self._shard)} was opened "
                    f"again, and its record {position} is one that it has given before. Sort what the reader lists, "
                    "and shuffle with shuffle= and not in the reader."
                )
            self._prints.append(found)
        elif found != self._prints[position]:
            self._displaced[self._prints[position]] += 1
            self._displaced[found] -= 1
            self._warn()

    def _print_of(self, record: object) -> int:
        try:
            return hash(self._fingerprinter.text(record))
        except Exception:  # A record that cannot be described is no reason to fail.
            return 0

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"Shard {brief(self._shard)} was opened again, and gave other records than before. If its order has "
                "changed, records are lost or repeated. A reader must give the same records in the same order."
            )


def records_of(
    read: Callable[[object], Iterable[object]], shard: object, retries: int, expected: Expected
) -> Iterator[object]:
    """Yield a shard's records. After a failure, it reopens the shard and skips the records that it has yielded."""
    given = failures = 0
    doubted_at = None
    earlier = _Given(shard) if retries else None
    while True:
        try:
            end = TarEnd()
            with end.looking():
                records = iter(read(shard))
                first = list(islice(records, 1))
            count = 0
            for count, record in enumerate(chain(first, records) if first else (), 1):
                first.clear()  # The record may be large, and must not be held to the end of the shard.
                if earlier is not None:
                    earlier.note(count - 1, record)
                if count > given:
                    yield record
                    given, failures = count, 0
            _require_all(count, given, expected, end)
        except _Reordered:
            raise
        except Exception as error:
            if failures == retries:
                tries = f" {failures + 1} times in a row" if failures else ""
                raise EpochwiseError(f"Reading shard {brief(shard)} failed{tries}. {summary(error)}") from error
            time.sleep(min(_FIRST_PAUSE * 2**failures, _LONGEST_PAUSE))
            failures += 1
            continue
        doubt = _doubt(count, expected, end)
        if doubt is None:
            return
        if not retries or doubted_at == count:
            warn(f"Shard {brief(shard)} {doubt}")
            return
        # Read it again to be sure, because a connection will hardly be cut at the same record twice.
        doubted_at = count


def _require_all(count: int, given: int, expected: Expected, end: TarEnd) -> None:
    if count < given:
        raise OSError(f"it had at least {given} records, and now has {count}")
    known = max(expected.counted, expected.stated, expected.saved)
    if end.is_whole is False and count < known:
        raise OSError(
            f"its tar stream is cut off after {count} of {known} records. Replace the file, or pass retries= if a "
            "connection was cut."
        )
    if end.is_whole is False and not expected.stated:
        raise OSError(
            f"its tar stream ends after {count} records without the mark of its end, so it may be cut off. Replace the "
            "file, or pass retries= if a connection was cut. If it is whole, give its number of records in sizes=."
        )
    if not end.is_whole and count < expected.counted:
        raise OSError(
            f"it ends after {count} records, but an earlier pass found {expected.counted}. A shard must give the same "
            "records each time. Replace the file, or pass retries= if a connection was cut. If it is meant to change, "
            "build a new Stream for each pass with restart=."
        )


def _doubt(count: int, expected: Expected, end: TarEnd) -> str | None:
    """The text of a warning, if something hints at lost records but nothing proves it."""
    if end.is_whole is None and count < expected.stated:
        return (
            f"ends after {count} records, but sizes= gives it {expected.stated}. If it is cut off, each epoch lacks "
            "the rest. If not, correct sizes=."
        )
    return None
