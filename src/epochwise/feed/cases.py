"""The cases of an inference, each as a number that shows neither its name nor its content."""

from collections import Counter

from epochwise.cache.keys.describe import Describer, Undescribable, digest
from epochwise.cache.keys.files import file_stamps
from epochwise.feed.feed import DataFeed
from epochwise.feed.run import pass_config
from epochwise.order.position import Position
from epochwise.sources.samplers import samplers_of
from epochwise.sources.scanned import Scanned
from epochwise.sources.spec import spec_of
from epochwise.utils.messages import collecting
from epochwise.utils.walk import length_of

Marks = dict[int, int]  # for each index of the dataset, in the order of the pass, the number that stands for its case


def marks_of(feed: DataFeed, position: Position, *, with_files: bool) -> Marks | None:
    """The cases of the pass at `position`, or None if the data does not show them before they load."""
    data, options = feed.fetcher.data, feed.options
    config = pass_config(options, position, "free")
    if feed.epoch_length or options.epoch_length or options.restart or not config.split.shared:
        return None
    with collecting([]):  # The pass gives the same warnings.
        spec = spec_of(data, config, lambda load: load)
    source = spec.source
    if not isinstance(source, Scanned) or not source.indexed or source.record is None or source.hidden:
        return None
    takes_all_once = spec.repeats == 1 and not source.drop_last and source.kept is None
    takes_all_once &= not any(getattr(each, "replacement", False) for each in samplers_of(data))
    if source.users_order or source.grouped or not spec.batched or not takes_all_once:
        return None
    indices: list[int] = list(source.scan(config.order))  # type: ignore[arg-type]
    if sorted(indices) != list(range(length_of(source.load) or 0)):
        return None
    marks, seen = {}, Counter[bytes]()
    try:
        for index in sorted(indices):
            record = source.record(index)
            # A mark changes with its record, and with the size or time of a file that the record names.
            stamps = [each[1:] for each in file_stamps(record, lasting=True)] if with_files else []
            identity = record if options.key is None or isinstance(record, int) else options.key(record)
            name = digest(Describer().text((identity, stamps)))
            seen[name] += 1  # A record that is listed twice runs twice.
            marks[index] = int.from_bytes(digest(f"{name.hex()} {seen[name]}")[:8], "little") >> 1
    except (Undescribable, RecursionError):
        return None
    return {int(index): marks[index] for index in indices}
