"""What the ranks tell each other when an epoch ends, and the report that they make of it."""

import logging
from dataclasses import dataclass
from typing import Any

from epochwise.feed.passes import PassSummary, compare_ranks
from epochwise.feed.run import Role
from epochwise.order.position import PassPosition
from epochwise.ranks.control import ControlGroup
from epochwise.ranks.lockstep import order_differs
from epochwise.utils.messages import EpochwiseError, Once, warn

_NOTABLE_WAIT_SECONDS = 0.1


@dataclass
class EpochCounts:
    """One rank's account of an epoch. It is whole numbers only, so that it can be sent without waiting."""

    records: int = 0
    steps: int = 0
    fillers: int = 0
    dropped: int = 0
    skipped: int = 0
    hits: int = 0
    misses: int = 0
    wait_microseconds: int = 0
    empty_pass: int = False
    stop: int = 0
    whole: int = False  # it was not cut short
    left: int = False  # this rank has gone on without waiting for the others


def compare_passes(own: PassSummary | None, position: PassPosition, control: ControlGroup, *, whole: bool) -> None:
    """For ranks that share a source. In lockstep, each step has been checked before it ran."""
    everyone = control.exchange(own and own.sameness and (own.facts, position.fingerprint, position.done))
    if own is None or own.sameness is None or None in everyone:
        return
    compare_ranks([facts for facts, _, _ in everyone], control)
    augmented = own.sameness.at_end(own.survey, closed=all(done for _, _, done in everyone))
    odd_ones = [rank for rank, each in enumerate(everyone) if each[1] != everyone[0][1]]
    if whole and odd_ones and not augmented:
        raise order_differs(control, odd_ones, "in this pass")


def report_of(counts: list[EpochCounts], role: Role) -> dict[str, Any]:
    """The same on every rank."""
    in_lockstep = role.uneven != "free"
    return {
        "records": counts[0].records if in_lockstep else sum(each.records for each in counts),
        "steps": max(each.steps for each in counts),
        "fillers": counts[0].fillers,
        "dropped": sum(each.dropped for each in counts),
        "wait_seconds": max(each.wait_microseconds for each in counts) / 1e6,
        "cache_hits": sum(each.hits for each in counts),
        "cache_misses": sum(each.misses for each in counts),
        "skipped": counts[0].skipped if in_lockstep else sum(each.skipped for each in counts),
    }


def check_not_empty(counts: list[EpochCounts], role: Role, epoch: int, *, needs_steps: bool) -> None:
    """`needs_steps`: the run is measured in steps, and would never end without any."""
    if not all(each.empty_pass for each in counts):
        return
    dropped = sum(each.dropped for each in counts)
    found = f"The pass in epoch {epoch} is empty{' on all ranks' if len(counts) > 1 else ''}"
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
    line += ", {skipped} skipped" if report["skipped"] else ""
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
