"""Sends one row of numbers from each rank to all ranks, over gloo, without waiting for it.

Gloo's all-gather goes round a ring, which takes W - 1 hops on W ranks. So larger groups gather the rows on their first
rank, in one hop, and broadcast them down a tree, in log W hops. A few ranks on one machine use
`sockets.py` instead.
"""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from epochwise.ranks.sockets import SocketRound

_LARGEST_RING = 3  # Up to this many ranks, the ring has no more hops than the tree.


@dataclass
class Round:
    """The rows of all ranks, which may still be on their way."""

    work: dist.Work | SocketRound | None
    rows: np.ndarray  # one for each rank
    number: int = 0  # its number among the group's collectives
    marks: np.ndarray | None = None  # In a tree, each row is sent with a 1, so that a 0 shows a row that never came.

    def arrived(self) -> bool:
        work = self.work  # Another thread may be collecting it.
        return work is None or work.is_completed()

    @property
    def is_whole(self) -> bool:
        """Whether the round, once it has arrived, has every row. The first rank broadcasts even if another has died."""
        return self.marks is None or bool(self.marks.all())


def connect(store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """A group on which `start_round` can be used."""
    if ranks <= _LARGEST_RING:
        return dist.ProcessGroupGloo(store, rank, ranks, timeout)
    # A group of one rank shows the options that torch would choose, such as the network interface.
    options = dist.ProcessGroupGloo(dist.PrefixStore(f"alone {rank}", store), 0, 1, timeout).options
    # One thread runs collectives in order, so a broadcast waits for the gather before it.
    options._threads = 1  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(store, rank, ranks, options)  # type: ignore[arg-type]


def start_round(group: dist.ProcessGroup, row: np.ndarray, number: int) -> Round:
    ranks = group.size()
    if ranks <= _LARGEST_RING:
        rows = np.empty((ranks, len(row)), row.dtype)
        return Round(group.allgather([[*map(torch.from_numpy, rows)]], [torch.from_numpy(row)]), rows, number)
    marked_row = np.append(row, np.ones(1, row.dtype))
    marked_rows = np.zeros((ranks, len(marked_row)), row.dtype)
    everyone = torch.from_numpy(marked_rows)
    group.gather([list(everyone)] if group.rank() == 0 else [], [torch.from_numpy(marked_row)], dist.GatherOptions())
    return Round(group.broadcast(everyone, 0), marked_rows[:, :-1], number, marks=marked_rows[:, -1])
