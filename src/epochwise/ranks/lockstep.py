"""Keeps ranks in step through one pass: each learns how many samples the others hold before a step runs.

    load     b0 b1 b2 |      b3 |      b4 |
    status   v0 v1 v2 |      v3 |      v4 |
    step              s0        s1        s2

Step 0 needs the status v0 for its weights, and v1 to know whether it is the last. Each status is sent a step before it
is needed, so nobody waits for it. With `syncs_each_step`, the status is sent after the step and awaited while the next
batch loads, so that a request to stop is heard before another step runs.
"""

import functools
import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch

from epochwise.order.shards import Origin
from epochwise.order.steps import Batch, Step, shallow_copy
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.rounds import Round
from epochwise.ranks.wire import can_be_sent
from epochwise.utils.messages import EpochwiseError, summary
from epochwise.utils.walk import map_leaves


class _State(IntEnum):
    LOADED = 0
    EMPTY = 1
    ENDED = 2
    FAILED = 3


class _Status(NamedTuple):
    state: int
    records: int
    samples: int
    fingerprint: int
    stop: int
    failures: int
    taken: int
    origins: list[int]


@dataclass
class _Slot:
    batch: Batch
    state: _State
    error: BaseException | None = None
    own: _Status | None = None
    sent: Round | None = None
    statuses: list[_Status] = field(default_factory=list)


def order_differs(control: ControlGroup, odd_ones: list[int], where: str) -> EpochwiseError:
    return EpochwiseError(
        f"Every rank must see the same records in the same order, but the order differs between {control.name([0])} "
        f"and {control.name(odd_ones)} {where}. If you split the data between ranks yourself (partition_dataset, a "
        "slice by rank), drop that split: epochwise deals the records. To keep it, pass presharded=True. Otherwise "
        "sort directory listings and seed shuffles, or, where only paths or unseeded augmentations differ, pass key= "
        "to say what identifies a record."
    )


@dataclass
class Lockstep:
    batches: Iterator[Batch]
    control: ControlGroup
    uneven: str
    seed: int
    dealt: bool  # whether all ranks read one source, so that their fingerprints must match
    origin_slots: int
    fingerprint: int  # the latest one, which a rank that has run out of data keeps sending
    syncs_each_step: bool

    def __post_init__(self) -> None:
        self._ahead: deque[_Slot] = deque()
        self._unsent: _Slot | None = None
        self._carrier: _Slot | None = None  # the status that may hold requests to stop
        self._owed = False  # whether this rank has yet to send the one status that follows each step
        self._ended = False
        self._number = 0
        self._held: list[object] = []  # the last batch, for fillers
        self._lacking = set(range(self.control.ranks))  # the ranks that have no batch yet to use as a filler

    def prime(self) -> None:
        while len(self._ahead) < (2 if self.syncs_each_step or self.control.ranks == 1 else 3):
            self._send(0)

    @property
    def has_no_batch(self) -> bool:
        return self._ended and all(each.state in (_State.EMPTY, _State.ENDED) for each in self._ahead)

    def next(self, stop: int = 0, *, needs_last: bool = False) -> Step | None:
        """The next step, or None at the end of the pass. `stop` asks the other ranks to stop.

        If the following batch has failed to load, it is unknown whether this step is the last. With `needs_last`, that
        failure is raised now and not at its own step.
        """
        if self._owed:
            self.send_stop(stop)
        self.prime()
        slot = self._ahead[0]
        statuses = self._statuses(slot)
        self._raise_if_wrong(slot, statuses)
        if self._ends_pass(statuses):
            return None
        self._ahead.popleft()
        self._number += 1
        self._owed = not self._is_empty(statuses)
        empty = 0
        while self._owed and self._is_empty(self._statuses(self._ahead[empty])):
            empty += 1
            if empty == len(self._ahead):
                self._send(0)
        following = self._statuses(self._ahead[empty])
        if needs_last:
            self._raise_if_wrong(self._ahead[empty], following)
        return self._step(slot.batch, statuses, self._ends_pass(following), empty)

    def send_stop(self, stop: int) -> None:
        self._carrier = self._send(stop)
        self._owed = False

    def agree_on_stop(self, stop: int) -> int:
        """The request to stop that all ranks act on now, or 0. Call it after each step but the last.

        Without `syncs_each_step`, the other ranks may be in the next step already, so a request from one rank alone
        takes effect a step later.
        """
        if self.syncs_each_step:
            self.send_stop(stop)
            self._unsent = self._load()
        stops = self._requests()
        if stop and not any(stops):
            self.send_stop(stop)
            if not all(stops := self._requests()):
                return 0
        self._carrier = None
        return functools.reduce(operator.or_, stops, 0)

    def move_to(self, control: ControlGroup) -> None:
        """Continue in another group, and send the statuses of the batches that were loaded ahead again there."""
        self.control = control
        self._carrier = None
        for slot in self._ahead:
            self._post(slot)

    def unused_records(self) -> int:
        """This rank's records that were loaded ahead and will not run."""
        slots = [*self._ahead, *filter(None, [self._unsent])]
        return sum(slot.batch.records for slot in slots if not slot.batch.repeats_left)

    def _requests(self) -> list[int]:
        return [each.stop for each in self._statuses(self._carrier)] if self._carrier else []

    def _load(self) -> _Slot:
        slot = _Slot(Batch(fingerprint=self.fingerprint), _State.ENDED)
        try:
            if not self._ended and (batch := next(self.batches, None)) is not None:
                slot = _Slot(batch, _State.LOADED if batch.loaded else _State.EMPTY)
        except Exception as raised:  # The error is kept, and raised at its own step on all ranks together.
            slot.state = _State.FAILED
            slot.error = raised
        self._ended = slot.state >= _State.ENDED
        self.fingerprint = slot.batch.fingerprint
        return slot

    def _send(self, stop: int) -> _Slot:
        slot = self._unsent or self._load()
        self._unsent = None
        batch = slot.batch
        origins = [number for origin in batch.origins for number in origin]
        samples = len(batch.rows) if batch.records else 0
        slot.own = _Status(
            state=slot.state,
            records=batch.records,
            samples=samples,
            fingerprint=batch.fingerprint,
            stop=stop,
            failures=len(batch.failures),
            taken=batch.taken,
            origins=origins,
        )
        self._post(slot)
        self._ahead.append(slot)
        return slot

    def _post(self, slot: _Slot) -> None:
        assert slot.own is not None
        *numbers, origins = slot.own
        if self.control.ranks == 1:
            slot.statuses = [slot.own]
        else:
            slot.sent = self.control.post([*numbers, *origins, *[-1] * (3 * self.origin_slots - len(origins))])

    def _statuses(self, slot: _Slot) -> list[_Status]:
        if slot.sent is not None:
            rows = self.control.collect(slot.sent).tolist()
            fixed = len(_Status._fields) - 1
            slot.statuses = [_Status._make([*row[:fixed], row[fixed:]]) for row in rows]
            slot.sent = None
        return slot.statuses

    def _raise_if_wrong(self, slot: _Slot, statuses: list[_Status]) -> None:
        if failed := [rank for rank, each in enumerate(statuses) if each.state == _State.FAILED]:
            reason = self.control.exchange(slot.error and summary(slot.error))[failed[0]]
            raise slot.error or EpochwiseError(f"Stopped because {self.control.name(failed)} failed. {reason}")
        if odd_ones := self._odd_ones(statuses):
            raise order_differs(self.control, odd_ones, f"in step {self._number + 1} of the pass")

    def _odd_ones(self, statuses: list[_Status]) -> list[int]:
        views = [(each.state == _State.ENDED, each.fingerprint) for each in statuses]
        return [rank for rank, view in enumerate(views) if view != views[0]] if self.dealt else []

    def _is_wrong(self, statuses: list[_Status]) -> bool:
        return any(each.state == _State.FAILED for each in statuses) or bool(self._odd_ones(statuses))

    def _ends_pass(self, statuses: list[_Status]) -> bool:
        ended = [each.state == _State.ENDED for each in statuses]
        return (any(ended) if self.uneven == "drop" else all(ended)) and not self._is_wrong(statuses)

    def _is_empty(self, statuses: list[_Status]) -> bool:
        return not (any(each.samples for each in statuses) or self._is_wrong(statuses) or self._ends_pass(statuses))

    def _step(self, batch: Batch, statuses: list[_Status], last: bool, empty_after: int) -> Step:
        batch.arrive()
        counts = tuple(each.samples for each in statuses)
        if len(counts) > 1 and any(counts):
            self._keep_a_batch(batch, statuses)
        own, failed = counts[self.control.rank], any(each.failures for each in statuses)
        failures = self.control.exchange(batch.failures) if failed else []
        return Step(
            data=batch.data if batch.loaded or not self._held else map_leaves(shallow_copy(self._held[0]), _copied),
            batch=batch,
            seed=self.seed,
            counts=counts,
            filler=not own,
            records=sum(each.records for each in statuses),
            origins=[
                Origin(each.origins[index], each.origins[index + 1], bool(each.origins[index + 2]))
                for each in statuses
                for index in range(0, len(each.origins), 3)
                if each.origins[index] >= 0
            ],
            taken=max(each.taken for each in statuses),  # A rank that has run out of data reports 0.
            fingerprint=statuses[0].fingerprint if self.dealt else sum(each.fingerprint for each in statuses),
            skipped=[text for _, text in sorted((row, text) for each in failures for row, text in each.items())],
            last=last and any(counts),
            empty_after=empty_after,
        )

    def _keep_a_batch(self, batch: Batch, statuses: list[_Status]) -> None:
        if batch.loaded:
            self._held = [shallow_copy(batch.data)]
        holders = [rank for rank, each in enumerate(statuses) if each.state == _State.LOADED]
        if self._lacking.difference(holders):
            borrowed = self.control.broadcast(batch.data, holders[0])
            self._held = self._held or [borrowed]
        elif len(holders) < len(statuses):
            # A job that resumes at this step has to borrow. Do the same, so that both draw for as many samples.
            is_offered = self.control.rank == holders[0] and can_be_sent(batch.data)
            borrowed = self.control.broadcast(batch.data if is_offered else None, holders[0])
            self._held = self._held if batch.loaded or borrowed is None else [borrowed]
        self._lacking.clear()


def _copied(value: object) -> object:
    """A filler has memory of its own, because a batch's memory shows which step it belongs to."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone().pin_memory() if value.is_cpu and value.is_pinned() else value.clone()
