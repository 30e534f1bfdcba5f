"""Keeps ranks in step through one pass: each learns how many records the others hold before a step runs.

    load     b0 b1 b2 |      b3 |      b4 |
    vote     v0 v1 v2 |      v3 |      v4 |
    step              s0        s1        s2

Step 0 needs v0 for its weights and v1 to know whether it is the last. Each vote is sent a step before it
is needed, so nobody waits for it.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from epochwise.basics.messages import EpochwiseError, summary
from epochwise.order.shards import Origin
from epochwise.ranks.vote import Ballots, Vote


@dataclass
class Batch:
    """What one rank has loaded for one step."""

    data: Any = None
    loaded: bool = False  # `data` can be run, if only as padding
    records: int = 0  # of this rank's own
    taken: int = 0  # how far the step moves the position in the source
    fingerprint: int = 0  # of the pass up to and including this step
    origins: list[Origin] = field(default_factory=list)
    repeats_left: int = 0
    hits: int = 0
    misses: int = 0


@dataclass
class Step:
    """What the ranks have agreed on."""

    batch: Batch
    data: Any
    filler: bool  # this rank holds no record of its own
    weight: float  # of this rank's gradient
    records: int  # this and the next three are for all ranks together
    fillers: int
    origins: list[Origin]
    fingerprint: int
    last: bool


class _State(IntEnum):
    LOADED = 0
    EMPTY = 1
    ENDED = 2
    FAILED = 3


class _Ballot(NamedTuple):
    state: int
    records: int
    fingerprint: int
    wish: int
    origins: list[int]


@dataclass
class _Slot:
    batch: Batch
    error: BaseException | None
    sent: Ballots | None
    ballots: list[_Ballot]
    wishes_heard: bool = False


def order_differs(vote: Vote, odd_ones: list[int], where: str) -> EpochwiseError:
    return EpochwiseError(
        f"Every rank must see the same records in the same order, but the order differs between {vote.name([0])} "
        f"and {vote.name(odd_ones)} {where}. If you split the data between ranks yourself (partition_dataset, a slice "
        "by rank), drop that split: epochwise deals the records. To keep it, pass presharded=True. Otherwise sort "
        "directory listings and seed shuffles, or, where only paths differ by machine, pass key= to say what "
        "identifies a record."
    )


class Lockstep:
    def __init__(
        self, batches: Iterator[Batch], vote: Vote, uneven: str, *, dealt: bool, origin_slots: int, fingerprint: int
    ) -> None:
        self._batches = batches
        self._vote = vote
        self._uneven = uneven
        self._dealt = dealt  # all ranks go through one source, so their fingerprints must match
        self._origin_slots = origin_slots
        self._ahead: deque[_Slot] = deque()
        self._depth = 2 if vote.ranks == 1 else 3
        self._ended = False
        self._number = 0
        self._fingerprint = fingerprint  # a rank that has run out repeats its last
        self._held: list[Any] = []  # the last batch, for fillers
        self._empty_handed = set(range(vote.ranks))

    def next(self, wish: int = 0) -> Step | None:
        """The next step, or None at the end of the pass. `wish` asks the other ranks to stop."""
        while len(self._ahead) < self._depth:
            self._load(wish)
        slot = self._ahead[0]
        ballots = self._count(slot)
        self._raise_if_wrong(slot, ballots)
        if self._ends_pass(ballots):
            return None
        self._ahead.popleft()
        self._number += 1
        return self._step(slot.batch, ballots, last=self._ends_pass(self._count(self._ahead[0])))

    def agree_on_wish(self, wish: int) -> int:
        """After a step that is not the last: the wish that all ranks act on now, or 0.

        The other ranks may be in the next step already. A wish of one rank therefore takes one more step.
        """
        slot = self._ahead[-1]
        heard = 0 if slot.wishes_heard else max(ballot.wish for ballot in self._count(slot))
        if heard or not wish:
            return heard
        self._load(wish)
        slot = self._ahead[-1]
        wishes = [ballot.wish for ballot in self._count(slot)]
        slot.wishes_heard = all(wishes)
        return max(wishes) if slot.wishes_heard else 0

    def unused_records(self) -> int:
        """This rank's records that were loaded ahead and will not run."""
        return sum(slot.batch.records for slot in self._ahead if not slot.batch.repeats_left)

    def _load(self, wish: int) -> None:
        batch, error, state = Batch(fingerprint=self._fingerprint), None, _State.ENDED
        if not self._ended:
            try:
                batch = next(self._batches)
                state = _State.LOADED if batch.loaded else _State.EMPTY
            except StopIteration:
                self._ended = True
            except Exception as raised:  # it is raised at its own step, on all ranks together
                error, state, self._ended = raised, _State.FAILED, True
        self._fingerprint = batch.fingerprint
        origins = [number for origin in batch.origins for number in origin]
        ballot = _Ballot(state, batch.records, batch.fingerprint, wish, origins)
        if self._vote.ranks == 1:
            self._ahead.append(_Slot(batch, error, None, [ballot]))
            return
        row = [*ballot[:4], *origins, *[-1] * (3 * self._origin_slots - len(origins))]
        self._ahead.append(_Slot(batch, error, self._vote.post(row), []))

    def _count(self, slot: _Slot) -> list[_Ballot]:
        if slot.sent is not None:
            rows = self._vote.collect(slot.sent).tolist()
            slot.ballots = [_Ballot(row[0], row[1], row[2], row[3], row[4:]) for row in rows]
            slot.sent = None
        return slot.ballots

    def _raise_if_wrong(self, slot: _Slot, ballots: list[_Ballot]) -> None:
        failed = [rank for rank, ballot in enumerate(ballots) if ballot.state == _State.FAILED]
        if failed:
            reasons = self._vote.exchange(slot.error and summary(slot.error))
            raise slot.error or EpochwiseError(
                f"Stopped because {self._vote.name(failed)} failed. {reasons[failed[0]]}"
            )
        if odd_ones := self._odd_ones(ballots):
            raise order_differs(self._vote, odd_ones, f"in step {self._number + 1} of the pass")

    def _odd_ones(self, ballots: list[_Ballot]) -> list[int]:
        views = [(ballot.state == _State.ENDED, ballot.fingerprint) for ballot in ballots]
        return [rank for rank, view in enumerate(views) if view != views[0]] if self._dealt else []

    def _ends_pass(self, ballots: list[_Ballot]) -> bool:
        if any(ballot.state == _State.FAILED for ballot in ballots) or self._odd_ones(ballots):
            return False
        ended = [ballot.state == _State.ENDED for ballot in ballots]
        return any(ended) if self._uneven == "drop" else all(ended)

    def _step(self, batch: Batch, ballots: list[_Ballot], *, last: bool) -> Step:
        if self._vote.ranks > 1:
            self._keep_a_batch(batch, ballots)
        records = sum(ballot.records for ballot in ballots)
        exact = self._uneven == "exact" and records
        origins = [
            Origin(ballot.origins[index], ballot.origins[index + 1], bool(ballot.origins[index + 2]))
            for ballot in ballots
            for index in range(0, len(ballot.origins), 3)
            if ballot.origins[index] >= 0
        ]
        return Step(
            batch=batch,
            data=batch.data if batch.loaded or not self._held else fresh(self._held[0]),
            filler=not batch.loaded or (batch.records == 0 and records > 0),
            weight=batch.records * len(ballots) / records if exact else 1.0,
            records=records,
            fillers=sum(ballot.records == 0 for ballot in ballots),
            origins=origins,
            fingerprint=ballots[0].fingerprint if self._dealt else sum(ballot.fingerprint for ballot in ballots),
            last=last,
        )

    def _keep_a_batch(self, batch: Batch, ballots: list[_Ballot]) -> None:
        if batch.loaded:
            self._held = [fresh(batch.data)]
        if not self._empty_handed:
            return
        holders = [rank for rank, ballot in enumerate(ballots) if ballot.state == _State.LOADED]
        if self._empty_handed.difference(holders):
            borrowed = self._vote.broadcast(batch.data, holders[0])
            self._held = self._held or [borrowed]
        self._empty_handed.clear()


def fresh(data: Any) -> Any:
    """Step functions pop from and assign to the batch, and a filler or repeat needs it as it was loaded."""
    return data.copy() if type(data) in (dict, list) else data
