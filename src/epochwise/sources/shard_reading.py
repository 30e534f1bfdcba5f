"""Reads one shard to its real end. It reopens the shard after a failure, and notices if the shard ends early."""

import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.sources.tar_ends import TarEnd
from epochwise.utils.messages import EpochwiseError, brief, summary, warn

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
# Errors of exactly these classes are mistakes in the reader's code. Remote storage has classes of its own.
_MISTAKES = (
    AssertionError,
    AttributeError,
    ImportError,
    IndexError,
    KeyError,
    ModuleNotFoundError,
    NameError,
    NotImplementedError,
    TypeError,
    UnboundLocalError,
    ValueError,
    ZeroDivisionError,
)


@dataclass(frozen=True)
class Expected:
    """What is known of a shard's size. 0 means unknown."""

    counted: int = 0  # An earlier pass of this very stream has given that many records.
    stated: int = 0  # From `sizes=`, which may be a rough figure.
    saved: int = 0  # From the position, which may be that of other shards.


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
    read: Callable[[Any], Iterable[object]], shard: object, retries: int, expected: Expected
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
        except _Reordered as error:
            raise EpochwiseError(str(error)) from None
        except Exception as error:
            if failures == retries or all(type(each) in _MISTAKES for each in _origins(error)):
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
    if end.is_whole is False and not expected.stated:
        return (
            "is a tar stream that lacks the mark of its end. If it is cut off, each epoch lacks the rest. Pass sizes= "
            "to have that checked."
        )
    return None


def _origins(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it, because a reader may raise its own error while it handles a connection's."""
    for _ in range(20):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__
