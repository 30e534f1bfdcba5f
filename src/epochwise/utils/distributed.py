"""The key-value store behind the job's process group: a way for ranks to meet that is no collective."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch
import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def job_store(*, own_connection: bool = False) -> Any:
    """Epochwise's corner of the default group's store. A connection serves one call at a time, even a long one."""
    return dist.PrefixStore("epochwise", _connected_again(default_store()) if own_connection else default_store())


def _connected_again(store: Any) -> Any:
    """A new connection would keep trying a server that has gone, while the old one raises at once."""
    made = in_background(store.clone)
    while not wait([made], timeout=1.0).done:
        store.check(["epochwise"])
    return made.result()


def device_group(group: Any) -> Any:
    """The user's process group, if it runs over NCCL. `group` is as the handlers take it."""
    chosen = dist.group.WORLD if group is None else group
    return chosen if isinstance(chosen, dist.ProcessGroup) and "nccl" in dist.get_backend(chosen) else None


def has_exited(rank: int) -> bool:
    """Only gloo can tell: it refuses to listen on a connection that the other side has closed."""
    if rank == dist.get_rank() or dist.get_backend() != "gloo":
        return False
    try:
        dist.distributed_c10d._get_default_group().recv([torch.zeros(1, device="cpu")], rank, 2**30 - 1)
    except RuntimeError:
        return True
    return False


def in_background(work: Callable[[], Any]) -> "Future[Any]":
    """Unlike an executor's thread, this one does not keep the process alive."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="epochwise-meeting", daemon=True).start()
    return future
