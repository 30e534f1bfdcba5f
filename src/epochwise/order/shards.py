"""Which reader opens which shard, and how far each shard has been consumed."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """Where a record of a sharded stream came from."""

    shard: int
    offset: int
    last: bool  # no record follows it in its shard, so the shard's size is now known


def assign(order: Sequence[int], sizes: Mapping[int, int], readers: int) -> list[list[int]]:
    """Split shards between readers so that their record counts are close. Each list keeps the given order.

    The first half of the shards is placed in the given order, so that a reader gets other shards in each epoch. The
    second half is placed largest first, which evens out the totals. A shard of unknown size counts as an average one.
    """
    average = sum(sizes.values()) / len(sizes) if sizes else 1.0
    weight = {shard: sizes.get(shard, max(average, 1.0)) for shard in order}
    limit = sum(weight.values()) / readers / 4  # a larger shard, placed early, could not be evened out
    early = [shard for shard in order[: len(order) // 2] if weight[shard] <= limit]
    place = {shard: index for index, shard in enumerate(order)}
    late = sorted(set(order) - set(early), key=lambda shard: (-weight[shard], place[shard]))
    large = [shard for shard in late if weight[shard] > limit]

    loads = [(0.0, reader) for reader in range(readers)]
    shares: list[list[int]] = [[] for _ in range(readers)]
    for shard in large + early + late[len(large) :]:
        load, reader = loads[0]
        heapq.heapreplace(loads, (load + weight[shard], reader))
        shares[reader].append(shard)
    return [sorted(share, key=place.__getitem__) for share in shares]


@dataclass
class ShardProgress:
    """The records of one pass that have been trained on.

    A shuffle buffer releases records out of order, so a shard has a consumed prefix plus single offsets
    beyond it. A shard is finished when its prefix reaches its size.
    """

    prefix: dict[int, int] = field(default_factory=dict)
    beyond: dict[int, set[int]] = field(default_factory=dict)
    ends: dict[int, int] = field(default_factory=dict)  # sizes seen in this pass

    def consume(self, origins: Iterable[Origin]) -> None:
        for shard, offset, last in origins:
            if last:
                self.ends[shard] = offset + 1
            offsets = self.beyond.setdefault(shard, set())
            offsets.add(offset)
            prefix = self.prefix.get(shard, 0)
            while prefix in offsets:
                offsets.remove(prefix)
                prefix += 1
            self.prefix[shard] = prefix
            if not offsets:
                del self.beyond[shard]

    def holds(self, shard: int, offset: int) -> bool:
        return offset < self.prefix.get(shard, 0) or offset in self.beyond.get(shard, ())

    def count(self, shard: int) -> int:
        return self.prefix.get(shard, 0) + len(self.beyond.get(shard, ()))

    def finished(self, shard: int) -> bool:
        return self.ends.get(shard) == self.prefix.get(shard, 0)

    def to_plain(self) -> dict[str, Any]:
        beyond = {shard: sorted(offsets) for shard, offsets in self.beyond.items()}
        return {"prefix": dict(self.prefix), "beyond": beyond, "ends": dict(self.ends)}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "ShardProgress":
        beyond = {shard: set(offsets) for shard, offsets in plain["beyond"].items()}
        return cls(dict(plain["prefix"]), beyond, dict(plain["ends"]))
