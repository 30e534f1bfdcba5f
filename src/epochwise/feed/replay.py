"""Loads the batch of one step again. It talks to no other rank, and moves no position."""

import contextlib
from dataclasses import replace

from epochwise.feed.feed import DataFeed
from epochwise.feed.run import pass_config
from epochwise.feed.sameness import with_rank_seeds
from epochwise.order.position import PassPosition, Position
from epochwise.sources.epochs import epoch_for_a_while, hears_epochs
from epochwise.sources.samplers import samplers_of
from epochwise.sources.scanned import Scanned
from epochwise.utils.messages import EpochwiseError, collecting

NEEDS_INDEX = (
    "needs data with an index, such as a map-style dataset or a Stream over a list, but this loader's records can only "
    "be read in turn. Put a name into each record, and log the names of each batch."
)


def replayed(feed: DataFeed, uneven: str, seed: int, epoch: int, step: int) -> object:
    """This rank's batch, or None if it has no record in that step."""
    data, now = feed.fetcher.data, replace(feed.position, seed=seed)
    config = pass_config(feed.options, now, uneven)
    with collecting([]):  # A pass gives the same warnings.
        spec = feed.opener.spec(data, config, feed.options)
    source = spec.source
    if not isinstance(source, Scanned) or not source.indexed or source.length is None:
        raise EpochwiseError(f"replay {NEEDS_INDEX}")
    listeners = hears_epochs(data, samplers_of(data))
    if (listeners and now.seeding.offset is None) or (config.split.presharded and now.seeding.shared is None):
        raise EpochwiseError(
            "replay must know how the job has numbered and seeded its epochs, but this loader has been through none, "
            "and its data has set_epoch or is presharded. Call resume or load_state_dict first."
        )
    layout = source.layout(config.split)
    keys = source.length if source.kept is None else source.kept
    in_pass = replace(layout, rank=0).steps(keys) * spec.repeats
    length = feed.options.epoch_length or feed.epoch_length
    if config.split.presharded and length:
        raise EpochwiseError(
            "replay must know which pass a step is in, but with presharded=True and epoch_length that depends on the "
            "data of the other ranks. Log step_records, and load those records yourself."
        )
    if config.split.presharded and step > in_pass:  # Another rank may have had more steps.
        return None
    if step > (length or in_pass) or not in_pass:
        raise ValueError(f"step must be at most {in_pass and (length or in_pass)}, the steps of an epoch, got {step}.")
    passes, at = divmod((epoch - 1) * length + step - 1, in_pass) if length else (epoch - 1, step - 1)
    start = _start_of(now, passes + 1) if not length else PassPosition(passes + 1, done=False)
    start.steps = at // spec.repeats
    start.taken = start.steps * layout.step_size
    wanted = pass_config(feed.options, replace(now, current=start), uneven)
    # The scan ends with this step, so that no worker loads ahead.
    source = replace(source, kept=min(keys, start.taken + layout.step_size))
    options = spec.options | {"persistent_workers": False}
    spec = replace(spec, source=source, workers=min(spec.workers, 1), options=options)
    if config.split.presharded:
        wanted = with_rank_seeds(spec, wanted, now.seeding.shared or ())
    with (
        epoch_for_a_while(listeners, wanted.order.epoch, config.order.epoch),
        contextlib.closing(feed.opener.read(spec, wanted)) as batches,
    ):
        batch = next(batches, None)
    return batch.data if batch is not None and batch.loaded else None


def _start_of(position: Position, epoch: int) -> PassPosition:
    number, users_epoch, order_number = position.numbering.get(epoch, (epoch, None, None))
    return PassPosition(number, done=False, users_epoch=users_epoch, order_number=order_number)
