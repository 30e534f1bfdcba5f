"""Errors and warnings, and the way that warnings travel from a worker to the training process."""

import errno
import numbers
import operator
import os
import re
import reprlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import SupportsIndex, TypeVar

import numpy as np
import torch
from monai.utils import optional_import

T = TypeVar("T")

_collecting = threading.local()


class EpochwiseError(RuntimeError):
    """The `RuntimeError` that is raised when an epoch cannot be made right. Its message names the cause and the remedy.

    Example:
        try:
            list(epochwise.prepare(DataLoader(Dataset(["missing.nii"], LoadImage()))))
        except epochwise.EpochwiseError as error:
            print(error)
    """


def warn(text: str) -> None:
    """Warn now, or, while a batch is being loaded, send the warning along with that batch."""
    if is_collecting():
        _collecting.notes.append(text)
    else:
        warnings.warn(f"epochwise: {text}", stacklevel=2)


def is_collecting() -> bool:
    return getattr(_collecting, "notes", None) is not None


@contextmanager
def collecting(notes: list[str]) -> Iterator[None]:
    """Append this thread's warnings to `notes`."""
    outer = getattr(_collecting, "notes", None)
    _collecting.notes = notes
    try:
        yield
    finally:
        _collecting.notes = outer


class Once:
    """Gives each warning a single time, whatever Python's warning filters say."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def first(self, text: str) -> bool:
        new = text not in self._said
        self._said.add(text)
        return new

    def has(self, text: str) -> bool:
        return text in self._said

    def warn(self, text: str) -> None:
        if self.first(text):
            warn(text)

    @contextmanager
    def filtering(self) -> Iterator[None]:
        """Give each warning from inside the block a single time."""
        notes: list[str] = []
        try:
            with collecting(notes):
                yield
        finally:
            for text in notes:
                self.warn(text)


def brief(value: object) -> str:
    """A repr in one line that is short enough for a message but keeps file names whole."""
    shortener = reprlib.Repr()
    shortener.maxstring = 300
    shortener.maxother = 160
    shortener.maxdict = 8
    return re.sub(r"\n\s*", " ", shortener.repr(value))  # That of an array has several lines.


def causes(error: BaseException) -> list[BaseException]:
    """The error, its cause, the cause of that, and so on."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def summary(error: BaseException) -> str:
    """One line for the innermost cause: MONAI wraps every error of a transform in another."""
    if isinstance(error, EpochwiseError):
        return f"{error}"
    root = causes(error)[-1]
    return f"{type(root).__name__}: {root}"


def is_skippable(error: BaseException) -> bool:
    """Whether the error may skip a record. Running out of memory may not, as it says nothing about the record."""
    return all(isinstance(each, Exception) and not _is_out_of_memory(each) for each in causes(error))


def _is_out_of_memory(error: BaseException) -> bool:
    is_of_its_class = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return is_of_its_class or getattr(error, "errno", None) == errno.ENOMEM


def with_progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Show a progress bar over the items, if tqdm is installed."""
    tqdm, has_tqdm = optional_import("tqdm", name="tqdm")
    return tqdm(items, desc=label, total=total) if has_tqdm else items


def name_ranks(ranks: Iterable[int]) -> str:
    listed = list(ranks)
    shown = ", ".join(f"rank {rank}" for rank in listed[:8])
    return shown if len(listed) <= 8 else f"{shown} and {len(listed) - 8} more"


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def require_switch(name: str, value: object) -> None:
    """Check an option that is on or off. It accepts None, 0 and 1, but no text, as "False" would count as on."""
    is_number = isinstance(value, numbers.Integral | np.bool_)
    if value is not None and not (is_number and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {brief(value)}.")


def require_count(name: str, value: object, least: int, *, optional: bool = False) -> None:
    """Check an option that must be a whole number."""
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be a whole number{' or None' if optional else ''}, got {value!r}.")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")
