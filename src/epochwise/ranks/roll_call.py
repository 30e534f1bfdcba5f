"""How the ranks of an engine or a prepared loader first meet. `new_group` would hang on a rank that never calls it."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from epochwise.order.seeds import derive
from epochwise.ranks.control import ControlGroup, wait_until
from epochwise.utils.distributed import has_group, job_store
from epochwise.utils.messages import EpochwiseError, name_ranks

_roll_calls: Counter[tuple[int, ...]] = Counter()


def members_of(group: Any) -> list[int]:
    """The ranks of `group`, numbered as in the default group. Without a process group there is one."""
    if not has_group():
        return [0]
    if group is None:
        return list(range(dist.get_world_size()))
    members = list(group) if isinstance(group, list | tuple | range) else None
    if members is None and isinstance(group, dist.ProcessGroup):
        members = dist.get_process_group_ranks(group)
    if members is None or dist.get_rank() not in members:
        raise ValueError(f"group must be a process group that holds this rank ({dist.get_rank()}), got {group!r}.")
    return members


def roll_call(members: Sequence[int], seconds: float, meanwhile: Callable[[], None] | None) -> ControlGroup:
    """Meet the other ranks, or name those that do not come. Engines are matched by the order in which they first run.

    torchrun keeps its store when it restarts a job, so an entry may be a dead process's. Each rank therefore
    posts a random word, and has answered only once it has posted the checksum of all current words.
    """
    if len(members) == 1:
        return ControlGroup(members)
    try:
        return _meet(members, seconds, meanwhile)
    except dist.DistNetworkError as error:
        raise EpochwiseError(
            "The roll call needs the process group's store, but the process that served it, usually rank 0, has "
            "exited. If it failed, its log has the cause. Else keep it alive with a barrier at the end of the script."
        ) from error


def _meet(members: Sequence[int], seconds: float, meanwhile: Callable[[], None] | None) -> ControlGroup:
    group, rank = tuple(members), members.index(dist.get_rank())
    store = dist.PrefixStore(f"engine {_roll_calls[group]} of {derive(*group)}", job_store())
    words, checksums = ([f"{kind} {each}" for each in range(len(group))] for kind in ("word", "checksum"))
    store.set(checksums[rank], "")
    store.set(words[rank], secrets.token_hex(8))

    def all_answered() -> bool:
        if not store.check(words):
            return False
        own = str(derive(*(word.decode() for word in store.multi_get(words))))
        store.set(checksums[rank], own)
        return set(store.multi_get(checksums)) == {own.encode()}

    if not wait_until(all_answered, seconds, meanwhile):
        absent = [member for member, word in zip(group, words) if not store.check([word])]
        stale = (member for member, each in zip(group, checksums) if store.get(each) != store.get(checksums[rank]))
        raise EpochwiseError(
            f"Every rank must run this engine with the epochwise handler, but {name_ranks(absent or stale)} did not "
            f"answer the roll call within {seconds:g} s. Keep the handler on every rank (multi-GPU configs often "
            "cut the handler lists above rank 0). If only this rank runs the engine, pass "
            "PipelineHandler(local=True). If the others are just slow to start, raise roll_call_timeout=."
        )
    _roll_calls[group] += 1
    return ControlGroup(group, rank, dist.PrefixStore(store.get(checksums[rank]).decode(), store))
