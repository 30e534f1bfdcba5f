"""What epochwise needs to know of `torch.distributed`: its key-value store, and the state of its process groups."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")

_NO_SUCH_TAG = 2**30


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> "dist.Store":
    return dist.distributed_c10d._get_default_store()


def job_timeout() -> timedelta:
    return default_store().timeout  # type: ignore[attr-defined]


def job_store(*, own_connection: bool = False) -> "dist.Store":
    """The part of the default group's store that epochwise uses.

    A connection serves one call at a time, so a caller that may block for long should ask for its `own_connection`.
    """
    return dist.PrefixStore("epochwise", _connected_again(default_store()) if own_connection else default_store())


def _connected_again(store: "dist.Store") -> "dist.Store":
    """Open a second connection to the store.

    Connecting would keep retrying if the server has gone. So the old connection, which raises at once, is polled.
    """
    made = in_background(store.clone)  # type: ignore[attr-defined]
    while not wait([made], timeout=1.0).done:
        store.check(["epochwise"])
    return made.result()


def device_group(group: object) -> "dist.ProcessGroup | None":
    """The user's process group, if it runs over NCCL. `group` is as the handlers take it."""
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup):
        return None
    # `get_backend` would say "undefined" for a group that was started without naming one.
    return chosen if "nccl" in dist.get_backend_config(chosen) else None


def group_of(members: list[int]) -> "dist.ProcessGroup":
    """A torch process group of exactly these ranks. It is made if there is none, so all of them must call this."""
    for group in users_groups():
        if dist.get_process_group_ranks(group) == members:
            return group
    return cast(dist.ProcessGroup, dist.new_group(members, use_local_synchronization=True))


def users_groups() -> list[dist.ProcessGroup]:
    """All process groups that torch has made for this rank."""
    return list(dist.distributed_c10d._world.pg_names)


def gloo_groups(groups: Iterable[dist.ProcessGroup]) -> list[dist.ProcessGroup]:
    return [group for group in groups if "cpu:gloo" in dist.get_backend_config(group)]


def collectives_begun(groups: Iterable[dist.ProcessGroup]) -> int:
    """How many operations this rank has begun in these groups."""
    backends = {id(each): each for group in groups for each in map(group._get_backend, group._device_types)}
    counts = []
    for backend in backends.values():
        with contextlib.suppress(RuntimeError, AttributeError):  # Only gloo, NCCL and UCC count.
            counts.append(backend._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return sum(counts)


def has_exited(rank: int) -> bool:
    """Whether that rank's process has exited. Only gloo can tell, so with other backends this is always False."""
    world = dist.distributed_c10d._get_default_group()
    return rank != dist.get_rank() and bool(gloo_groups([world])) and _is_closed(world, rank)


def lost_peers(group: dist.ProcessGroup) -> list[int]:
    """The ranks to which a gloo group has lost its connection."""
    return [peer for peer in range(group.size()) if peer != group.rank() and _is_closed(group, peer)]


def _is_closed(group: dist.ProcessGroup, peer: int) -> bool:
    """Whether the connection to `peer` is closed, which gloo shows by refusing to post a receive on it."""
    try:
        group.recv([torch.zeros(1, device="cpu")], peer, _NO_SUCH_TAG - 1)
    except RuntimeError:
        return True
    return False


def disconnect(group: dist.ProcessGroup) -> None:
    """End all waits on a gloo group. It has no abort, but it closes all its connections when a receive times out."""
    with contextlib.suppress(RuntimeError, ValueError):
        peer = (group.rank() + 1) % group.size()
        group.recv([torch.zeros(1, device="cpu")], peer, _NO_SUCH_TAG).wait(timedelta(milliseconds=1))


def in_background(work: Callable[[], T]) -> "Future[T]":
    """Run `work` in a daemon thread, which, unlike an executor's thread, does not keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="epochwise-meeting", daemon=True).start()
    return future
