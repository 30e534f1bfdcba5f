"""What one rank needs to know to read one pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from epochwise.order.position import PassPosition
from epochwise.order.seeds import derive


@dataclass
class Plan:
    seed: int
    start: PassPosition  # where to go on from; the pass's number is in here
    rank: int = 0
    ranks: int = 1
    deal: bool = False  # all ranks go through one source and split it
    seeded: bool = False  # the order and each record's random numbers come from `seed`
    uneven: str = "exact"
    key: Callable[[Any], Any] | None = None
    shard_sizes: dict[int, int] = field(default_factory=dict)

    @property
    def pass_seed(self) -> int:
        return derive(self.seed, self.start.number)

    @property
    def one_source(self) -> bool:
        """Whether a position in the source means the same on every rank."""
        return self.deal or self.ranks == 1
