"""Reading a sharded stream: who opens which shard, and where each record came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from epochwise.basics.messages import EpochwiseError, brief, summary
from epochwise.order.seeds import derive
from epochwise.order.shards import Origin, ShardProgress, assign
from epochwise.order.shuffle import buffered, permutation
from epochwise.sources.kinds import Sharded

_END = object()


def shares(
    source: Sharded, learned: Mapping[int, int], progress: ShardProgress, seed: int, ranks: int, workers: int
) -> list[list[list[int]]]:
    """The unfinished shards of each rank's each worker. Sizes only balance the load: wrong ones lose nothing."""
    order = [shard for shard in permutation(len(source.shards), derive(seed, "shards")) if not progress.finished(shard)]
    sizes = {**source.sizes, **learned}
    left = {shard: max(sizes[shard] - progress.count(shard), 0) for shard in order if shard in sizes}
    return [assign(share, left, workers) for share in assign(order, left, ranks)]


def read_shards(
    source: Sharded,
    share: Sequence[int],
    progress: ShardProgress,
    seed: int,
    opening: Callable[[int], None] | None = None,
) -> Iterator[tuple[Origin, Any]]:
    """One reader's records that have not been consumed, through its shuffle buffer."""
    records = (
        pair for shard in share for pair in _read(source, shard, opening) if not progress.holds(shard, pair[0].offset)
    )
    return buffered(records, source.shuffle, derive(seed, "buffer", *share[:1]))


def _read(source: Sharded, shard: int, opening: Callable[[int], None] | None) -> Iterator[tuple[Origin, Any]]:
    if opening is not None:
        opening(shard)
    offset = 0
    try:
        records = iter(source.read(source.shards[shard]))
        record = next(records, _END)
        while record is not _END:
            following = next(records, _END)
            yield Origin(shard, offset, following is _END), record
            record, offset = following, offset + 1
    except Exception as error:
        raise EpochwiseError(f"Reading shard {brief(source.shards[shard])} failed. {summary(error)}") from error
