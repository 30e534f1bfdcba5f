"""How the ranks of an engine or a prepared loader first meet. `new_group` would hang on a rank that never calls it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import cast

import torch.distributed as dist

from epochwise.order.seeds import derive
from epochwise.ranks.control import ControlGroup, WaitingForRanks, wait_until
from epochwise.ranks.rendezvous import Handshake
from epochwise.ranks.rounds import connect
from epochwise.utils.distributed import has_exited, has_group, in_background, job_store, job_timeout
from epochwise.utils.events import during
from epochwise.utils.messages import EpochwiseError, name_ranks, warn

_PATIENCE = 45.0
_SECONDS_TO_JOIN_IN = 3.0
_roll_calls: Counter[tuple[int, ...]] = Counter()


def members_of(group: object) -> list[int]:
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


def roll_call(members: Sequence[int], seconds: float | None, meanwhile: Callable[[float], None] | None) -> ControlGroup:
    """Meet the other ranks, or name those that do not come. Loops are matched by the order in which they first run."""
    if len(members) == 1:
        return ControlGroup(members)
    key = tuple(members)
    with _store_required():
        call = _RollCall(key, f"engine {_roll_calls[key]} of {derive(*members)}", seconds, meanwhile)
        prefix = call.hold()
        _roll_calls[key] += 1
        store = dist.PrefixStore(prefix, job_store(own_connection=True))
        control = call.group(store, f"{prefix}a")
        control.in_step = call.group(store, f"{prefix}b")
        return control


def side_group(control: ControlGroup, name: str, seconds: float | None, meanwhile: Callable[[], None]) -> ControlGroup:
    """Another group of the same ranks, for another thread. It shares the store, and so hears of the same failures."""
    if control.ranks == 1:
        return ControlGroup(control.members)

    def require_no_failure(_: float) -> None:
        meanwhile()
        if (failure := control.failure()) is not None:
            raise failure

    with _store_required():
        call = _RollCall(tuple(control.members), f"{control.label} {name}", seconds, require_no_failure)
        group = call.group(control.store, call.hold())
        group.devices = control.devices
        return group


@contextlib.contextmanager
def _store_required() -> Iterator[None]:
    try:
        yield
    except dist.DistNetworkError as error:
        raise EpochwiseError(
            "The roll call needs the process group's store, but the process that served it, usually rank 0, has "
            "exited. If it failed, its log has the cause. Else keep it alive with a barrier at the end of the script."
        ) from error


class _RollCall:
    def __init__(
        self, members: tuple[int, ...], name: str, seconds: float | None, meanwhile: Callable[[float], None] | None
    ) -> None:
        self._members = members
        self._rank = members.index(dist.get_rank())
        self._meanwhile = meanwhile
        self._prefix = name
        store = dist.PrefixStore(self._prefix, job_store(own_connection=True))
        self._handshake = Handshake(store, members, dist.get_rank())
        self._seconds = seconds or job_timeout().total_seconds()
        self._warned = self._is_announced = False
        self._waiting = contextlib.ExitStack()
        self._interruptions: list[EpochwiseError] = []

    def hold(self) -> str:
        """Wait for all ranks, and return a prefix that nobody has used in the store."""
        with self._waiting:
            complete = wait_until(self._handshake.is_complete, self._seconds, self._while_waiting)
        if not complete:
            raise EpochwiseError(
                f"{self._absence(self._seconds)} If it is just slow to start, raise roll_call_timeout=."
            )
        return f"{self._prefix}/{self._handshake.checksum}"

    def group(self, store: dist.Store, label: str) -> ControlGroup:
        control = ControlGroup(self._members, self._rank, store, self._connect(label), label)
        control.take_local_sockets()
        return control

    def _connect(self, prefix: str) -> dist.ProcessGroup:
        """Connect from a thread, because gloo ignores Ctrl-C while it waits for a rank that may have died meanwhile."""
        store = dist.PrefixStore(f"{prefix}/gloo", job_store(own_connection=True))
        timeout = max(job_timeout(), timedelta(minutes=30))  # no shorter than the user's own collectives
        made = in_background(lambda: connect(store, self._rank, len(self._members), timeout))
        if (
            wait_until(made.done, min(self._seconds, _PATIENCE), lambda _: self._require_alive())
            and not made.exception()
        ):
            return cast(dist.ProcessGroup, made.result())
        raise EpochwiseError(
            "All ranks answered the roll call, but could not connect over gloo, which epochwise needs also beside "
            "NCCL. Either a rank has died, or gloo has picked a network interface that the other machines cannot "
            "reach: name the right one in GLOO_SOCKET_IFNAME."
        ) from (made.exception() if made.done() else None)

    def _while_waiting(self, waited: float) -> None:
        if self._interruptions:
            raise self._interruptions[0]
        self._require_alive()
        if self._meanwhile is not None:
            self._meanwhile(waited)
        # Until then, `meanwhile` may still join a collective that another rank is in, so this is no wait for certain.
        if waited >= _SECONDS_TO_JOIN_IN and not self._is_announced:
            self._is_announced = True
            purpose = "to answer the roll call of a loop that it begins"
            wait = WaitingForRanks(purpose, self._prefix, self._members, 1, self._interruptions.append)
            self._waiting.enter_context(during(wait))
        if waited >= _PATIENCE and not self._warned:
            self._warned = True
            warn(f"{self._absence(_PATIENCE)} This rank waits for up to {self._seconds:g} s.")

    def _require_alive(self) -> None:
        if gone := [member for member in self._members if has_exited(member)]:
            raise EpochwiseError(f"The roll call has failed, as {name_ranks(gone)} has exited. Its log has the cause.")

    def _absence(self, seconds: float) -> str:
        return (
            f"Every rank must run this loop with epochwise, but {self._handshake.absent()} did not answer the roll "
            f"call within {seconds:g} s. Keep the handler on every rank (multi-GPU configs often cut the handler "
            "lists above rank 0). If only this rank runs the loop, pass local=True."
        )
