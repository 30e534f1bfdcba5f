"""The files that a record names."""

import glob
import os
import stat
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType

import numpy as np
import torch

from epochwise.cache.keys.describe import Undescribable

_PAIRED_SUFFIXES = (".mhd", ".hdr", ".img", ".nhdr")
_MOST_FILES = 10_000  # Each read looks at all of a record's files, so more would take longer than most loading.
_too_large: set[str] = set()


def file_stamps(record: object, *, lasting: bool) -> list[tuple[object, ...]]:
    """The size and time of each file. Unless they are to be `lasting`, also what changes when a file is replaced.

    A cache on disk needs lasting ones, as it is to serve data that has been copied back to the same place.
    """
    found = [each for path in _paths(record, set()) for each in _statuses(os.path.expanduser(path))]
    if lasting:
        return [(os.path.abspath(path), status.st_size, status.st_mtime_ns) for path, status in found]
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for _, status in found]


def named_files(record: object) -> set[str]:
    return {os.path.abspath(file) for path in _paths(record, set()) for file, _ in _statuses(os.path.expanduser(path))}


def stamp(path: str) -> str:
    """A text that changes with the file. It is empty if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else "no plain file"


def _paths(value: object, seen: set[int]) -> Iterator[str | os.PathLike[str]]:
    if isinstance(value, str | os.PathLike):
        yield value
    elif (
        id(value) not in seen and not callable(value) and not isinstance(value, torch.Tensor | ModuleType | int | float)
    ):
        for part in _parts(value):
            yield from _paths(part, seen | {id(value)})


def _parts(value: object) -> list[object]:
    if isinstance(value, dict | Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
    if isinstance(value, np.ndarray) or hasattr(value, "iloc"):
        array = np.asarray(value)
        return array.ravel().tolist() if array.dtype.kind in "OU" else []
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def _statuses(path: str) -> list[tuple[str, os.stat_result]]:
    try:
        is_paired = path.lower().endswith(_PAIRED_SUFFIXES)
        status = None if is_paired and not os.path.isdir(path) else os.stat(path)
        if status is None:  # the voxels are in a second file
            paths = sorted(glob.glob(glob.escape(os.path.splitext(path)[0]) + ".*"))
        elif not stat.S_ISDIR(status.st_mode):
            return [(path, status)]
        else:  # a DICOM series, or a study with a folder for each
            paths = [] if path in _too_large else sorted(islice(_below(path), _MOST_FILES))
            if len(paths) == _MOST_FILES or path in _too_large:
                _too_large.add(path)
                raise Undescribable(f"the name of {path!r}, a folder of over {_MOST_FILES:,} files")
        return [(each, os.stat(each)) for each in paths]
    except (OSError, ValueError):  # most strings are not paths
        return []


def _below(folder: str) -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        if entry.is_dir() and not entry.name.startswith("epochwise-format-"):
            yield from _below(entry.path)
        elif entry.is_file():
            yield entry.path
