"""Ends a job whose ranks wait for each other in a circle, and says where.

Every process group numbers its collectives. Suppose that rank A waits in collective n of one group, which rank B has
not begun, and B waits in collective m of another, which A has not begun. Then neither can ever go on. The same holds if
they wait in different calls that have the same number. This is a proof and not a timeout: a rank that is only slow
waits for nothing, so it is in no circle.

A thread in each process looks at the training thread twice a second. It uses the job's store only during a wait.
"""

import atexit
import contextlib
import logging
import os
import pickle
import secrets
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from epochwise.ranks.waits import Kind, Wait, place_of, users_counts, users_line, wait_of
from epochwise.utils.distributed import (
    Progress,
    Sum,
    disconnect,
    gloo_groups,
    has_group,
    job_store,
    latest_sums,
    users_groups,
)
from epochwise.utils.messages import EpochwiseError, name_ranks

_TICK_SECONDS = 0.5
_STALE_TICKS = 3  # A rank that has not renewed its entry for this long no longer waits.
_CONFIRMING_TICKS = _STALE_TICKS + 2  # A circle that lasts this long cannot be based on a stale entry.
_READING_TICKS = 2  # the time for all ranks to read a verdict
_RAISING_TICKS = 5  # the time for the ranks that wait inside epochwise to raise it, even in a roll call
_GRACE_TICKS = 8

_RULE = "Every rank must reach the same collectives in the same order."
_REMEDY = (
    "Do not skip a step, a backward pass or a layer on some ranks only: to skip a bad loss, let all ranks agree on it "
    "first with an all_reduce. In evaluation ranks have different numbers of steps, so call aggregate() and other "
    "collectives after the loop. If only one rank runs a loop, pass local=True."
)
_LEFT_EARLY = (
    "It left the loop before its forward pass and its backward pass were both done, while other ranks ran theirs. "
    "Break on all ranks, or after the optimizer's step."
)

Waits = list[tuple[int, Wait]]  # each with its rank


def deadlocked(waits: Waits) -> Waits:
    """The waits that can never end.

    The counts of epochwise's own groups are exact, so a circle that includes a wait in one of them is proof enough.
    Gloo's counts can be off, so any other circle counts only if all members of its groups are stuck.
    """
    circle = _circle(waits, whole_groups=False)
    if any(wait.kind in (Kind.EXCHANGE, Kind.LEFT) for _, wait in circle):
        return circle
    return _circle(circle, whole_groups=True)


def _circle(waits: Waits, *, whole_groups: bool) -> Waits:
    # Drop the waits that nothing blocks, until each of those that are left is blocked by another of them.
    while True:
        blocked = [(rank, wait) for rank, wait in waits if _is_blocked(rank, wait, waits, whole_groups)]
        if len(blocked) == len(waits):
            return waits
        waits = blocked


def _is_blocked(rank: int, wait: Wait, waits: Waits, whole_groups: bool) -> bool:
    # A rank that has left a loop may yet join a collective after it, but never the DDP pass of the step that it left.
    counts_left = wait.kind in (Kind.DDP, Kind.DDP_FORWARD)
    others = [(other, each) for other, each in waits if other != rank and (counts_left or each.kind != Kind.LEFT)]
    needs_all_stuck = whole_groups or wait.kind in (Kind.SOME_RANKS, Kind.DDP_FORWARD)
    for group, (members, number) in wait.awaited.items():
        peers = [each for other, each in others if other in members]
        all_stuck = set(members) <= {rank, *(other for other, _ in others)}
        if (all_stuck or not needs_all_stuck) and any(each.begun.get(group, 0) < number for each in peers):
            return True
        if all_stuck and any(group in each.awaited and _calls_differ(wait, each) for each in peers):
            return True
        if all_stuck and any(_sizes_differ(wait, each, group) for each in peers):
            return True
    return False


def _sizes_differ(wait: Wait, other: Wait, group: str) -> bool:
    """Whether two ranks gave one all-reduce different sizes. Gloo may end it on the smaller, while the other hangs."""
    unfinished = {each.number: each.elements for each in wait.sums if each.group == group and not each.is_done}
    theirs = {each.number: each.elements for each in other.sums if each.group == group}
    return any(theirs.get(number, elements) != elements for number, elements in unfinished.items())


def _calls_differ(wait: Wait, other: Wait) -> bool:
    """Whether the other rank has begun another kind of collective in place of the one that this rank waits for."""
    if not (wait.is_own_call and other.is_own_call) or wait.what == other.what:
        return False
    leads = [other.awaited[group].begun - own.begun for group, own in wait.awaited.items() if group in other.awaited]
    # DDP begins several collectives at once, so it may be ahead. A backward pass that is behind may just be slow.
    return all(lead == 0 or (lead > 0 and wait.kind == Kind.COLLECTIVE) for lead in leads)


def _report(waits: Waits) -> str:
    gone = [rank for rank, wait in waits if wait.kind == Kind.LEFT]
    places: dict[tuple[str, str], list[int]] = {}
    for rank, wait in waits:
        if wait.kind == Kind.LEFT or rank not in gone:
            places.setdefault((wait.what, wait.line), []).append(rank)
    lines = "".join(f"\n  {name_ranks(ranks)}: {what}, at {line}" for (what, line), ranks in places.items())
    if gone:
        return f"Deadlock: stopped because {name_ranks(gone)} failed. {_LEFT_EARLY}{lines}"
    return f"Deadlock: these ranks wait for each other, so none can go on. {_RULE}{lines}\n{_REMEDY}"


@dataclass(frozen=True)
class _Entry:
    """What a waiting rank tells the others."""

    name: str  # a random id, which is new for each wait
    tick: int
    waits: list[Wait]
    sums: tuple[Sum, ...] | None = None


def _waits_of(entries: dict[int, _Entry]) -> Waits:
    return [(rank, replace(wait, sums=entry.sums or ())) for rank, entry in entries.items() for wait in entry.waits]


class Detector:
    """The thread that watches for deadlocks. Each process has one, for as long as its default process group lasts."""

    def __init__(self) -> None:
        self.begun: dict[str, int] = {}  # for each of epochwise's groups, the collectives that this rank has begun
        self.thread = threading.get_ident()
        self.device: int | None = None
        self._pid = os.getpid()
        self._world = weakref.ref(dist.group.WORLD)
        self._rank = dist.get_rank()
        self._ranks = dist.get_world_size()
        self._store: dist.Store | None = None
        self._left: list[tuple[Wait, Callable[[], bool]]] = []
        self._verdict: str | None = None
        # For each rank, the latest tick in its entry, and this rank's tick when it first read that.
        self._renewals: dict[int, tuple[int, int]] = {}
        self._place: object = None
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="epochwise-deadlocks", daemon=True)
        self._watcher.start()
        atexit.register(self._stop)  # A thread that is inside torch when Python ends would abort the process.

    @property
    def is_current(self) -> bool:
        return self._pid == os.getpid() and has_group() and self._world() is dist.group.WORLD

    def take_verdict(self) -> EpochwiseError | None:
        """The error for a deadlock that this rank is in, if one was found. Only the first call returns it."""
        verdict, self._verdict = self._verdict, None
        return None if verdict is None else EpochwiseError(verdict)

    def note_left(self, group: str, progress: Progress, is_answered: Callable[[], bool]) -> None:
        """Note that this rank has left a loop in mid-step, without waiting for the other ranks to answer."""
        wait = Wait(Kind.LEFT, "gone from the loop", users_line(sys._getframe()), {group: progress}, self._counts())
        self._left = [*(each for each in self._left if not each[1]()), (wait, is_answered)]

    def note_failed(self) -> None:
        """Forget that this rank has left a loop, because its error tells the other ranks more than a deadlock would."""
        self._left = []

    def _counts(self) -> dict[str, int]:
        return self.begun | users_counts()

    def _own_waits(self) -> list[Wait]:
        waits = [each for each, is_answered in self._left if not is_answered()]
        counts = self._counts()
        before = self._place
        self._place = (place_of(self.thread), counts)
        # `wait_of` is costly, so it is called only if the thread has not moved since the last tick.
        wait = wait_of(self.thread, self.device) if self._place == before else None
        if wait is not None and self._counts() == counts:
            waits.append(replace(wait, begun=counts))
        return waits

    def _watch(self) -> None:
        entry = _Entry("", 0, [])
        circle: Waits = []
        confirmed = 0
        while not self._stopping.wait(_TICK_SECONDS) and self.is_current:
            # The process group may be destroyed at any moment, and the store is gone once the rank that serves it
            # exits.
            with contextlib.suppress(RuntimeError, ValueError, LookupError):
                waits = self._own_waits()
                if not waits or waits != entry.waits:
                    entry = _Entry(secrets.token_hex(8), entry.tick, waits)
                    circle = []
                    continue
                entry = replace(entry, tick=entry.tick + 1)
                everyone = self._exchange(entry)
                before = circle
                circle = deadlocked(_waits_of(everyone))
                if not circle and entry.sums is None and len(everyone) == self._ranks:
                    entry = replace(entry, sums=latest_sums())
                confirmed = confirmed + 1 if circle and circle == before else 0
                if confirmed >= _CONFIRMING_TICKS:
                    for rank, _ in circle:
                        self._connected().set(f"verdict {everyone[rank].name}", _report(circle))
                if self._connected().check([key := f"verdict {entry.name}"]):
                    self._break_out(self._connected().get(key).decode())
                    entry = replace(entry, waits=[])

    def _exchange(self, own: _Entry) -> dict[int, _Entry]:
        """Publish this rank's entry, and return those of the ranks that are still waiting, as they keep
        renewing them.
        """
        store, keys = self._connected(), [f"wait {rank}" for rank in range(self._ranks)]
        store.set(keys[self._rank], pickle.dumps(own))  # type: ignore[arg-type]
        entries = {rank: pickle.loads(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}
        for rank, entry in entries.items():
            if rank not in self._renewals or self._renewals[rank][0] != entry.tick:
                self._renewals[rank] = entry.tick, own.tick
        return {rank: entry for rank, entry in entries.items() if own.tick - self._renewals[rank][1] < _STALE_TICKS}

    def _connected(self) -> dist.Store:
        if self._store is None:
            self._store = dist.PrefixStore("deadlocks", job_store(own_connection=True))
        return self._store

    def _break_out(self, verdict: str) -> None:
        logging.getLogger("epochwise").error(f"epochwise: {verdict}")
        stuck = wait_of(self.thread, self.device)
        if stuck is None or stuck.kind == Kind.EXCHANGE:
            # Let the others read the verdict first. If this rank exited sooner, they would see only a lost connection.
            self._stopping.wait(_TICK_SECONDS * _READING_TICKS)
            self._verdict = verdict
            self._left = []
            return  # A wait inside epochwise polls for the verdict, and raises it.
        self._verdict = verdict
        self._left = []
        if self._stopping.wait(_TICK_SECONDS * _RAISING_TICKS):
            return
        for group in gloo_groups(users_groups()):
            disconnect(group)
        if not self._stopping.wait(_TICK_SECONDS * _GRACE_TICKS) and wait_of(self.thread, self.device) == stuck:
            logging.shutdown()
            os._exit(1)  # Nothing else ends a wait for NCCL.

    def _stop(self) -> None:
        if self._pid == os.getpid():
            self._stopping.set()
            self._watcher.join(_TICK_SECONDS * _GRACE_TICKS)


_detector: Detector | None = None


def detector() -> Detector:
    """This process's detector, which is started on first use. There must be a process group."""
    global _detector
    if _detector is None or not _detector.is_current:
        _detector = Detector()
    return _detector


def take_verdict() -> EpochwiseError | None:
    """The error for a deadlock that this process has been found in, also if its process group is gone by now."""
    return None if _detector is None else _detector.take_verdict()


def watch_this_thread() -> None:
    """Make the detector watch the calling thread. The waits of other threads, such as a prefetcher's, prove nothing."""
    if has_group() and dist.get_world_size() > 1:
        watching = detector()
        watching.thread = threading.get_ident()
        watching.device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
