"""What a rank waits for, and when the waits of several ranks prove a deadlock.

Every process group numbers its collectives. Suppose that rank A waits in collective n of one group, which rank B has
not begun, and B waits in collective m of another, which A has not begun. Then neither can ever go on. The same holds if
they have made different calls under one number. A rank that is only slow waits for nothing, so it is in no circle.

The numbers are those of epochwise's own groups, and those that torch's flight recorder keeps for gloo. Gloo's own count
would not do, as it includes sends and receives.
"""

import math
import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from epochwise.utils.distributed import gloo_groups, users_groups

ROUND = "a round of epochwise"
_LATEST = 100
# None of these can end on any rank before all ranks have begun it. A broadcast or a gather can.
_NEEDS_EVERY_RANK = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "barrier")


class Collective(NamedTuple):
    """One rank's part in a collective."""

    group: str
    members: list[int]
    number: int
    call: str  # All members must make the same.
    needs_every_rank: bool = True


@dataclass(frozen=True)
class Wait:
    """A rank whose training thread has stopped in one place."""

    what: str
    line: str  # of the user's code
    needs: Collective | None = None  # what must end before the thread can go on, if that is known for sure
    begun: dict[str, int] = field(default_factory=dict)  # For each group of which it is known: how many collectives.
    latest: list[Collective] = field(default_factory=list)


class Recording(NamedTuple):
    """What the flight recorder knows of the user's gloo groups."""

    begun: dict[str, int]
    latest: list[Collective]
    unfinished: list[Collective]


def recording() -> Recording:
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)  # Older releases keep none for gloo.
    entries = [] if dump is None else pickle.loads(dump(includeStackTraces=False)).get("entries", [])
    groups = {str(each.group_name): dist.get_process_group_ranks(each) for each in gloo_groups(users_groups())}
    # The recorder forgets old entries. Until it has, a group without any has had no collective.
    has_forgotten = bool(entries) and entries[0]["record_id"] > 0
    found = Recording({} if has_forgotten else dict.fromkeys(groups, 0), [], [])
    for entry in entries:
        group, name = entry["process_group"][0], entry["profiling_name"].removeprefix("gloo:")
        if group in groups and not entry["is_p2p"]:
            call = f"{name} of {sum(map(math.prod, entry['input_sizes']))}" if name == "all_reduce" else name
            number = found.begun[group] = entry["collective_seq_id"]
            found.latest.append(Collective(group, groups[group], number, call, name.startswith(_NEEDS_EVERY_RANK)))
            if not entry["retired"]:
                found.unfinished.append(found.latest[-1])
    del found.latest[:-_LATEST]
    return found


def deadlocked(waits: dict[int, Wait]) -> dict[int, Wait]:
    """The waits that can never end, by rank."""
    # Drop the waits that nothing blocks, until each of those that are left is blocked by another of them.
    while True:
        stuck = {rank: wait for rank, wait in waits.items() if _never_ends(wait.needs, rank, waits)}
        if len(stuck) == len(waits):
            return waits
        waits = stuck


def _never_ends(own: Collective | None, rank: int, waits: dict[int, Wait]) -> bool:
    if own is None:
        return False
    absent = [other in waits and _stays_out(own, waits[other]) for other in own.members if other != rank]
    return any(absent) and (own.needs_every_rank or all(absent))


def _stays_out(own: Collective, other: Wait) -> bool:
    """Whether the other rank has not begun this collective, or has made another call in its place."""
    # A rank that has never heard of one of epochwise's groups has begun none of its rounds.
    if other.begun.get(own.group, 0 if own.call == ROUND else own.number) < own.number:
        return True
    return any((each.group, each.number) == (own.group, own.number) and each.call != own.call for each in other.latest)
