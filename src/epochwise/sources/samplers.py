"""The order of a map-style dataset: what a sampler gives in one process, the same on every rank."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from monai.data import DistributedWeightedRandomSampler
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

from epochwise.order.shuffle import permutation
from epochwise.sources.epochs import set_epoch
from epochwise.sources.protocol import Order, Split
from epochwise.utils.generators import isolated
from epochwise.utils.walk import inherits, length_of, replaced

_ORIGINAL = "epochwise_original"  # On a copy of a sampler, it is the user's own object.
_SET_ON_COPIES = ("sampler", "generator", "num_replicas", "rank", "num_samples", "total_size")


class Sampling:
    """A sampler as the ranks use it. Calling it gives the indices of one pass."""

    def __init__(self, sampler: Iterable[object], split: Split) -> None:
        self._sampler = _undistributed(sampler) if split.deal else sampler
        self._is_seeded = split.seeded
        self.length = length_of(self._sampler)
        chain = _chain_of(self._sampler)
        kinds = [kind for kind in map(type, chain) if kind not in (list, tuple, range)]
        self.is_users = not all(kind.__module__.startswith("torch.") for kind in kinds)
        # The generator that one of torch's random samplers draws from, unless epochwise gives it a seeded one.
        generators = (getattr(each, "generator", False) for each in chain if not split.seeded)
        usable = (each or torch.default_generator for each in generators if isinstance(each, torch.Generator | None))
        self.generator = next(usable, None)
        self.kept: int | None = None  # how many records a `DistributedSampler` with `drop_last` keeps
        drops = isinstance(sampler, DistributedSampler) and sampler.drop_last and sampler.dataset is not _inner(sampler)
        if split.deal and drops and isinstance(sampler, DistributedSampler) and self.length is not None:
            self.kept = self.length // sampler.num_replicas * sampler.num_replicas

    def __call__(self, order: Order) -> Iterable[object]:
        if self._is_seeded:
            return _seeded_order(self._sampler, order)
        for each in _chain_of(self._sampler) if order.sets_epoch else ():
            set_epoch(each, order.epoch)
        return self._sampler


def samplers_of(loader: object) -> list[object]:
    """A loader's batch sampler and sampler, and those that they wrap."""
    found = (each for name in ("batch_sampler", "sampler") for each in _chain_of(getattr(loader, name, None)))
    return list({id(each): each for each in found}.values())


def _undistributed(sampler: Any) -> Any:
    """The sampler that one process would have used. The records are dealt later, and must not be split twice."""
    # This sampler only splits another sampler, as Ignite's `DistributedProxySampler` does.
    if isinstance(sampler, DistributedSampler) and _inner(sampler) is sampler.dataset:
        return _undistributed(sampler.dataset)
    if isinstance(sampler, DistributedWeightedRandomSampler):
        whole = sampler.num_samples_per_rank == sampler.num_samples
        draws = len(sampler.weights) if whole else sampler.num_samples_per_rank * sampler.num_replicas
        return WeightedRandomSampler(list(sampler.weights), draws)
    if isinstance(sampler, DistributedSampler):
        dataset: Any = sampler.dataset
        if not inherits(sampler, DistributedSampler, "__iter__"):
            size = _unpadded_size(sampler)
            return _copy(sampler, num_replicas=1, rank=0, num_samples=size, total_size=size)
        return RandomSampler(dataset) if sampler.shuffle and len(dataset) else SequentialSampler(dataset)
    if _inner(sampler) is not None:
        return _copy(sampler, sampler=_undistributed(sampler.sampler))
    return sampler


def _unpadded_size(sampler: Any) -> int:
    """The dataset's length, unless the sampler has a size that is not just that length, rounded to fit the ranks."""
    length, ranks = len(sampler.dataset), getattr(sampler, "num_replicas", 1)
    sizes = (getattr(sampler, "total_size", length), getattr(sampler, "num_samples", length // ranks) * ranks)
    return next((size for size in sizes if abs(size - length) >= ranks), length)


def _seeded_order(sampler: Any, order: Order) -> Iterable[object]:
    if inherits(sampler, SequentialSampler, "__iter__"):
        return range(len(sampler))
    whole = inherits(sampler, RandomSampler, "__iter__") and len(sampler) == len(sampler.data_source)
    if whole and not sampler.replacement:
        return permutation(len(sampler), order.seed)
    if type(sampler) in (list, tuple, range):  # It draws nothing, and isolating it would cost time for each index.
        return iter(sampler)
    sampler = _with_generator(sampler, order.seed)
    for each in _chain_of(sampler):
        set_epoch(each, order.epoch)
    if type(sampler).__module__.startswith("torch.") and _inner(sampler) is None:
        return sampler  # One of torch's samplers draws only from its generator, so it needs no isolation.
    return _handing_back(isolated(sampler, order.seeds), sampler)


def _copy(sampler: object, /, **attributes: object) -> object:
    return replaced(sampler, **attributes, **{_ORIGINAL: vars(sampler).get(_ORIGINAL, sampler)})


def _handing_back(indices: Iterator[object], sampler: object) -> Iterator[object]:
    """Give the user's samplers what their copies set as they iterate, such as a count of passes."""
    copies = [vars(each) for each in _chain_of(sampler) if _ORIGINAL in getattr(each, "__dict__", ())]
    at_start = [dict(each) for each in copies]

    def hand_back() -> None:
        for now, before in zip(copies, at_start):
            changed = (name for name in now if name not in before or now[name] is not before[name])
            vars(now[_ORIGINAL]).update({name: now[name] for name in changed if name not in _SET_ON_COPIES})

    for index in indices:
        hand_back()  # The pass may be cut short at any index.
        yield index
    hand_back()


def _chain_of(sampler: object) -> list[object]:
    """A sampler, the one that it wraps, and so on."""
    chain: list[object] = []
    while sampler is not None and not any(sampler is each for each in chain):
        chain.append(sampler)
        sampler = _held_sampler(sampler)
    return chain


def _inner(sampler: object) -> object:
    """The sampler that this one wraps. One that leads back to this one does not count, so that recursion ends."""
    chain = _chain_of(sampler)
    is_ring = bool(chain) and _held_sampler(chain[-1]) is sampler
    return None if is_ring else _held_sampler(sampler)


def _held_sampler(sampler: object) -> object:
    return getattr(sampler, "__dict__", {}).get("sampler")


def _with_generator(sampler: Any, seed: int) -> object:
    if _inner(sampler) is not None:
        sampler = _copy(sampler, sampler=_with_generator(sampler.sampler, seed))
    if isinstance(getattr(sampler, "generator", False), torch.Generator | None):
        return _copy(sampler, generator=torch.Generator().manual_seed(seed))
    return sampler
