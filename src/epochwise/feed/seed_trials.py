"""Reads the start of a presharded pass under other seeds, to see what they do to each rank's records.

Both functions are collectives. A job that is in good order needs neither.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from epochwise.cache.checks import private_copy
from epochwise.cache.keys.describe import Fingerprinter
from epochwise.feed.sameness import ALL_SHARED, Watched, with_rank_seeds
from epochwise.formats.old_seeds import shared_one_seed
from epochwise.loading.pool import WorkerPool
from epochwise.loading.reader import BatchReader
from epochwise.order.position import PassPosition
from epochwise.order.seeds import Seeds, derive
from epochwise.ranks.control import ControlGroup
from epochwise.sources.protocol import MOST_MARKS, Identify, PassConfig
from epochwise.sources.spec import LoaderSpec
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.walk import leaves_of

Column = Sequence[Sequence[int]]  # one field of the records, by rank


def seeds_that_it_had(
    spec: LoaderSpec, config: PassConfig, control: ControlGroup, watched: Watched, version: int
) -> tuple[str, ...]:
    """The seeds that the ranks shared in a pass whose position has neither them nor a fingerprint: all, or none."""
    trials = []
    for shared in (ALL_SHARED, ()):
        with _reading(spec, with_rank_seeds(spec, config, shared), watched) as (_, batches):
            used = list(chain.from_iterable(islice(batches, config.start.steps)))
            records = used + list(islice(chain.from_iterable(batches), MOST_MARKS))
        trials.append(control.exchange((len(used), records)))
    common, own = ([records for _, records in trial] for trial in trials)
    if all(records == common[0] for records in common):
        return ()  # One seed would have given every rank the same records.
    # Augmentation differs with the seeds, so only a field that tells all records apart can say which have come.
    width = min(map(len, chain(*common, *own)), default=0)
    fields = [
        [[[record[at] for record in records] for records in each] for each in (common, own)] for at in range(width)
    ]
    ids = [(under_one, apart) for under_one, apart in fields if not _has_repeats(chain(*under_one))]
    if any(overlaps(apart) for _, apart in ids):
        return ALL_SHARED  # The data shuffles and then splits, so it is whole only under one seed.
    counts = [[count for count, _ in trial] for trial in trials]
    if common == own or any(_starts(one, counts[0]) == _starts(apart, counts[1]) for one, apart in ids):
        return ()  # The same records have been used under either.
    rank = control.members[control.rank]
    return ALL_SHARED if shared_one_seed(version, spec.data, rank, Fingerprinter().text, control.exchange) else ()


def require_one_shuffle(spec: LoaderSpec, config: PassConfig, watched: Watched, control: ControlGroup) -> None:
    """Raise if the records of the ranks overlap under the seeds of `config`, and would not under one seed.

    Data that draws with replacement overlaps too, but one seed gives all of its ranks the same records.
    """
    one = control.exchange(config.order.seeds)[0]  # Rank 0's own seeds are the common ones.

    def marks(seeds: Seeds) -> list[list[int]]:
        with _reading(spec, replace(config, order=replace(config.order, seeds=seeds)), watched) as (reader, batches):
            while len(reader.cursor.marks) < MOST_MARKS and next(batches, None) is not None:
                pass
        return control.exchange(reader.cursor.marks)

    if not _has_repeats(chain(*marks(Seeds(*one)))) and overlaps(marks(config.order.seeds)):
        raise EpochwiseError(
            "With presharded=True each rank must have records of its own, but some have come on several ranks and "
            "others on none: the data shuffles before it splits, and the ranks are seeded apart. Seed all ranks alike, "
            "as with monai.utils.set_determinism(seed), before the first epoch."
        )


def overlaps(marks: Column) -> bool:
    """Whether a record is on several ranks, but on none of them twice."""
    return _has_repeats(chain(*marks)) and not any(map(_has_repeats, marks))


def _has_repeats(marks: Any) -> bool:
    listed = list(marks)
    return len(set(listed)) < len(listed)


def _starts(column: Column, counts: Sequence[int]) -> list[list[int]]:
    return [sorted(marks[:count]) for marks, count in zip(column, counts)]


@contextlib.contextmanager
def _reading(
    spec: LoaderSpec, config: PassConfig, watched: Watched
) -> Iterator[tuple[BatchReader, Iterator[list[list[int]]]]]:
    """The pass from its start, without its transform if that can be left out. A record is a number for each field."""
    source = spec.source.unloaded(config)[0]
    if not source.separable and (spec.threads or not spec.workers):  # It may shuffle in place, or count its passes.
        source = replace(source, dataset=private_copy(source.dataset)[0])
    options = spec.options and spec.options | {"persistent_workers": False, "pin_memory": False}
    collate = functools.partial(_fields, None if source.dealt_first else config.key, spec.batched)
    workers = 0 if source.dealt_first else spec.workers
    spec = replace(spec, source=source, collate=collate, workers=workers, repeats=1, options=options)
    with contextlib.closing(WorkerPool()) as pool:
        reader = BatchReader(spec, replace(config, start=PassPosition(config.start.number)), pool)
        yield reader, (batch.data or [] for batch in watched(reader))


def _fields(key: Identify | None, batched: bool, items: Any) -> list[list[int]]:
    records = (each if key is None else key(each) for each in (items if batched else [items]))
    return [[derive(Fingerprinter().text(leaf)) for leaf in leaves_of(record)] for record in records]
