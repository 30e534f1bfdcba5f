"""What the ranks compare about their data beyond the fingerprint of each step.

Ranks that share a source must hold the same records, and presharded ranks must not.
"""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from monai.data.utils import worker_init_fn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.loading.pool import WorkerPool
from epochwise.loading.reader import BatchReader
from epochwise.order.position import PassPosition
from epochwise.order.seeds import Seeds, derive
from epochwise.order.steps import Batch
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.lockstep import order_differs
from epochwise.sources.protocol import Identify, PassConfig, Source, Split
from epochwise.sources.samplers import samplers_of
from epochwise.sources.spec import LoaderSpec, uses_processes
from epochwise.utils.events import emit
from epochwise.utils.generators import GlobalState
from epochwise.utils.messages import EpochwiseError
from epochwise.utils.tensors import plain
from epochwise.utils.walk import map_leaves

ALL_SHARED = (*Seeds._fields, "shuffle")

_FEWEST_MARKS = 4  # Fewer records may be equal by chance.

Watched = Callable[[BatchReader], Iterator[Batch]]  # It reads a reader's batches, and reports a stall.


@dataclass(frozen=True)
class RanksHaveRead:
    """Presharded ranks have read data whose order the user's code makes. Each has a number for its first records."""

    marks: Sequence[Sequence[int]]


def generator_marks(spec: LoaderSpec) -> list[int]:
    """For each field of `Seeds`, a number that is equal on ranks whose stock loaders would draw alike from it."""
    in_workers = uses_processes(spec.data) and not spec.source.separable
    holders = [spec.data] if in_workers else samplers_of(spec.data)
    own = (each for holder in holders if isinstance(each := getattr(holder, "generator", None), torch.Generator))
    seed = derive(next(own, torch.default_generator).initial_seed())
    if not in_workers:
        return [*_states()[:-1], seed]
    if spec.options["worker_init_fn"] in (None, worker_init_fn):  # A loader seeds its workers from torch's generator.
        return [seed] * len(Seeds._fields)
    return _states_in_a_worker(spec, seed)


def _states() -> list[int]:
    return [derive(Fingerprinter().text(each)) for each in GlobalState.capture()]


class _HasStarted(Exception):
    """Ends a worker before it reads anything."""


def _states_in_a_worker(spec: LoaderSpec, seed: int) -> list[int]:
    """Start one stock worker, to see how the user's `worker_init_fn` leaves the generators."""
    context = spec.options["multiprocessing_context"]
    states = (context or multiprocessing).SimpleQueue()
    loader = DataLoader(
        cast(Dataset[object], spec.source.dataset),
        num_workers=1,
        worker_init_fn=functools.partial(_report_states, spec.options["worker_init_fn"], states.put),
        multiprocessing_context=context,
        generator=torch.Generator().manual_seed(seed),
    )
    with contextlib.closing(states):
        with contextlib.suppress(_HasStarted):
            next(iter(loader))
        return states.get()


def _report_states(init: Callable[[int], None], send: Callable[[list[int]], None], worker: int) -> None:
    init(worker)
    send(_states())
    raise _HasStarted


def seeded_alike(everyone: Sequence[Sequence[int]]) -> tuple[str, ...]:
    """The names of the generators that the script has seeded alike, given each rank's `generator_marks`."""
    return tuple(name for name, marks in zip(Seeds._fields, zip(*everyone)) if len(set(marks)) == 1)


def with_rank_seeds(spec: LoaderSpec, config: PassConfig, shared: Sequence[str]) -> PassConfig:
    """The pass of a presharded rank.

    The user's code may shuffle all records and then take its rank's part, or it may draw from them at random. The first
    needs one seed on all ranks and the second a seed for each, so it gets what the script has chosen for that
    generator. epochwise's own shuffles split nothing, so each rank has a seed of its own for them.
    """
    if _has_distributed_sampler(spec):
        return config
    return config.with_own_seeds(but=shared if spec.source.users_order or "shuffle" in shared else ())


def compare_items(spec: LoaderSpec, config: PassConfig, control: ControlGroup, watched: Watched) -> None:
    """Load a few records twice on each rank, under the same seeds, and raise unless they all come out the same.

    It is for a map-style dataset that does not show its records, as it may have been split by rank or ignore the index.
    This is a collective.
    """
    sample = spec.source.sample()
    everyone = control.exchange([] if sample is None else _load(spec, sample, config.key, watched, times=2))
    name = type(spec.data if spec.source.dataset is None else spec.source.dataset).__name__
    for by_rank in zip(*(zip(*turns) for turns in everyone)):
        if any(None in turns for turns in by_rank):  # A record that fails is reported when the epoch reaches it.
            continue
        if any(first != second for first, second in by_rank):
            raise EpochwiseError(
                f"Ranks must be able to compare their records, but one index of {name} gives two different items under "
                "the same seeds. If it hands out the items of a queue, give each rank its own part and pass "
                "presharded=True. If it augments without a seed, pass key=, a function that returns what identifies an "
                "item, such as its id or label."
            )
        if odd_ones := [rank for rank, turns in enumerate(by_rank) if turns != by_rank[0]]:
            raise order_differs(control, odd_ones, f"(in the items of {name})")


def mark_of_items(spec: LoaderSpec, config: PassConfig, watched: Watched) -> int | None:
    """What sets this presharded rank's marks apart, as equal indices say nothing. None if it is not to be compared."""
    if not spec.source.users_order or config.split.uneven == "free" or _has_distributed_sampler(spec):
        return None
    sample = spec.source.sample()
    return 0 if sample is None else derive(repr(_load(spec, sample, config.key, watched, times=1)))


def require_different(marks: Sequence[Sequence[int]], control: ControlGroup) -> None:
    """Raise if two presharded ranks have begun their pass with the same records, in the same order."""
    count = min((len(each) for each in marks if len(each) >= _FEWEST_MARKS), default=0)
    firsts: dict[tuple[int, ...], int] = {}
    for rank, own in enumerate(marks):
        start = tuple(own[:count])
        if len(start) == count and len(set(start)) > 1 and (other := firsts.setdefault(start, rank)) != rank:
            raise EpochwiseError(
                f"With presharded=True each rank must have records of its own, but {control.name([other, rank])} have "
                f"had the same first {count}. If your data draws them at random, seed each rank differently, as with "
                "monai.utils.set_determinism(seed + rank). If it is not split by rank, drop presharded=True."
            )
    emit(RanksHaveRead(marks))


def _has_distributed_sampler(spec: LoaderSpec) -> bool:
    return any(isinstance(each, DistributedSampler) for each in samplers_of(spec.data))


def _load(spec: LoaderSpec, sample: Source, key: Identify | None, watched: Watched, times: int) -> list[list[object]]:
    """A checksum of each item of the sample, under seeds that are the same each time and on every rank.

    A worker loads them if the loader has any, as the dataset may not be safe to fork once it has loaded.
    """
    options = spec.options and spec.options | {"persistent_workers": True, "pin_memory": False}
    workers = min(spec.workers, 1)
    spec = LoaderSpec(
        spec.data, sample, True, functools.partial(_checksum, key), workers, spec.threads, options=options
    )
    config = PassConfig(PassPosition(1), Split(seeded=True), key, skips=True).with_seeds(0)
    turns: list[list[object]] = []
    with contextlib.closing(WorkerPool()) as pool:
        for _ in range(times):
            turns.append([batch.data for batch in watched(BatchReader(spec, config, pool))])
            pool.release()
    return turns


def _checksum(key: Identify | None, items: Sequence[object]) -> int:
    """A `collate_fn` for a batch of one item."""
    item = items[0] if key is None else key(items[0])
    return derive(Fingerprinter(reads_devices=True).text(map_leaves(item, _rounded)))


def _rounded(value: object) -> object:
    """An image as its shape and its mean magnitude, because machines may differ in the last digits of its voxels."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided:
        value = value if value.is_meta else plain(value).float().numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
        return f"{value.shape} {np.abs(np.nan_to_num(value)).mean(dtype=np.float64):.5g}"
    return value
