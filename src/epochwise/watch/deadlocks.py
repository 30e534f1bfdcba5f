"""Ends a job that is proved to be in a deadlock, and reports one that only seems to be.

A thread in each rank looks at the training thread twice a second. It uses the job's store only during a wait.
"""

import atexit
import contextlib
import json
import logging
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import astuple
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from epochwise.feed.epoch import StepInEpoch
from epochwise.feed.feed import FeedInUse
from epochwise.ranks.control import ControlGroup, GroupConnected, WaitingForRanks
from epochwise.utils.distributed import disconnect, gloo_groups, has_group, job_store, users_groups
from epochwise.utils.events import on
from epochwise.utils.messages import EpochwiseError, name_ranks
from epochwise.watch.frames import frame_of, users_line
from epochwise.watch.waits import ROUND, Collective, Wait, deadlocked, recording

_TICK_SECONDS = 0.5
_STALE_TICKS = 3  # A rank that has not renewed its entry for this long no longer waits.
_CONFIRMING_TICKS = _STALE_TICKS + 2  # A circle that lasts this long cannot be based on a stale entry.
_SUSPECTING_TICKS = 40
_READING_TICKS = 2  # the time for all ranks to read a verdict
_RAISING_TICKS = 5  # the time for the ranks that wait inside epochwise to raise it, even in a roll call

_CALLS_MODULE = "torch.distributed.distributed_c10d"
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "barrier", "broadcast", "gather", "reduce", "scatter")
_RULE = "Every rank must reach the same collectives in the same order."
_REMEDY = (
    "Do not skip a step, a backward pass or a layer on some ranks only: to skip a bad loss, let all ranks agree on it "
    "first with an all_reduce. Break on all ranks, or after the optimizer's step. In evaluation ranks have different "
    "numbers of steps, so pass a DDP network as network=, and call aggregate() and other collectives after the loop. "
    "If only one rank runs a loop, pass local=True."
)


class _Notice(NamedTuple):
    """What a waiting rank tells the others."""

    name: str  # a random id, which is new for each wait
    tick: int
    wait: Wait

    def to_text(self) -> str:
        return json.dumps([self.name, self.tick, astuple(self.wait)])

    @classmethod
    def from_text(cls, text: bytes) -> "_Notice":
        name, tick, (what, line, needs, begun, latest) = json.loads(text)
        return cls(name, tick, Wait(what, line, needs and Collective(*needs), begun, [Collective(*x) for x in latest]))


class _Detector:
    """Each process has one, for as long as its default process group lasts."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()  # The waits of other threads, such as a prefetcher's, prove nothing.
        self.device: torch.device | None = None
        self.groups: weakref.WeakSet[ControlGroup] = weakref.WeakSet()
        self.awaited: dict[str, int] = {}  # for each group, the latest round that this rank has waited for
        self.exchanges: dict[int, WaitingForRanks] = {}  # by thread
        self._pid = os.getpid()
        self._world = weakref.ref(dist.group.WORLD)
        self._store: dist.Store | None = None
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="epochwise-deadlocks", daemon=True)
        self._watcher.start()
        atexit.register(self._stop)  # A thread that is inside torch when Python ends would abort the process.

    @property
    def is_current(self) -> bool:
        return self._pid == os.getpid() and has_group() and self._world() is dist.group.WORLD

    def _watch(self) -> None:
        place = examined = None
        while self._tick():
            # The process group may be destroyed at any moment, and the store is gone once its rank exits.
            with contextlib.suppress(RuntimeError, ValueError, LookupError):
                before, place = place, self._place()
                if place == before != examined:  # Reading the flight recorder is slow, so it is done once for a place.
                    examined = place
                    if (wait := self._wait()) is not None:
                        self._follow(wait, place)

    def _tick(self) -> bool:
        return not self._stopping.wait(_TICK_SECONDS) and self.is_current

    def _place(self) -> object:
        """A value that is cheap to get, and stays the same only while the training thread stands still."""
        frame = frame_of(self.thread)
        rounds = {each.label: each.rounds for each in list(self.groups)}
        if frame is None or self.thread in self.exchanges:
            return self.exchanges.get(self.thread), rounds
        # A thread that waits for a GPU spins, so its CPU time says nothing.
        return frame.f_code, frame.f_lasti, rounds, self.device or _cpu_seconds(self.thread)

    def _wait(self) -> Wait | None:
        frame, exchange = frame_of(self.thread), self.exchanges.get(self.thread)
        if frame is None:
            return None
        recorded = recording()
        if exchange is not None:
            what = f"waiting for the other ranks {exchange.purpose}"
            needs: Collective | None = Collective(exchange.group, list(exchange.members), exchange.number, ROUND)
        else:
            what, needs = _torchs_wait(frame, recorded.unfinished)
        if not what and self.device is not None and not torch.cuda.default_stream(self.device).query():
            what = "waiting for its GPU, perhaps for NCCL"
        rounds = self.awaited | {each.label: each.rounds for each in list(self.groups)}
        return Wait(what, users_line(frame), needs, recorded.begun | rounds, recorded.latest) if what else None

    def _follow(self, wait: Wait, place: object) -> None:
        """Compare this rank's wait with those of the others, for as long as it lasts."""
        own, store = _Notice(secrets.token_hex(8), 0, wait), self._connected()
        keys = [f"wait {rank}" for rank in range(dist.get_world_size())]
        renewed: dict[str, int] = {}  # for each renewal of an entry, this rank's tick when it first read that
        names: list[str] = []
        lasted = 0
        while self._place() == place:
            store.set(keys[dist.get_rank()], own.to_text())
            read = {rank: _Notice.from_text(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}
            marks = {rank: f"{each.name} {each.tick}" for rank, each in read.items()}
            renewed = {mark: renewed.get(mark, own.tick) for mark in marks.values()}
            waits = {rank: read[rank].wait for rank in read if own.tick - renewed[marks[rank]] < _STALE_TICKS}
            circle = deadlocked(waits)
            before, names = names, [read[rank].name for rank in circle or waits]
            lasted = lasted + 1 if names == before else 0
            if circle and lasted >= _CONFIRMING_TICKS:
                verdict = _report("Deadlock: these ranks wait for each other, so none can go on.", circle)
                for name in names:
                    store.set(f"verdict {name}", verdict)
            elif lasted == _SUSPECTING_TICKS and len(waits) == len(keys) and _places(waits).keys() != {_spot(wait)}:
                _log(logging.WARNING, _report("These ranks seem to wait for each other. The job goes on.", waits))
            if store.check([f"verdict {own.name}"]):
                self._break_out(store.get(f"verdict {own.name}").decode())
                return
            if not self._tick():
                return
            own = own._replace(tick=own.tick + 1)

    def _connected(self) -> dist.Store:
        if self._store is None:
            self._store = dist.PrefixStore("deadlocks", job_store(own_connection=True))
        return self._store

    def _break_out(self, verdict: str) -> None:
        _log(logging.ERROR, verdict)
        if (exchange := self.exchanges.get(self.thread)) is not None:
            # Let the others read the verdict first. If this rank exited sooner, they would see only a lost connection.
            self._stopping.wait(_TICK_SECONDS * _READING_TICKS)
            exchange.interrupt(EpochwiseError(verdict))
        else:
            for control in list(self.groups):
                control.interrupt(EpochwiseError(verdict))
        if not self._stopping.wait(_TICK_SECONDS * _RAISING_TICKS) and exchange is None:
            for group in gloo_groups(users_groups()):
                disconnect(group)

    def _stop(self) -> None:
        if self._pid == os.getpid():
            self._stopping.set()
            self._watcher.join(_TICK_SECONDS * _RAISING_TICKS)


def _torchs_wait(frame: FrameType, unfinished: list[Collective]) -> tuple[str, Collective | None]:
    """What a frame may be waiting for, and which of the unfinished collectives it surely needs."""
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    if module.startswith(("torch.autograd", "torch.nn.parallel.distributed")):
        return "stuck in DDP, which averages gradients and shares buffers", next(reversed(unfinished), None)
    if module == _CALLS_MODULE and function.startswith(_COLLECTIVES):
        group = frame.f_locals.get("group") or dist.group.WORLD
        own = [each for each in unfinished if group is not None and each.group == group.group_name]
        return f"stuck in torch.distributed.{function}", next(reversed(own), None)
    if module.startswith("torch.distributed."):
        return f"in torch.distributed.{function}", None
    return "standing still with an unfinished collective" if unfinished else "", None


def _cpu_seconds(thread: int) -> float:
    """The thread's CPU time, rounded to a tenth of a second, as a blocked thread still uses a little on signals."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return 0.0
    return round(time.clock_gettime(time.pthread_getcpuclockid(thread)), 1)


def _spot(wait: Wait) -> str:
    return f"{wait.what}, at {wait.line}"


def _places(waits: dict[int, Wait]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for rank, wait in waits.items():
        places.setdefault(_spot(wait), []).append(rank)
    return places


def _report(finding: str, waits: dict[int, Wait]) -> str:
    lines = "".join(f"\n  {name_ranks(ranks)}: {spot}" for spot, ranks in _places(waits).items())
    return f"{finding} {_RULE}{lines}\n{_REMEDY}"


def _log(level: int, text: str) -> None:
    logging.getLogger("epochwise").log(level, f"epochwise: {text}")


_detector: _Detector | None = None


@on(FeedInUse)
def _start(_: FeedInUse) -> None:
    global _detector
    if has_group() and dist.get_world_size() > 1 and (_detector is None or not _detector.is_current):
        _detector = _Detector()


@on(GroupConnected)
def _count_rounds(event: GroupConnected) -> None:
    if _detector is not None:
        _detector.groups.add(event.group)


@on(StepInEpoch)
def _follow_the_training_thread(event: StepInEpoch) -> None:
    if _detector is not None:
        _detector.thread = event.running.thread


@on(WaitingForRanks)
def _note_exchange(event: WaitingForRanks) -> Iterator[None]:
    if (detector := _detector) is not None:
        thread = threading.get_ident()
        detector.awaited[event.group] = event.number
        detector.exchanges[thread] = event
        if thread == detector.thread and torch.cuda.is_initialized():
            detector.device = torch.device("cuda", torch.cuda.current_device())
        yield
        detector.exchanges.pop(thread, None)
