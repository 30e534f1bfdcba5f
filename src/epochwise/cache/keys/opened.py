"""The files that a transform opens by itself. Python's audit hook shows them, unless compiled code opens them."""

import functools
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import all_suffixes
from typing import Any

from epochwise.cache.keys.files import stamp
from epochwise.utils.code import is_library_file

_CODE = tuple(all_suffixes())  # A key covers code in its own way.
_SYSTEM = ("/proc/", "/sys/", "/etc/", "/usr/lib/", "/usr/share/", "/dev/urandom", "/dev/null", "/dev/shm/epochwise-")
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL

_listening = threading.local()


@contextmanager
def noting_reads(stamps: dict[str, str]) -> Iterator[None]:
    """Add each file that this thread reads inside the block to `stamps`, as it was when it was opened."""
    _add_hook()
    outer = getattr(_listening, "opened", None)
    opened: dict[str, str | None] = {}  # None for a file that the block has written, which is no input
    _listening.opened = opened
    try:
        yield
    finally:
        _listening.opened = outer
    pass_on(opened)
    for path, before in opened.items():
        is_scratch = before and not os.path.exists(path)
        if before is not None and not is_scratch and _is_data(path):
            stamps.setdefault(path, before)


def pass_on(stamps: Mapping[str, str | None]) -> None:
    """Count these files as read in the `noting_reads` block around this call, if there is one."""
    if stamps and (outer := getattr(_listening, "opened", None)) is not None:
        outer.update({**stamps, **outer})


def _is_data(path: str) -> bool:
    is_code = path.endswith(_CODE) or is_library_file(path) or path in sys.path
    return not (is_code or path.startswith(_SYSTEM) or "epochwise-format-" in path)


@functools.cache
def _add_hook() -> None:
    """A hook cannot be removed, so only a process that computes entries with code of the user's gets one."""
    sys.addaudithook(_hear)


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and (opened := getattr(_listening, "opened", None)) is not None:
        name, _, flags = args
        if isinstance(name, str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(name))
            if flags & _WRITES:
                opened[path] = None
            elif path not in opened:
                opened[path] = stamp(path)
