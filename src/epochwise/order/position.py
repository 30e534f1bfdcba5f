"""How far training has come, in a form that any number of ranks can resume from."""

from dataclasses import dataclass, field

from epochwise.order.shards import ShardProgress

KEY = "epochwise"  # the key of the position in a state dict

Facts = dict[str, object]  # Properties of the data, such as its length. Error messages show the keys.
LossSum = tuple[float, int]  # the sum of the samples' losses, and their number


@dataclass
class PassPosition:
    """Progress through one pass over the data."""

    number: int = 0
    done: bool = True
    steps: int = 0  # batches consumed
    repeats: int = 0  # times that the next batch has already run, for a loader that repeats batches
    taken: int = 0  # records taken from the front of the shuffled source
    fingerprint: int = 0  # of the records that have been taken
    source: Facts = field(default_factory=dict)  # Facts about the source that must be unchanged to resume this pass.
    # Facts about the layout that must be unchanged too, for a source whose position is a count of steps.
    layout: Facts = field(default_factory=dict)
    sampler_state: str | None = None  # the state of the sampler's generator, if epochwise did not seed it
    shards: ShardProgress = field(default_factory=ShardProgress)
    users_epoch: int | None = None  # what the user has given to `set_epoch` of the sampler or the iterable
    order_number: int | None = None  # what the order is seeded with, if the user's `set_epoch` has chosen that
    # The ranks, workers and batch size that have read all of this pass so far, if its order depends on them.
    readers: str | None = None
    left_out: tuple[int, ...] = ()  # the indices of the cases that an inference had done before this pass began

    @property
    def begun(self) -> bool:
        return self.steps > 0 or self.repeats > 0


@dataclass(frozen=True)
class Seeding:
    """What a job has seen of how its script seeds the data. Each field is set once, and is None until then."""

    # What presharded ranks share a seed for: fields of `Seeds`, and "shuffle" for the shuffles of epochwise itself.
    shared: tuple[str, ...] | None = None
    offset: int | None = None  # from a pass's number to its epoch, as the user's `set_epoch` began to count
    upgraded_from: int | None = None  # the format of a position that left `shared` open, for `formats/old_seeds.py`
    shift: int | None = None  # from the number that the user gives a `DistributedSampler` to that of the order


@dataclass(frozen=True)
class OwnProgress:
    """Marks a mid-epoch position that holds for one rank only, because the ranks are not in lockstep."""

    rank: int
    ranks: int
    common: "Position"  # The last position that all ranks shared. Any other rank resumes from there.


@dataclass
class Position:
    """How far a job has come. It is the same on every rank, so one rank can save it, unless `own` is set."""

    seed: int | None = None
    run: int = 0  # how often this trainer has started again from epoch 1
    epoch: int = 0
    epoch_done: bool = True  # whether EPOCH_COMPLETED has been fired for `epoch`
    epoch_length: int | None = None  # only if the user set one
    iteration: int = 0
    steps: int = 0  # `steps`, `records` and `fillers` count within the epoch
    records: int = 0
    fillers: int = 0
    skipped: list[str] = field(default_factory=list)  # this epoch's records that failed to load
    loss: LossSum = (0.0, 0)  # of this epoch when the position was saved. `Progress.loss` goes on from it.
    seeding: Seeding = Seeding()
    # For each epoch whose pass was not simply numbered like it: that pass's `number`, `users_epoch` and `order_number`.
    numbering: dict[int, tuple[int, int | None, int | None]] = field(default_factory=dict)
    own: OwnProgress | None = None
    shard_sizes: dict[int, int] = field(default_factory=dict)  # learned from the last whole pass
    current: PassPosition = field(default_factory=PassPosition)

    def begin_epoch(self, epoch: int, iteration: int) -> None:
        self.epoch = epoch
        self.epoch_done = False
        self.iteration = iteration
        self.steps = self.records = self.fillers = 0
        self.skipped = []
        self.loss = (0.0, 0)
        self.own = None
