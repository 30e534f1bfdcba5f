"""What a run of `verify` is told, and what it notes."""

import functools
import math
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from epochwise.order.steps import Place
from epochwise.utils.tensors import plain

Sample = tuple[Place, int]  # a record's place in its pass, and the number of the sample among those of the record

LAST_LAYER = "last layer"  # the `kind` of a gradient
PLATEAU = "plateau"  # the `kind` of a score that a scheduler was given
MOST_EPOCHS = 20  # how long the first run waits for a validation
VALIDATES_LATE = "validates late"  # the note that it has waited in vain
UPDATES_UNSEEN = "updates unseen"  # the note that an optimizer has made a step before any training step
_BUCKETS = 251  # A prime, so that it does not line up with the sides of an image.


class Moment(NamedTuple):
    """A training step, or a whole evaluation and the training step before it. It is the same in every run."""

    loader: str
    trains: bool
    epoch: int
    step: int
    repeat: int  # how often this has come before, as in an earlier fold

    def __str__(self) -> str:
        if self.trains:
            return f"step {self.step} of epoch {self.epoch}"
        return f"the validation in epoch {self.epoch}" if self.epoch else "the evaluation"


class Stage(Enum):
    STEPS = "steps"
    RECORDS = "records"
    STATE = "state"
    BATCH = "batch"
    WEIGHTS = "weights"
    BUFFERS = "buffers"
    OUTPUT = "output"
    GRADIENT = "gradient"
    SETTING = "setting"
    SCORE = "score"


@dataclass(frozen=True)
class Counted:
    """The script has asked how many steps an epoch has."""

    records: int | None
    steps: int | None
    is_stock: bool  # whether it has asked torch's loader, and not epochwise


@dataclass(frozen=True)
class Orders:
    steps: int  # in an epoch
    most_ranks: int  # The batches are cut so that this many ranks can share them.
    gradients: Path  # The first run writes its gradients here, and the others train with them.
    fewest: int = 1  # records in a step
    batch_sizes: dict[str, int] = field(default_factory=dict)  # those that the script has chosen in the first run
    lengths: frozenset[Counted] = frozenset()  # those that the script was told in the first run
    moments: frozenset[Moment] | None = None  # those of the first run, or None in that run
    kill_at: tuple[Moment, int] | None = None  # with the number of the step


@dataclass(frozen=True)
class Opened:
    loader: str
    batch_size: int  # as the script has chosen it
    obstacle: str | None  # why the steps of this data cannot be the same on another number of ranks


@dataclass(frozen=True)
class Begun:
    """One rank's part of a step."""

    moment: Moment
    rank: int
    number: int
    records: dict[Sample, str]  # with each record's name
    counts: tuple[int, ...]
    seed: int
    own_collate: str | None  # the name of the user's `collate_fn`
    is_last: bool


@dataclass(frozen=True)
class Measured:
    moment: Moment
    rank: int
    stage: Stage
    name: str
    call: int
    samples: tuple[Sample, ...]  # those that the value belongs to, or none if it is the same on all ranks
    shape: tuple[int, ...]
    sketch: np.ndarray
    kind: str = ""  # what sort of layer or variable it is
    precision: str = ""  # the dtype that it was computed in
    on_gpu: bool = False


class Traced(NamedTuple):
    """A transform's call for the record with this seed, with checksums of what went in and came out."""

    seed: int
    transform: str | None  # None stands for the dataset as a whole.
    given: int
    result: int


@dataclass(frozen=True)
class OverTheBatch:
    """A loss that is no mean over samples has been computed on one rank's samples alone."""

    loss: str


@dataclass(frozen=True)
class Autocast:
    """The script has turned autocast on. A layer's output need not show that."""

    precision: str


def sketches(tensor: torch.Tensor, rows: int = 1) -> np.ndarray:
    """A few numbers for each row, which are about as far from another row's as the two rows are from each other.

    Each is a randomly weighted sum, and every element is in one of them. So a single changed voxel shows too.
    """
    values = plain(tensor.detach()).to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values.reshape(rows, values.numel() // rows)
    values = values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(math.pi, math.e, -math.e)
    if (size := values.shape[1]) > _BUCKETS:
        values = torch.nn.functional.pad(values, (0, -size % _BUCKETS)).reshape(rows, -1, _BUCKETS)
        values = (values * _weights(values.shape[1]).to(values.device)).sum(1)
    return values.cpu().numpy().astype(np.float64)


@functools.lru_cache(64)
def _weights(count: int) -> torch.Tensor:
    random = np.random.default_rng(0)
    return torch.from_numpy((random.uniform(0.5, 1.5, (count, 1)) * random.choice([-1, 1], (count, 1))).astype("f4"))
