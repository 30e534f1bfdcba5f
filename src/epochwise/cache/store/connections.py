"""The stores that this process has open, and where stores in memory live."""

import contextlib
import functools
import glob
import multiprocessing.util
import os
import secrets
import tempfile
import threading
from collections.abc import Callable

from torch.utils.data import get_worker_info

from epochwise.cache.store.folder import Store, remove_if_abandoned
from epochwise.utils.distributed import has_group, job_store

MEMORY = "/dev/shm"


class _Process:
    """State that a forked child must not take over from its parent."""

    def __init__(self, *, inherited_group: bool = False) -> None:
        self.lock = threading.RLock()
        # whether the process group, and its connection to the store, is the parent's
        self.inherited_group = inherited_group
        self.stores: dict[str, Store] = {}
        self.users: dict[str, set[str]] = {}
        self.exit_hook: object = None

    @functools.cached_property
    def token(self) -> str:
        """A random name, drawn on first use, so that jobs forked from a process that only imported this do not share
        it.
        """
        return secrets.token_hex(8)


_process = _Process()


def has_memory() -> bool:
    return _is_folder(MEMORY)


_is_folder = functools.cache(os.path.isdir)  # Each read asks twice.


def _prefix() -> str:
    # Without shared memory, the job's store is on disk. It then holds only marks, and never data.
    return os.path.join(MEMORY if has_memory() else tempfile.gettempdir(), "epochwise-")


def job_folder(token: str, budget: int | None) -> str:
    # `GROUP_RANK` is in the name, because two torchrun agents on one host stand for two machines.
    return f"{_prefix()}{token}-{os.environ.get('GROUP_RANK', '0')}-{'auto' if budget is None else budget}"


def job_token() -> tuple[str, bool]:
    """The name of this job's store, and whether other ranks know it. The first rank to ask picks it."""
    if has_group() and not _process.inherited_group and get_worker_info() is None:
        with contextlib.suppress(RuntimeError):  # the rank that served the group's store has exited
            return job_store().compare_set("cache", "", _process.token).decode(), True
    return _process.token, False


def connect(folder: str, user: str, *, in_memory: bool) -> Store:
    store = _process.stores.get(folder)
    if store is not None and user in _process.users.get(folder, ()):
        return store
    with _process.lock:
        # Add the user first, because the garbage collector may disconnect the store's other users at any point.
        _process.users.setdefault(folder, set()).add(user)
        if folder not in _process.stores:
            _sweep(keep=folder)
            _process.stores[folder] = Store(folder, in_memory=in_memory)
        if _process.exit_hook is None:
            # Unlike `atexit`, this also runs in the children of multiprocessing, and after their own workers end.
            _process.exit_hook = multiprocessing.util.Finalize(None, close_all, exitpriority=-10)
        return _process.stores[folder]


def disconnect(user: str, only: str | None = None) -> None:
    with _process.lock:
        for folder, users in list(_process.users.items()):
            if user in users and only in (None, folder):
                users.remove(user)
                if not users:
                    _close(folder)


@functools.cache
def before_each_fork(prepare: Callable[[], None]) -> None:
    """Register the fork hooks, once, when the first cache is made."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=prepare, after_in_child=_start_afresh)


def _start_afresh() -> None:
    global _process
    for store in _process.stores.values():
        store.forget()
    _process = _Process(inherited_group=has_group())


def _close(folder: str) -> None:
    del _process.users[folder]
    if folder in _process.stores:
        _process.stores.pop(folder).close()


def close_all() -> None:
    with _process.lock:
        for folder in list(_process.stores):
            _close(folder)


def _sweep(keep: str) -> None:
    """Free the memory of jobs that were killed."""
    for folder in glob.glob(_prefix() + "[0-9a-f]" * 16 + "-*-*"):
        if folder != keep and folder not in _process.stores and _is_own_folder(folder):
            remove_if_abandoned(folder)


def _is_own_folder(path: str) -> bool:
    try:
        return not os.path.islink(path) and (not hasattr(os, "getuid") or os.stat(path).st_uid == os.getuid())
    except OSError:
        return False
