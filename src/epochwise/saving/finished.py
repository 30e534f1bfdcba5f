"""Compares the data of a job that is finished with this job's, as no step will run that could notice a difference."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from epochwise.feed.feed import DataFeed
from epochwise.feed.run import pass_config
from epochwise.sources.holdings import holdings_of
from epochwise.sources.protocol import PassConfig, Source
from epochwise.utils.generators import globals_kept
from epochwise.utils.messages import warn


def data_mark(feed: DataFeed, data: Any, uneven: str) -> str | None:
    """For a dataset that does not show its records, a checksum of what it holds. Take it before the first step."""
    source, _ = _opened(feed, data, uneven)
    if not source.hides_records:
        return None
    holdings = holdings_of(getattr(source, "unknown", None))
    return (holdings.records or holdings.state or b"").hex()


def warn_of_other_data(feed: DataFeed, data: Any, uneven: str, folder: Path, marks: tuple[Any, Any]) -> None:
    """Warn if the finished job whose position `feed` has loaded had other data.

    `marks` are that job's `data_mark` and this job's. This is not a collective, and it loads no record.
    """
    if difference := _difference(feed, data, uneven, marks):
        warn(
            f"{folder} holds a job that is finished, so no step will run and its weights stand. But that job had "
            f"other data: {difference}. To train on this data, as for another fold, give it a directory of its own."
        )


def _difference(feed: DataFeed, data: Any, uneven: str, marks: tuple[Any, Any]) -> str | None:
    last = feed.position.current
    source, config = _opened(feed, data, uneven)
    facts = source.facts(config)
    for name, before in last.source.items():
        if before != facts.get(name):
            return f"the {name} was {before}, and now it is {facts.get(name)}"
    if None not in marks and marks[0] != marks[1]:
        return "its dataset held other values"
    is_repeatable = source.dealt_first and source.has_cheap_keys and getattr(source, "iterator", None) is None
    if not (is_repeatable and config.shared and last.taken):
        return None
    with globals_kept():
        replayed = source.open(replace(config, start=last), 0).replayed
    if replayed not in (None, (last.taken, last.fingerprint)):
        return f"the {last.taken} records of its last pass are not the ones that this data gives"
    return None


def _opened(feed: DataFeed, data: Any, uneven: str) -> tuple[Source, PassConfig]:
    config = pass_config(feed.options, feed.position, uneven)
    spec = feed.opener.spec(data, config, feed.options)
    return spec.source, spec.configure(config)
