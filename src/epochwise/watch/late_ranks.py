"""What the ranks' watchdogs tell each other, so that a rank that waits can say for whom."""

from typing import NamedTuple

from epochwise.ranks.control import ControlGroup

_SILENT_TICKS = 8


class Awaited(NamedTuple):
    """The ranks that this one waits for."""

    stalled: list[int]  # They wait for data.
    silent: list[int]  # Their watchdogs have stopped ticking.
    behind: list[int]  # They are busy with something else.


class RankWatch:
    """At each tick, every rank writes its status into the store."""

    def __init__(self, control: ControlGroup) -> None:
        self._control = control
        self._ticks = 0
        # For each rank, its last status, and for how many ticks that has been unchanged.
        self._heard: dict[int, tuple[bytes, int]] = {}

    def publish(self, *, is_late: bool, nesting: int) -> None:
        control = self._control
        self._ticks += 1
        control.store.set(f"status {control.rank}", f"{control.rounds} {int(is_late)} {nesting} {self._ticks}")

    def awaited(self, *, waiting: bool, nesting: int) -> Awaited:
        """The ranks that this one waits for.

        `waiting` is False inside a step, where this rank may or may not be waiting in DDP. Then only ranks that are
        late for data are named.
        """
        control, awaited = self._control, Awaited([], [], [])
        for rank in range(control.ranks):
            if rank == control.rank:
                continue
            status, unchanged_ticks = self._status_of(rank)
            rounds, is_late, its_nesting, _ = map(int, status.split())
            if is_late:
                awaited.stalled.append(rank)
            elif waiting and rounds < control.rounds:
                if unchanged_ticks >= _SILENT_TICKS:
                    awaited.silent.append(rank)
                elif its_nesting <= nesting:
                    # A rank whose runs are nested deeper is in a validation of its own, and is not late.
                    awaited.behind.append(rank)
        return awaited

    def names(self, awaited: Awaited) -> str:
        reasons = ("waiting for data", "not responding", "busy, but not with loading")
        return "; ".join(f"{self._control.name(ranks)} ({why})" for ranks, why in zip(awaited, reasons) if ranks)

    def _status_of(self, rank: int) -> tuple[bytes, int]:
        store, entry = self._control.store, f"status {rank}"
        status = store.get(entry) if store.check([entry]) else b"0 0 0 0"
        last, ticks = self._heard.get(rank, (None, 0))
        self._heard[rank] = status, ticks + 1 if status == last else 0
        return self._heard[rank]
