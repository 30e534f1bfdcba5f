"""Decides whether presharded ranks may each shuffle with a seed of their own.

Usually they should, because ranks that draw at random from the same data would all draw the same records from a common
seed. But data that shuffles first and takes its rank's part afterwards is complete only under a common seed. To tell
the two apart, each rank gathers `Evidence`, and all ranks draw one conclusion from the evidence of all.
"""

import os
import queue
import re
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from epochwise.cache.keys.describe import Fingerprinter
from epochwise.order.position import PassPosition
from epochwise.order.seeds import derive
from epochwise.sources.protocol import PassConfig, Source
from epochwise.sources.samplers import chain_of
from epochwise.sources.survey import Survey
from epochwise.utils.code import closure_values, functions_of, global_values, mentions
from epochwise.utils.distributed import has_group
from epochwise.utils.forked import in_a_copy
from epochwise.utils.generators import seed_globals
from epochwise.utils.messages import warn
from epochwise.utils.walk import parts_in, reachable

_WORLD = re.compile(r"world|replicas|nproc|^(num_|n_)?ranks$", re.IGNORECASE)
_USED_UP_BY_READING = (Iterator, queue.Queue, queue.SimpleQueue, Connection, socket.socket)
_CHEAP_KEYS, _LOADED_ITEMS = 1024, 4
_SAMPLED = 64

Exchange = Callable[["Evidence"], list["Evidence"]]  # It takes this rank's value, and gives those of all ranks.


@dataclass
class Contents:
    """What one rank's data holds before it runs."""

    rank_places: set[int]  # Which of the data's integers, counted in the order of the walk, equal the rank.
    world_size: bool  # Whether one of those integers equals the number of ranks.
    records: set[str]  # A sample of the data's longest list.


@dataclass
class Trial:
    """The start of one rank's pass under one seed."""

    survey: Survey
    asked_world_size: bool


@dataclass
class Evidence:
    draws: bool  # The user's code takes part in making the order.
    distributed_sampler: bool
    named: bool
    contents: Contents
    trials: list[Trial] = field(default_factory=list)  # Two under one seed, and one under another.


def names_the_world(data: object) -> bool:
    """Guess from the names in its code whether data splits itself by rank. Format 2 chose its seeds by this guess."""
    return any(mentions(thing, _WORLD) for thing in reachable(_roots(data)))


def may_have_own_order(data: object, source: Source, config: PassConfig, exchange: Exchange) -> bool:
    """Whether each rank may have a seed of its own. This is a collective."""
    everyone = exchange(evidence_at_rest(data, source, config))
    if needs_trials(everyone):
        everyone = exchange(with_trials(everyone[config.rank], data, source, config))
    return conclude(everyone)


def evidence_at_rest(data: object, source: Source, config: PassConfig) -> Evidence:
    samplers = [each for name in ("batch_sampler", "sampler") for each in chain_of(getattr(data, name, None))]
    distributed = any(isinstance(each, DistributedSampler) for each in samplers)
    return Evidence(source.order_is_users, distributed, names_the_world(data), _contents(data, config))


def needs_trials(everyone: list[Evidence]) -> bool:
    if any(each.distributed_sampler for each in everyone) or not any(each.draws for each in everyone):
        return False
    return _hold_their_rank(everyone) or not _hold_other_records(everyone)


def with_trials(evidence: Evidence, data: object, source: Source, config: PassConfig) -> Evidence:
    """Add trials to the evidence. Each runs in a forked copy, as data may shuffle in place or count its passes."""
    if any(map(_is_used_up_by_reading, reachable(_roots(data)))):
        return evidence
    common = replace(config, start=PassPosition(1), rank_seeds=False)
    trials = []
    for seed in (0, 0, 1):  # The seeds are fixed, so that every pass and every resume comes to the same conclusion.
        trial = in_a_copy(lambda seed=seed: _try(source, replace(common, seed=seed)))  # type: ignore[misc]
        if trial is None:
            return evidence
        trials.append(trial)
    return replace(evidence, trials=trials)


def conclude(everyone: list[Evidence]) -> bool:
    """Whether each rank may have its own seed. If either answer would do, data that knows of the ranks shares one."""
    if any(each.distributed_sampler for each in everyone):
        return False
    if not needs_trials(everyone):
        return True
    if not all(each.trials for each in everyone):
        return _without_trials(everyone)
    first, again, other = ([each.trials[turn].survey for each in everyone] for turn in range(3))
    odd, agreeing = _compare(first)
    if agreeing and not odd:
        return True  # Under a common seed, all ranks would have the same records.
    holds_both = _hold_their_rank(everyone) and all(each.contents.world_size for each in everyone)
    if holds_both or any(each.trials[0].asked_world_size for each in everyone):
        return False
    # What differs between two trials with one seed is noise, and says nothing about which records a rank has.
    telling = [
        path for path in odd if all(one.start()[path] == two.start().get(path) for one, two in zip(first, again))
    ]
    if not telling or any(all(_ignores_seed(one, two, path) for one, two in zip(first, other)) for path in telling):
        return True
    # Arrays that differ under the same ids are the same records, augmented by a generator of each rank's own.
    same_ids = any(first[0].fields[path].identifies for path in agreeing)
    return same_ids and all(first[0].fields[path].kind == "array" for path in telling)


def _without_trials(everyone: list[Evidence]) -> bool:
    if not any(each.named for each in everyone):
        return True
    warn(
        "This presharded data cannot be tried out ahead of its pass, and it seems to use the number of ranks, so all "
        "ranks get the same seed. If they hold the same data and draw from it at random, they draw the same records: "
        "then give the dataset a generator of its own, seeded by the rank."
    )
    return False


def _compare(surveys: list[Survey]) -> tuple[list[str], list[str]]:
    """The fields in which ranks differ, and those in which they agree.

    Constant fields identify nothing, and are left out.
    """
    count = min(each.count for each in surveys)
    starts = [each.start(count) for each in surveys]
    shared = [path for path in starts[0] if all(path in each for each in starts)]
    varying = [path for path in shared if count == 1 or any(len(set(each[path])) > 1 for each in starts)]
    agreeing = [path for path in varying if all(each[path] == starts[0][path] for each in starts)]
    # The same files may lie in another folder on each machine.
    odd = [path for path in varying if path not in agreeing and f"{path} (file)" not in agreeing]
    return odd, agreeing


def _ignores_seed(one: Survey, other: Survey, path: str) -> bool:
    """Whether a rank has the same records under two seeds."""
    if path not in one.fields or path not in other.fields:
        return False
    if one.complete and other.complete:
        return one.fields[path].unordered == other.fields[path].unordered
    return one.fields[path].identifies and one.fields[path].ordered == other.fields[path].ordered


def _hold_their_rank(everyone: list[Evidence]) -> bool:
    return bool(set.intersection(*(each.contents.rank_places for each in everyone)))


def _hold_other_records(everyone: list[Evidence]) -> bool:
    """Whether the data was split before it was handed over."""
    samples = [each.contents.records for each in everyone]
    return all(samples) and len(set.union(*samples)) == sum(map(len, samples))


def _try(source: Source, config: PassConfig) -> Trial:
    asked = False
    world_size = getattr(dist.get_world_size, "__code__", None)
    collective = getattr(dist.all_reduce, "__code__", None)  # All collectives share the code of this one wrapper.
    environment = type(os.environ).__getitem__.__code__

    def notice(frame: FrameType, event: str, result: object) -> None:
        nonlocal asked
        if event != "call":
            return
        if frame.f_code is collective:
            os._exit(0)  # A forked copy cannot talk to the other ranks, so the trial ends without a result.
        reads_variable = frame.f_code is environment and frame.f_locals.get("key") == "WORLD_SIZE"
        asked = asked or reads_variable or frame.f_code is world_size

    most = _CHEAP_KEYS if source.has_cheap_keys else _LOADED_ITEMS
    # Seed these too, because a Stream's function draws from them as the user left them.
    seed_globals(config.order_seed)
    sys.setprofile(notice)
    survey = Survey.of(source.keys(config), most)
    sys.setprofile(None)
    return Trial(replace(survey, complete=survey.count < most), asked)


def _roots(data: object) -> list[object]:
    return [data, *(getattr(data, name, None) for name in ("dataset", "sampler", "batch_sampler"))]


def _is_used_up_by_reading(thing: object) -> bool:
    """Whether a copy of the process might take records away from the real one."""
    if isinstance(thing, DataLoader):
        return vars(thing).get("_iterator") is not None  # Its persistent workers are running.
    return isinstance(thing, _USED_UP_BY_READING) and thing not in (sys.stdout, sys.stderr)


def _contents(data: object, config: PassConfig) -> Contents:
    things = list(reachable(_roots(data)))
    methods = [function for thing in things for function in functions_of(thing)]
    values = [value for thing in things if not isinstance(thing, list | tuple) for value in parts_in(thing)]
    values += [value for each in methods for value in (global_values(each) | closure_values(each)).values()]
    ranks = (config.rank, dist.get_rank() if has_group() else config.rank)
    numbers = [value for value in values if type(value) is int]
    places = {place for place, number in enumerate(numbers) if number in ranks}
    lists = [value for value in values if isinstance(value, list | tuple | range) or _is_array(value)]
    return Contents(places, config.ranks in numbers, _sample(max(lists, key=len, default=())))


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0


def _sample(records: Any) -> set[str]:
    """A sample that is the same for the same records in any order and in any folder.

    It is empty for a list of only a few numbers, which may be settings and not records.
    """
    if not all(isinstance(each, str | os.PathLike | dict) for each in records[:_SAMPLED]) and len(records) < 4:
        return set()
    texts: Iterable[str] = (Fingerprinter().text(_without_folders(each)) for each in records[:100_000])
    return set(sorted(texts, key=derive)[:_SAMPLED])


def _without_folders(record: object) -> object:
    if isinstance(record, dict):
        return [os.path.basename(each) if isinstance(each, str | os.PathLike) else each for each in record.values()]
    return os.path.basename(record) if isinstance(record, str | os.PathLike) else record
