"""How far training has come, in a form that any number of ranks can resume from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from epochwise.order.shards import ShardProgress

FORMAT = 3
KEY = "epochwise"  # the key of the position in a state dict

Facts = dict[str, object]  # Properties of the data, such as its length. Error messages show the keys.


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

    @property
    def begun(self) -> bool:
        return self.steps > 0 or self.repeats > 0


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
    # Whether presharded ranks may each shuffle with a seed of their own. In format 1, they all shared one seed.
    rank_seeds: bool = True
    # Up to format 2, all presharded ranks shared one seed if the dataset's code named the rank or the world size.
    seeds_by_names: bool = False
    own: OwnProgress | None = None
    shard_sizes: dict[int, int] = field(default_factory=dict)  # learned from the last whole pass
    current: PassPosition = field(default_factory=PassPosition)

    def begin_epoch(self, epoch: int, iteration: int) -> None:
        self.epoch = epoch
        self.epoch_done = False
        self.iteration = iteration
        self.steps = self.records = self.fillers = 0
        self.skipped = []
        self.own = None

    def to_plain(self) -> dict[str, Any]:
        """A copy made of the types that `torch.load(weights_only=True)` accepts."""
        current = vars(self.current) | {"shards": self.current.shards.to_plain()}
        # The text for a skipped record shows its name, which does not belong in a checkpoint. The log has it.
        skipped = ["a record that failed before the resume, which that job's log names"] * len(self.skipped)
        copies = {"shard_sizes": dict(self.shard_sizes), "skipped": skipped, "current": current}
        own = None
        if self.own is not None and not self.epoch_done:
            own = vars(self.own) | {"common": self.own.common.to_plain()}
        return {"format": FORMAT, **vars(self), **copies, "own": own}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Position":
        try:
            fields = dict(plain)
            version = fields.pop("format")
            if version > FORMAT:
                raise ValueError(
                    f"This checkpoint's position has format {version}, but this epochwise reads up to format "
                    f"{FORMAT}. Upgrade epochwise."
                )
            current = dict(fields["current"])
            current["shards"] = ShardProgress.from_plain(current["shards"])
            fields["current"] = PassPosition(**current)
            fields["skipped"] = list(fields.get("skipped", ()))
            if own := fields.get("own"):
                fields["own"] = OwnProgress(own["rank"], own["ranks"], cls.from_plain(own["common"]))
            return cls(**{"rank_seeds": version > 1, "seeds_by_names": version < 3} | fields)
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"This checkpoint's 'epochwise' entry is damaged ({error!r}). Load another checkpoint, or delete "
                "the entry to start the epoch again."
            ) from error
