"""The vote that closes an epoch, and `state.data_report`."""

import logging
from dataclasses import dataclass
from typing import Any

from epochwise.basics.messages import EpochwiseError, Once, warn
from epochwise.host.feed import Feed
from epochwise.host.passes import Tally, compare_ranks, compare_samples
from epochwise.host.roles import Role
from epochwise.ranks.lockstep import order_differs
from epochwise.ranks.vote import Vote

_NOTABLE_WAIT_SECONDS = 0.1


@dataclass
class Account:
    """What one rank says at the end of an epoch."""

    tally: Tally
    records: int
    steps: int
    fillers: int
    wish: int
    metrics: list[str]
    whole: bool  # it was not cut short
    facts: dict[str, Any] | None  # of the source, if the ranks share it
    fingerprint: int
    sample: str | None


def close_epoch(feed: Feed, vote: Vote, role: Role, *, wish: int, metrics: list[str]) -> list[Account]:
    feed.take_counts()
    position, latest = feed.position, feed.latest
    shared = latest is not None and latest.plan.deal
    accounts: list[Account] = vote.exchange(
        Account(
            feed.tally,
            position.records,
            position.steps,
            position.fillers,
            wish,
            metrics,
            whole=not wish and feed.epoch_is_over(),
            facts=latest.shared_facts if latest and shared else None,
            fingerprint=position.current.fingerprint,
            sample=latest.reading.sample if latest and shared and latest.plan.key is None else None,
        )
    )
    if latest is not None and shared and all(each.facts is not None for each in accounts):
        if role.uneven == "free":  # in lockstep, each step has been checked before it ran
            compare_ranks([each.facts or {} for each in accounts], vote, by_shards=latest.by_shards)
            odd_ones = [rank for rank, each in enumerate(accounts) if each.fingerprint != accounts[0].fingerprint]
            if odd_ones and all(each.whole for each in accounts):
                raise order_differs(vote, odd_ones, "in this pass")
        compare_samples([each.sample for each in accounts], type(latest.recipe.source.dataset).__name__)
    return accounts


def report_of(accounts: list[Account], role: Role) -> dict[str, Any]:
    """The same on every rank."""
    in_lockstep = role.uneven != "free"
    return {
        "records": accounts[0].records if in_lockstep else sum(each.records for each in accounts),
        "steps": max(each.steps for each in accounts),
        "fillers": accounts[0].fillers,
        "dropped": sum(each.tally.dropped for each in accounts),
        "wait_seconds": max(each.tally.wait_seconds for each in accounts),
        "cache_hits": sum(each.tally.hits for each in accounts),
        "cache_misses": sum(each.tally.misses for each in accounts),
    }


def check_not_empty(accounts: list[Account], role: Role, epoch: int, *, needs_steps: bool) -> None:
    """`needs_steps`: the run is measured in steps, and would never end without any."""
    if not all(each.tally.empty_pass for each in accounts):
        return
    dropped = sum(each.tally.dropped for each in accounts)
    found = f"The pass in epoch {epoch} is empty{' on all ranks' if len(accounts) > 1 else ''}"
    if dropped:
        cause = "uneven='drop'" if role.uneven == "drop" else "drop_last=True"
        text = f"{found}: {cause} has dropped all {dropped} records. Use smaller batches or fewer ranks, or keep them."
    else:
        text = f"{found}. Check the source. If it is a one-shot iterator that is now spent, give the handler restart=."
    if needs_steps or (role.trains and not (dropped and role.uneven == "drop")):
        raise EpochwiseError(text)
    warn(text)


def log_report(logger: logging.Logger, once: Once, epoch: int, report: dict[str, Any], seconds: float) -> None:
    line = (
        "{records} records in {steps} steps, {fillers} fillers, {dropped} dropped, waited {wait_seconds:.1f} s for data"
    )
    if report["cache_hits"] or report["cache_misses"]:
        line += ", cache {cache_hits} hits and {cache_misses} misses"
    logger.info(f"Epoch[{epoch}] {line.format(**report)}")
    waited = report["wait_seconds"]
    filling = report["cache_misses"] > 0  # the first epoch of a cache is slow by design
    if waited > max(seconds / 5, _NOTABLE_WAIT_SECONDS) and not filling and once.first("waiting"):
        cache = "move deterministic transforms before the first random one" if report["cache_hits"] else "cache=True"
        logger.warning(
            f"epochwise: waiting for data took {min(waited / seconds, 1):.0%} of epoch {epoch}. Things to try: more "
            f"num_workers; persistent_workers=True or a ThreadLoader, if epochs are short; {cache}."
        )
