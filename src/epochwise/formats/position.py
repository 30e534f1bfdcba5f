"""The position as it is stored in a state dict."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from epochwise.order.position import OwnProgress, PassPosition, Position, Seeding
from epochwise.order.seeds import Seeds
from epochwise.order.shards import ShardProgress

FORMAT = 4


def write_position(position: Position) -> dict[str, Any]:
    """A copy made of the types that `torch.load(weights_only=True)` accepts."""
    current = vars(position.current) | {"shards": position.current.shards.to_plain()}
    # The text for a skipped record shows its name, which does not belong in a checkpoint. The log has it.
    skipped = ["a record that failed before the resume, which that job's log names"] * len(position.skipped)
    copies: dict[str, object] = {"shard_sizes": dict(position.shard_sizes), "skipped": skipped, "current": current}
    copies |= {"numbering": {**position.numbering}}
    own = None
    if position.own is not None and not position.epoch_done:
        own = vars(position.own) | {"common": write_position(position.own.common)}
    return {"format": FORMAT, **vars(position), **copies, "own": own, "seeding": dict(vars(position.seeding))}


def read_position(stored: Mapping[str, Any]) -> Position:
    """Reverse `write_position`, for a position of any format."""
    fields = _upgraded(stored)
    with _damage_named():
        del fields["format"]
        shards = ShardProgress.from_plain(fields["current"]["shards"])
        fields["current"] = PassPosition(**{**fields["current"], "shards": shards})
        fields["skipped"] = list(fields["skipped"])
        # If the losses of the earlier steps were not saved, the mean of this epoch is unknown.
        fields.setdefault("loss", (math.nan if fields["steps"] else 0.0, 0))
        fields["seeding"] = Seeding(**fields["seeding"])
        if own := fields["own"]:
            fields["own"] = OwnProgress(own["rank"], own["ranks"], read_position(own["common"]))
        return Position(**fields)


def _upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    with _damage_named():
        version = stored["format"]
        if version > FORMAT:
            raise ValueError(
                f"This checkpoint's position has format {version}, but this epochwise reads up to format "
                f"{FORMAT}. Upgrade epochwise."
            )
        if version == FORMAT:
            return dict(stored)
        fields = {"skipped": [], "own": None, **stored, "format": FORMAT}
        rank_seeds, by_names = fields.pop("rank_seeds", version > 1), fields.pop("seeds_by_names", version < 3)
        shared = _shared_seeds(fields["current"], rank_seeds=rank_seeds, by_names=by_names)
        # These formats numbered the passes without regard to the user's `set_epoch`.
        return fields | {"seeding": {"shared": shared, "offset": 0, "shift": None, "upgraded_from": version}}


def _shared_seeds(current: Mapping[str, Any], *, rank_seeds: bool, by_names: bool) -> tuple[str, ...] | None:
    """What presharded ranks shared a seed for, or None if the position does not say.

    In format 1 they shared all seeds. In format 2 names in the data's code decided, and in format 3 trial reads, which
    were not made for shards. Neither stored the outcome.
    """
    if not rank_seeds:
        return (*Seeds._fields, "shuffle")
    return () if not by_names and current["source"].get("kind of source") in ("sharded", "sharded in lanes") else None


@contextlib.contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"This checkpoint's 'epochwise' entry is damaged ({error!r}). Load another checkpoint, or delete "
            "the entry to start the epoch again."
        ) from error
