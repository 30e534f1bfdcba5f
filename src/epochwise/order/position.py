"""How far training has come, in a form that any number of ranks can resume from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from epochwise.order.shards import ShardProgress

FORMAT = 3
KEY = "epochwise"  # under which a state dict holds the position

Facts = dict[str, object]  # by a name that messages can show


@dataclass
class PassPosition:
    """Progress through one pass over the data."""

    number: int = 0
    done: bool = True
    steps: int = 0  # batches consumed
    repeats: int = 0  # times that the next batch has already run, for a loader that repeats batches
    taken: int = 0  # records taken from the front of the shuffled source
    fingerprint: int = 0  # of those records
    source: Facts = field(default_factory=dict)  # what must be unchanged to go on with this pass
    layout: Facts = field(default_factory=dict)  # the same, where a position is a count of steps
    sampler_state: str | None = None  # the generator of a sampler that epochwise did not seed
    shards: ShardProgress = field(default_factory=ShardProgress)

    @property
    def begun(self) -> bool:
        return self.steps > 0 or self.repeats > 0


@dataclass(frozen=True)
class OwnProgress:
    """Marks a position inside an epoch whose ranks go at their own pace. It is true of one rank only."""

    rank: int
    ranks: int
    common: "Position"  # where all ranks last stood together, and from where any other rank must go on


@dataclass
class Position:
    """The same on every rank, so that one rank alone can save it. If it is not, `own` says so."""

    seed: int | None = None
    run: int = 0  # how often this trainer has started again from epoch 1
    epoch: int = 0
    epoch_done: bool = True  # its EPOCH_COMPLETED has been fired
    epoch_length: int | None = None  # only if the user set one
    iteration: int = 0
    steps: int = 0  # this and the next two count within the epoch
    records: int = 0
    fillers: int = 0
    skipped: list[str] = field(default_factory=list)  # this epoch's records that failed to load
    rank_seeds: bool = True  # in format 1, ranks with data of their own all had one seed for their order
    seeds_by_names: bool = False  # Up to format 2, names in presharded data's code could give all ranks one seed.
    own: OwnProgress | None = None
    shard_sizes: dict[int, int] = field(default_factory=dict)  # learned from the last whole pass
    current: PassPosition = field(default_factory=PassPosition)

    def begin_epoch(self, epoch: int, iteration: int) -> None:
        self.epoch, self.epoch_done, self.iteration = epoch, False, iteration
        self.steps, self.records, self.fillers, self.skipped = 0, 0, 0, []
        self.own = None

    def to_plain(self) -> dict[str, Any]:
        """A copy made of the types that `torch.load(weights_only=True)` accepts."""
        current = vars(self.current) | {"shards": self.current.shards.to_plain()}
        # The text for a skipped record shows its name, which does not belong in a checkpoint. The log has it.
        skipped = ["a record that failed before the resume, which that job's log names"] * len(self.skipped)
        copies = {"shard_sizes": dict(self.shard_sizes), "skipped": skipped, "current": current}
        own = None if self.own is None or self.epoch_done else vars(self.own) | {"common": self.own.common.to_plain()}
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
