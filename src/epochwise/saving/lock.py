"""Keeps a second job out of a checkpoint folder. The kernel frees the lock when its holder dies."""

import contextlib
import os
import socket
import threading
import weakref
from pathlib import Path

from epochwise.cache.store.locks import LockFile
from epochwise.ranks.control import wait_until
from epochwise.utils.messages import EpochwiseError, summary, warn

_PATIENCE = 2.0  # A job that has just been killed may take a moment to die.
# The offset of the locked byte. It lies past the file's text, because Windows lets nobody read a locked byte.
_PAST_THE_TEXT = 4096

# The locks that this process holds. The kernel's lock cannot tell two jobs in one process apart.
_held: "weakref.WeakValueDictionary[tuple[int, Path], FolderLock]" = weakref.WeakValueDictionary()
_changing = threading.RLock()


def probe(folder: Path, rank: int) -> None:
    """Raise now if a checkpoint could not be written later."""
    path = folder / f"probe-{rank}.part"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(b"probe")
        finally:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise EpochwiseError(
            f"Checkpoints need a folder that can be written, but {folder} cannot ({summary(error)}). Mend the folder, "
            "or give another directory."
        ) from error


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / "resume.lock"
        self._thread = threading.current_thread()
        with _changing:
            if (other := _held.get((os.getpid(), self._path))) is not None and other.is_held:
                if other._thread is not self._thread and other._thread.is_alive():
                    raise self._refusal(f"the thread {other._thread.name!r} of this process")
                other.release()  # This thread has left that job, as when a notebook's cell runs again.
            self._release = weakref.finalize(self, _unlock, self._lock(), os.getpid())
            _held[os.getpid(), self._path] = self

    @property
    def is_held(self) -> bool:
        return self._release.alive

    def release(self) -> None:
        self._release()

    def _lock(self) -> LockFile | None:
        try:
            while True:
                file = LockFile(str(self._path), 0o666)
                if self._acquire(file):
                    return file
        except OSError as error:
            warn(
                f"{self._path.parent} cannot be locked ({summary(error)}), so a second job that uses it at the same "
                "time would go unnoticed."
            )
            return None

    def _acquire(self, file: LockFile) -> bool:
        """Lock the file.

        Returns False if the previous job has removed it in the meantime, so that it must be reopened.
        """
        with contextlib.ExitStack() as closing:
            closing.callback(file.close)
            if not wait_until(lambda: file.acquire(_PAST_THE_TEXT, wait=False), _PATIENCE):
                raise self._refusal(file.text() or "another process")
            if not file.is_current():
                return False
            file.set_text(f"process {os.getpid()} on {socket.gethostname()}")
            closing.pop_all()
            return True

    def _refusal(self, holder: str) -> EpochwiseError:
        return EpochwiseError(
            f"A checkpoint folder serves one job at a time, but {self._path.parent} is in use by {holder}. Give each "
            "job a directory of its own, or wait until that job has ended."
        )


def _unlock(file: LockFile | None, pid: int) -> None:
    if file is not None and os.getpid() == pid:
        with contextlib.suppress(OSError):
            if file.is_current():
                os.unlink(file.path)
        file.close()
