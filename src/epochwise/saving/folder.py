"""A checkpoint folder: its files, and the lock that keeps a second job out, which ends when its holder dies."""

import contextlib
import os
import socket
import threading
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch

from epochwise.cache.store.locks import LockFile
from epochwise.formats.plain import default_file_settings
from epochwise.formats.resume import Job, RankFile, ResumeFile
from epochwise.formats.upgrade import classes_to_allow, upgrade
from epochwise.ranks.control import wait_until
from epochwise.utils.messages import EpochwiseError, summary, warn
from epochwise.utils.walk import map_leaves

_PATIENCE = 2.0  # A job that has just been killed may take a moment to die.
# The offset of the locked byte. It lies past the file's text, because Windows lets nobody read a locked byte.
_PAST_THE_TEXT = 4096

# The locks that this process holds. The kernel's lock cannot tell two jobs in one process apart.
_held: "weakref.WeakValueDictionary[tuple[int, Path], _FolderLock]" = weakref.WeakValueDictionary()
_changing = threading.RLock()


class Folder:
    """Holds the last checkpoint, the one before it, and a file for each rank that saves its own progress."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last = path / "resume.pt"
        self._previous = path / "resume.previous.pt"
        self._damaged: dict[Path, str] = {}
        self._lock: _FolderLock | None = None

    def probe(self, rank: int) -> None:
        """Raise now if a checkpoint could not be written later."""
        path = self.path / f"probe-{rank}.part"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                path.write_bytes(b"probe")
            finally:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise EpochwiseError(
                f"Checkpoints need a folder that can be written, but {self.path} cannot ({summary(error)}). Mend the "
                "folder, or give another directory."
            ) from error

    def lock(self) -> None:
        self._lock = _FolderLock(self.path)

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def write(self, content: ResumeFile) -> None:
        """Replace the last checkpoint, in such a way that one of the two names holds a whole one at any moment."""
        if self._lock is None or not self._lock.is_held:
            raise EpochwiseError(
                f"A checkpoint folder serves one job at a time, but another job of this process has taken over "
                f"{self.path}. Give each job a directory of its own."
            )
        last, unfinished = self._last, _write_beside(self._last, content)
        if last.exists():
            os.replace(last, last.with_suffix(".damaged.pt") if last in self._damaged else self._previous)
        os.replace(unfinished, last)
        self._damaged.clear()

    def read(self, job: Job) -> Iterator[tuple[Path, ResumeFile]]:
        """Yield each undamaged checkpoint, the newest first."""
        for path in filter(Path.exists, (self._last, self._previous)):
            try:
                content = _read(path, job)
            except FileNotFoundError:  # A running job has just renamed it.
                continue
            except Exception as error:
                self.reject(path, error)
                continue
            if self._damaged:
                warn(f"{self._last} is damaged ({self._damaged[self._last]}), so the job goes on from {path}.")
            yield path, cast(ResumeFile, upgrade(content, job))
        if self._damaged:
            found = "; ".join(f"{path}: {reason}" for path, reason in self._damaged.items())
            raise EpochwiseError(
                f"No checkpoint in {self.path} can be read ({found}). Restore one from a backup, or give "
                "another directory to start afresh."
            )

    def reject(self, path: Path, error: BaseException) -> None:
        self._damaged[path] = summary(error).splitlines()[0][:120]

    def write_own(self, rank: int, content: RankFile) -> None:
        path = self.path / f"rank-{rank}.pt"
        os.replace(_write_beside(path, content), path)

    def ranks(self) -> list[int]:
        """The ranks that may have saved progress of their own."""
        numbers = (path.stem.removeprefix("rank-") for path in self.path.glob("rank-*.pt"))
        return sorted({0, *(int(each) for each in numbers if each.isdecimal())})

    def read_own(self, rank: int, job: Job, since: ResumeFile) -> RankFile | None:
        """What a rank has done since that checkpoint."""
        carried = since.get("carried") if rank == 0 else None
        path = self.path / f"rank-{rank}.pt"
        try:
            content = _read(path, job)
        except Exception as error:
            if path.exists():
                warn(f"{path} is damaged ({summary(error).splitlines()[0]}), so the work that it lists runs again.")
            return carried
        own = cast(RankFile, upgrade(content, job))
        return own if own["since"] == since["id"] else carried


def _write_beside(path: Path, content: Mapping[str, object]) -> Path:
    """Write a file for the caller to rename to `path`."""
    unfinished = path.with_suffix(".part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(unfinished, "wb") as file, default_file_settings():
            torch.save(_with_one_dtype_a_storage(content), file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        reason = error.__context__ if isinstance(error.__context__, OSError) else error
        raise EpochwiseError(
            f"The checkpoint could not be written to {path.parent} ({summary(reason)}). The earlier ones are "
            "intact. Make room or mend the folder, and start the job again."
        ) from error
    return unfinished


def _with_one_dtype_a_storage(content: Mapping[str, object]) -> object:
    """torch refuses to write two tensors that view the same memory as different types."""
    dtypes: dict[int, torch.dtype] = {}

    def apart(leaf: object) -> object:
        if type(leaf) is not torch.Tensor or leaf.layout != torch.strided:
            return leaf
        return leaf if dtypes.setdefault(leaf.untyped_storage().data_ptr(), leaf.dtype) == leaf.dtype else leaf.clone()

    return map_leaves(content, apart)


def _read(path: Path, job: Job) -> dict[str, Any]:
    # torch forgets the classes when the block ends, also those that the script had allowed before.
    allowed = torch.serialization.get_safe_globals()
    with (
        open(path, "rb") as file,  # It is opened once, because a running job may replace it.
        torch.serialization.safe_globals([each for each in classes_to_allow(job) if each not in allowed]),
        default_file_settings(),
    ):
        with zipfile.ZipFile(file) as archive:  # torch does not verify the checksums that it writes.
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
        file.seek(0)
        content = torch.load(file, map_location="cpu", weights_only=True)
    if "format" not in content:
        raise ValueError("it is not a checkpoint of epochwise")
    return content


class _FolderLock:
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
