"""What the command tells a trial's processes, and what they tell it. It all goes through the trial's folder."""

import contextlib
import functools
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from epochwise.watch.trial import VARIABLE

_SECONDS_UNTIL_ORPHANED = 3600


@dataclass(frozen=True)
class Trial:
    observer: str  # the module that each process imports
    orders: object  # what that module is to do
    target: tuple[str, ...]  # the arguments for Python
    folder: Path  # for the notes
    home: Path  # for checkpoints, caches and `{scratch}`. A restart has that of the run before it.
    ranks: int
    threads: int


@functools.cache
def this_trial() -> Trial:
    return pickle.loads(Path(os.environ[VARIABLE]).read_bytes())


def note(*entries: object) -> None:
    """Each thread appends to a file of its own at once, as any process may be killed at any moment."""
    with open(this_trial().folder / f"{os.getpid()}-{threading.get_native_id()}.notes", "ab") as file:
        file.write(b"".join(map(pickle.dumps, entries)))


def notes_in(folder: Path) -> Iterator[object]:
    for path in sorted(folder.glob("*.notes")):
        with open(path, "rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(file)


def halt(marker: str = "halted", text: str = "") -> NoReturn:
    """Wait to be killed. To exit would make the other ranks fail, and to raise would run the script's final saves."""
    path = this_trial().folder / f"{os.getpid()}.part"
    path.write_text(text)
    path.rename(path.with_suffix(f".{marker}"))
    # The command cannot reach a process that has left its group, and cannot act if it is killed itself.
    deadline = time.monotonic() + _SECONDS_UNTIL_ORPHANED
    while path.parent.exists() and time.monotonic() < deadline:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
    raise SystemExit


def give_up(reason: str) -> NoReturn:
    halt("refused", reason)


@contextlib.contextmanager
def surely() -> Iterator[None]:
    """An observer's error is only logged, but a trial with a gap in its notes must not count."""
    try:
        yield
    except Exception:
        give_up(f"epochwise could not observe this script:\n{traceback.format_exc(limit=-3)}")
