"""The order of a map-style dataset: what a sampler gives in one process, the same on every rank."""

from collections.abc import Iterable
from typing import Any

import torch
from monai.data import DistributedWeightedRandomSampler
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

from epochwise.order.shuffle import permutation
from epochwise.sources.indexed import inherits
from epochwise.sources.scans import length_of, set_epoch
from epochwise.utils.generators import isolated
from epochwise.utils.walk import replaced


def undistributed(sampler: Any) -> Any:
    """The sampler that one process would have used. The records are dealt later, and must not be split twice."""
    # This sampler only splits another sampler, as Ignite's `DistributedProxySampler` does.
    if isinstance(sampler, DistributedSampler) and _inner(sampler) is sampler.dataset:
        return undistributed(sampler.dataset)
    if isinstance(sampler, DistributedWeightedRandomSampler):
        whole = sampler.num_samples_per_rank == sampler.num_samples
        draws = len(sampler.weights) if whole else sampler.num_samples_per_rank * sampler.num_replicas
        return WeightedRandomSampler(list(sampler.weights), draws)
    if isinstance(sampler, DistributedSampler):
        dataset: Any = sampler.dataset
        if not inherits(sampler, DistributedSampler, "__iter__"):
            return replaced(sampler, num_replicas=1, rank=0, num_samples=len(dataset), total_size=len(dataset))
        return RandomSampler(dataset) if sampler.shuffle and len(dataset) else SequentialSampler(dataset)
    if _inner(sampler) is not None:
        return replaced(sampler, sampler=undistributed(sampler.sampler))
    return sampler


def seeded_order(sampler: Any, number: int, seed: int) -> Iterable[object]:
    if inherits(sampler, SequentialSampler, "__iter__"):
        return range(len(sampler))
    whole = inherits(sampler, RandomSampler, "__iter__") and len(sampler) == len(sampler.data_source)
    if whole and not sampler.replacement:
        return permutation(len(sampler), seed)
    if type(sampler) in (list, tuple, range):  # It draws nothing, and isolating it would cost time for each index.
        return iter(sampler)
    sampler = _with_generator(sampler, seed)
    announce_epoch(sampler, number)
    if type(sampler).__module__.startswith("torch.") and _inner(sampler) is None:
        return sampler  # One of torch's samplers draws only from its generator, so it needs no isolation.
    return isolated(sampler, seed)


def chain_of(sampler: object) -> list[object]:
    """A sampler, the one that it wraps, and so on."""
    chain: list[object] = []
    while sampler is not None and not any(sampler is each for each in chain):
        chain.append(sampler)
        sampler = _held_sampler(sampler)
    return chain


def is_torchs_own(sampler: object) -> bool:
    """Whether nothing but torch's code, or a plain list, makes the order."""
    kinds = map(type, chain_of(sampler))
    return all(kind in (list, tuple, range) or kind.__module__.startswith("torch.") for kind in kinds)


def announce_epoch(sampler: object, number: int) -> None:
    for each in chain_of(sampler):
        set_epoch(each, number)


def generator_of(sampler: object) -> torch.Generator | None:
    """The generator that one of torch's random samplers draws from."""
    generators = (getattr(each, "generator", False) for each in chain_of(sampler))
    return next(
        (each or torch.default_generator for each in generators if isinstance(each, torch.Generator | None)), None
    )


def _inner(sampler: object) -> object:
    """The sampler that this one wraps. One that leads back to this one does not count, so that recursion ends."""
    chain = chain_of(sampler)
    is_ring = bool(chain) and _held_sampler(chain[-1]) is sampler
    return None if is_ring else _held_sampler(sampler)


def _held_sampler(sampler: object) -> object:
    return getattr(sampler, "__dict__", {}).get("sampler")


def _with_generator(sampler: Any, seed: int) -> Any:
    if _inner(sampler) is not None:
        sampler = replaced(sampler, sampler=_with_generator(sampler.sampler, seed))
    if isinstance(getattr(sampler, "generator", False), torch.Generator | None):
        return replaced(sampler, generator=torch.Generator().manual_seed(seed))
    return sampler


def kept_by(sampler: Any) -> int | None:
    """How many records a `DistributedSampler` with `drop_last` keeps."""
    drops = isinstance(sampler, DistributedSampler) and sampler.drop_last and sampler.dataset is not _inner(sampler)
    return len(undistributed(sampler)) // sampler.num_replicas * sampler.num_replicas if drops else None


def is_distributed(loader: object) -> bool:
    return bool(_distributed_samplers(loader))


def padding_of(loader: object) -> int:
    """How many records its `DistributedSampler` repeats in each pass, so that all ranks get the same number."""
    for sampler in _distributed_samplers(loader):
        size = length_of(getattr(sampler, "dataset", None))
        if size is not None and not isinstance(sampler, DistributedWeightedRandomSampler):
            return max(getattr(sampler, "total_size", size) - size, 0)
    return 0


def _distributed_samplers(loader: object) -> list[DistributedSampler]:
    samplers = (each for name in ("batch_sampler", "sampler") for each in chain_of(getattr(loader, name, None)))
    return [each for each in samplers if isinstance(each, DistributedSampler)]
