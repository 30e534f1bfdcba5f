"""A group of epochwise's own, on which the ranks of one job agree without touching the GPU."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from epochwise.ranks.rounds import Round, start_round
from epochwise.ranks.sockets import LARGEST_ROW, Mesh, SocketRound, connect_locally
from epochwise.ranks.wire import pack, unpack
from epochwise.utils.distributed import disconnect, lost_peers
from epochwise.utils.events import during, emit
from epochwise.utils.messages import EpochwiseError, name_ranks

T = TypeVar("T")

_SLICE = timedelta(seconds=0.5)  # waits are cut into slices, so that Ctrl-C and failures get through
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.005
_AT_A_STEP = "to agree on what comes next"

# The process groups, by the id of their `ControlGroup`. They are held here so that a forked worker never frees one:
# that would wait for gloo's threads, which do not exist in the worker.
_groups: dict[int, dist.ProcessGroup] = {}
_in_use: "weakref.WeakSet[ControlGroup]" = weakref.WeakSet()


@dataclass(frozen=True)
class GroupConnected:
    group: "ControlGroup"


@dataclass(frozen=True)
class WaitingForRanks:
    """The calling thread cannot go on before all members of a group have begun its round of this number."""

    purpose: str
    group: str
    members: tuple[int, ...]
    number: int
    interrupt: Callable[[EpochwiseError], None]


class ControlGroup:
    """The collectives by which a job's ranks agree. With one rank there is no group, and each call returns at once."""

    def __init__(
        self,
        members: Sequence[int] = (0,),
        rank: int = 0,
        store: dist.Store | None = None,
        group: dist.ProcessGroup | None = None,
        label: str = "",
    ) -> None:
        self.label = label  # the same on all ranks
        self.members = list(members)  # ranks in the default group
        self.rank = rank
        self.ranks = len(members)
        self._store = store
        self.users_groups: list[dist.ProcessGroup] = []  # the groups in which DDP may be waiting for this rank
        self.devices: dict[str, torch.device] = {}  # this rank's devices, by type
        # A second group, for the sums inside a step. A rank that fails in a step sends a status next, and in one group
        # that status would be matched with the sums of the other ranks.
        self.in_step: ControlGroup | None = None
        self.rounds = 0
        self.waiting_since: float | None = None
        self.interruption: EpochwiseError | None = None  # Another thread sets it to end a wait.
        self._next_look = 0.0
        self._latest: list[Round] = []
        self._mesh: Mesh | None = None
        self._world = weakref.ref(dist.group.WORLD) if self.ranks > 1 else None
        if group is not None:
            _in_use.add(self)
            _groups[id(self)] = group
            weakref.finalize(self, _release, id(self), os.getpid(), self._latest)
            emit(GroupConnected(self))

    @property
    def store(self) -> dist.Store:
        """This group's part of the job's store. A single rank has none."""
        assert self._store is not None
        return self._store

    def serves(self, members: Sequence[int]) -> bool:
        """Whether this group can be reused: it has these members, and the default process group is still the same."""
        return self.members == list(members) and (self._world is None or self._world() is dist.group.WORLD)

    def take_local_sockets(self) -> None:
        """Send small rows over Unix sockets from now on, if the ranks share a machine. It waits for all ranks."""
        self._mesh = connect_locally(self.rank, self.ranks, self.exchange)

    def post(self, row: Sequence[int] | np.ndarray) -> Round:
        """Send this rank's row without waiting for the others. The rows of all ranks must have the same size."""
        own = row if isinstance(row, np.ndarray) else np.array(row, np.int64)
        if self.ranks == 1:
            return Round(None, own[None])
        if self._mesh is not None and 0 < own.nbytes <= LARGEST_ROW:
            self._latest[:] = [Round(*self._mesh.start_round(own), self._count_round())]
        else:
            self._latest[:] = [start_round(_groups[id(self)], own, self._count_round())]
        return self._latest[0]

    def collect(self, sent: Round, purpose: str = _AT_A_STEP) -> np.ndarray:
        if sent.work is not None:
            self._wait(sent.work, sent.number, purpose)
            if not sent.is_whole:
                raise self.failure() or self._lost_contact()
            sent.work = None
        return sent.rows

    def settle(self) -> None:
        """Wait until the latest rounds have completed, so that the process may exit."""
        for sent in self._latest:
            self.collect(sent)
        if self.in_step is not None:
            self.in_step.settle()

    def numbers(self, own: int, purpose: str = _AT_A_STEP) -> list[int]:
        """Every rank's number. It waits for all ranks."""
        return self.collect(self.post([own]), purpose)[:, 0].tolist()

    def exchange(self, value: T, purpose: str = _AT_A_STEP, *, any_class: bool = False) -> list[T]:
        """Every rank's value. It waits for all ranks. Tensors arrive as they do in `broadcast`."""
        if self.ranks == 1:
            return [value]
        data = pack(value, self.devices, any_class=any_class)
        sizes = self.numbers(len(data), purpose)
        rows = self.collect(self.post(np.pad(data, (0, max(sizes) - len(data)))))
        return [cast(T, unpack(row[:size], self.devices, any_class=any_class)) for row, size in zip(rows, sizes)]

    def broadcast(self, value: T, source: int) -> T:
        """Tensors arrive on this rank's device of the type that they were on."""
        if self.ranks == 1:
            return value
        data = pack(value if self.rank == source else None, self.devices)
        size = self.numbers(len(data))[source]
        data = data if self.rank == source else np.empty(size, np.uint8)
        number = self._count_round()
        self._wait(_groups[id(self)].broadcast(torch.from_numpy(data), source), number, _AT_A_STEP)
        return cast(T, unpack(data, self.devices))

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace a CPU tensor's values by their sums over all ranks. It waits for all ranks."""
        if self.ranks > 1:
            number = self._count_round()
            self._wait(_groups[id(self)].allreduce([tensor]), number, _AT_A_STEP)

    def interrupt(self, error: EpochwiseError) -> None:
        """From any thread: make this group's waits raise `error`."""
        self.interruption = error

    def name(self, ranks: Sequence[int]) -> str:
        return name_ranks(self.members[rank] for rank in ranks)

    def failure(self) -> EpochwiseError | None:
        """Why this rank must stop waiting: it was interrupted, or another rank has failed."""
        if self.interruption is not None:
            return self.interruption
        with contextlib.suppress(RuntimeError):  # The store is gone if the rank that served it has exited.
            if self._store is not None and self.store.check(["failure"]):
                rank, _, text = self.store.get("failure").decode().partition(" ")
                return EpochwiseError(f"Stopped because {self.name([int(rank)])} failed. {text}")
        return None

    def blame(self, rank: int, reason: str) -> None:
        """Record in the store that `rank` has failed. Only the first failure is kept."""
        with contextlib.suppress(RuntimeError):
            self.store.compare_set("failure", "", f"{rank} {reason}")

    def look_for_failure(self) -> None:
        """Raise if another rank has failed, for ranks that do not talk at each step.

        It checks once a second at most.
        """
        if self.ranks > 1 and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + 1.0
            if (error := self.failure()) is not None:
                raise error

    def leave(self, reason: str, *, patient: bool) -> None:
        """Tell the other ranks why this one stops, and make sure that they stop too.

        A rank that does not answer is taken to be inside DDP's all-reduce. Closing this rank's connections
        in `users_groups` ends that call, as this process's exit would.
        """
        if self.ranks == 1:
            return
        with contextlib.suppress(RuntimeError):
            self.blame(self.rank, reason)
            self.store.add("left", 1)
            grace = _GRACE_SECONDS if patient else _GRACE_SECONDS / 6
            if not wait_until(lambda: self._count("left") >= self.ranks, grace) and self.users_groups:
                for group in self.users_groups:
                    disconnect(group)
                wait_until(lambda: self._count("left") >= self.ranks, grace)
            self.store.add("gone", 1)
            # Rank 0 may serve the store, so it stays until the others have read the reason.
            if self.members[self.rank] == 0:
                wait_until(lambda: self._count("gone") >= self._count("left"), grace)
        for each in filter(None, (self, self.in_step)):
            each._disconnect()

    def withdraw(self) -> None:
        """Leave this group, and end the waits of all ranks in it, without reporting a failure."""
        if self.ranks > 1:
            with contextlib.suppress(RuntimeError):
                self.store.set(f"withdrawn from {self.label}", "")
            self._disconnect()

    def has_lost_a_member(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return self.ranks > 1 and self.store.check([f"withdrawn from {self.label}"])
        return False

    def _disconnect(self) -> None:
        if self._mesh is not None:
            self._mesh.disconnect()
        disconnect(_groups[id(self)])

    def _lost_contact(self) -> EpochwiseError:
        group = _groups[id(self)]
        wait_until(lambda: bool(lost_peers(group)), _SLICE.total_seconds())
        lost = lost_peers(group)
        # Gloo may close all its connections once one has failed, and then they do not show which it was.
        who = self.name(lost) if len(lost) == 1 or 0 < len(lost) < self.ranks - 1 else "another rank"
        return EpochwiseError(
            f"Lost contact with {who}: it was killed, or it left the run early. Its log has the cause."
        )

    def _count(self, name: str) -> int:
        return self.store.add(name, 0)

    def _count_round(self) -> int:
        self.rounds += 1
        return self.rounds

    def _wait(self, work: dist.Work | SocketRound, number: int, purpose: str) -> None:
        if not work.is_completed():
            self._wait_in_slices(work, number, purpose)
        try:
            work.wait()
        except RuntimeError as error:
            raise self.failure() or self._lost_contact() from error

    def _wait_in_slices(self, work: dist.Work | SocketRound, number: int, purpose: str) -> None:
        self.waiting_since = time.monotonic()
        try:
            with during(WaitingForRanks(purpose, self.label, tuple(self.members), number, self.interrupt)):
                while not work.is_completed():
                    # This raises when the slice is over. A real error is raised again by `_wait`.
                    with contextlib.suppress(RuntimeError):
                        work.wait(_SLICE)
                    if not work.is_completed() and (error := self.failure()) is not None:
                        raise error
        finally:
            self.waiting_since = None


def blame_everywhere(reason: str, but_for: ControlGroup) -> None:
    """Report this rank's failure in all its other groups, because the other ranks may be waiting in any of them."""
    for control in list(_in_use):
        if control.store is not but_for.store and control.serves(control.members):
            control.blame(control.rank, reason)


def wait_until(
    condition: Callable[[], bool], seconds: float, each_second: Callable[[float], None] | None = None
) -> bool:
    # This polls, because `Store.wait` ignores Ctrl-C and fills the log when it times out.
    began, whole_seconds = time.monotonic(), 0
    while not condition():
        waited = time.monotonic() - began
        if waited > seconds:
            return False
        if each_second is not None and int(waited) > whole_seconds:
            whole_seconds = int(waited)
            each_second(waited)
        time.sleep(min(_POLL_SECONDS + waited / 20, 0.5))
    return True


def _release(key: int, pid: int, latest: list[Round]) -> None:
    if os.getpid() == pid:
        # Freeing a group waits for its rounds, and a rank that is inside DDP would never answer them.
        if not wait_until(lambda: all(each.arrived() for each in latest), _GRACE_SECONDS):
            disconnect(_groups[key])
        del _groups[key]
