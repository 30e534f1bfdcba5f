"""The position as it is stored in a state dict."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from epochwise.order.position import OwnProgress, PassPosition, Position
from epochwise.order.shards import ShardProgress

FORMAT = 3


def write_position(position: Position) -> dict[str, Any]:
    """A copy made of the types that `torch.load(weights_only=True)` accepts."""
    current = vars(position.current) | {"shards": position.current.shards.to_plain()}
    # The text for a skipped record shows its name, which does not belong in a checkpoint. The log has it.
    skipped = ["a record that failed before the resume, which that job's log names"] * len(position.skipped)
    copies = {"shard_sizes": dict(position.shard_sizes), "skipped": skipped, "current": current}
    own = None
    if position.own is not None and not position.epoch_done:
        own = vars(position.own) | {"common": write_position(position.own.common)}
    return {"format": FORMAT, **vars(position), **copies, "own": own}


def read_position(stored: Mapping[str, Any]) -> Position:
    """Reverse `write_position`, for a position of any format."""
    fields = upgrade_position(stored)
    with _damage_named():
        del fields["format"]
        shards = ShardProgress.from_plain(fields["current"]["shards"])
        fields["current"] = PassPosition(**{**fields["current"], "shards": shards})
        fields["skipped"] = list(fields["skipped"])
        if own := fields["own"]:
            fields["own"] = OwnProgress(own["rank"], own["ranks"], read_position(own["common"]))
        return Position(**fields)


def upgrade_position(stored: Mapping[str, Any]) -> dict[str, Any]:
    with _damage_named():
        version = stored["format"]
        if version > FORMAT:
            raise ValueError(
                f"This checkpoint's position has format {version}, but this epochwise reads up to format "
                f"{FORMAT}. Upgrade epochwise."
            )
        gained = {"skipped": [], "own": None, "rank_seeds": version > 1, "seeds_by_names": version < 3}
        return {**gained, **stored, "format": FORMAT}


@contextlib.contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"This checkpoint's 'epochwise' entry is damaged ({error!r}). Load another checkpoint, or delete "
            "the entry to start the epoch again."
        ) from error
