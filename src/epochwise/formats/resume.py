"""The files of a checkpoint folder, in the newest format. Each value is in the form that `to_plain` gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

import torch

FORMAT = 4

Settings = dict[str, float | str | None]  # what an optimizer or a scheduler was built with


class Generators(TypedDict):
    """The random generators of one rank."""

    python: object
    numpy: object
    torch: torch.Tensor
    cuda: list[torch.Tensor]
    own_gpu: int | None
    named: dict[str, object]


class StartNote(TypedDict):
    """What a handler of STARTED or EPOCH_STARTED did when its event first fired."""

    ran_an_engine: bool
    numbers: dict[str, float]  # those on the engine's state before it ran
    groups: dict[str, int]  # for each optimizer that it added parameter groups to, how many there were before


class Place(TypedDict, total=False):
    """Where the job stands. A plain loop has the first four keys, and an engine all but the third and fourth."""

    weights: list[int]  # a checksum of each tensor that an inference has run with
    sources: list[dict[str, object]]  # for each presharded rank, what its data must still be like
    position: dict[str, Any]
    seen: list[tuple[int, Sequence[int]]] | None  # the steps that this rank has run, for `gather`
    trainer: Mapping[str, Any]  # the engine's `state_dict`
    is_fetched: bool  # whether the handlers of GET_BATCH_STARTED have run for the next step
    unfired: tuple[str, int]  # an event that has begun to fire, and the number of its handlers that have run
    starts: list[dict[str, dict[str, StartNote]]]  # by rank, event and handler
    metrics: dict[str, Any]  # of all ranks
    own_metrics: dict[str, Any]  # of this rank
    metric_names: list[str]
    incomplete_metrics: list[str]  # those that were saved without the content of records
    by_case: bool  # whether it is the start of an inference whose ranks list their cases
    cases: list[int]  # the mark of each sample that this rank has the results of
    loss: tuple[float, int]  # of those samples


class _OfInference(TypedDict, total=False):
    start: "ResumeFile"  # once an evaluator has finished: the start of its pass, to go back to if the cases change
    carried: "RankFile"  # what rank 0 has taken over from earlier starts, until it has a file of its own


class ResumeFile(_OfInference):
    """`resume.pt`, which rank 0 writes for all ranks."""

    format: int
    id: str
    saves: int  # of this job, in all its starts
    parts: dict[str, object]
    parts_by_rank: list[dict[str, object]]  # the states that differ from those of rank 0, if any do
    shards: str | None  # the folder with the sharded tensors
    settings: dict[str, Settings]  # by part
    generators: list[Generators]
    place: Place


class RankFile(TypedDict):
    """`rank-N.pt`: how far a rank that waits for no other has come since a `ResumeFile`."""

    format: int
    since: str | None  # the id of that file
    ranks: int
    parts: dict[str, object]
    generators: Generators
    place: Place


class Saved(Protocol):
    """A part of the job."""

    @property
    def thing(self) -> object: ...

    @property
    def is_optional(self) -> bool: ...

    def save(self) -> object: ...


@dataclass(frozen=True)
class Job:
    """The job that opens a file. `upgrade` takes from it what a file of an earlier format does not say."""

    rank: int = 0
    parts: Mapping[str, Saved] = field(default_factory=dict)
    generators: Mapping[str, object] = field(default_factory=dict)
    # For each event of an engine, the name of each handler, and whether it holds another engine.
    handlers: Mapping[str, Sequence[tuple[str, bool]]] = field(default_factory=dict)
    # The type of each metric's device: by name for those that ranks pool, and by number for the others.
    metric_devices: Mapping[str | int, str] = field(default_factory=dict)
    config: Mapping[str, object] = field(default_factory=dict)  # what a bundle has built, by id

    @property
    def metric_names(self) -> list[str]:
        return sorted(each for each in self.metric_devices if isinstance(each, str))
